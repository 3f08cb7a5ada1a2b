"""What tilings and launches need to know of a GPU and of a kernel."""

from typing import NamedTuple


class Gpu(NamedTuple):
    multiprocessors: int
    bandwidth: float  # Bytes per microsecond that a kernel can move.
    shared_bytes: int  # Of a multiprocessor.
    is_hopper_or_later: bool  # It has early launches and clusters.


class Kernel(NamedTuple):
    function: int
    threads: int
    shared_bytes: int
    is_early: bool  # It may start before the one ahead has ended: see kernels/common/launch.cuh.


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
