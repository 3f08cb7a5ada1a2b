"""GPUs to make tilings for, where there is none."""

from syncnorm._cuda.gpu import Gpu

H100 = Gpu(132, 3e6, 228 << 10, is_hopper_or_later=True)
T4 = Gpu(40, 3e5, 64 << 10, is_hopper_or_later=False)
