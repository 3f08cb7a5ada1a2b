"""What tilings and launches need to know of a GPU."""

from typing import NamedTuple


class Gpu(NamedTuple):
    multiprocessors: int
    bandwidth: float  # Bytes per microsecond that a kernel can move.
    shared_bytes: int  # Of a multiprocessor.
    is_hopper_or_later: bool  # It has early launches and clusters.
