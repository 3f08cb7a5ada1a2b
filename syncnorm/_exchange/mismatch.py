"""Notices that ranks have added up the sums of different layers.

In backward each rank puts a mark in the buffer's last slot: a large constant plus its layer's tag,
or 0 if the layer has no name. The total's upper part counts the marks, so each rank can tell
whether all were its own. kernels/exchange/ticket.cuh does the same on a GPU.
"""

import atexit
import ctypes
import warnings

from .._backend import cuda_backend
from . import names

_COUNT_SHIFT = 36  # The tags of 65,536 ranks fit below, and the total is exact in float64.


class RankMismatchWarning(RuntimeWarning):
    """Ranks have added up the sums of different layers. The message names this rank's."""

    __module__ = "syncnorm"


def mark(identity: int) -> int:
    tag = identity >> names.ADDRESS_BITS
    return tag and (1 << _COUNT_SHIFT) + tag


def check(total: float, identity: int) -> None:
    if (mine := mark(identity)) and total != total // (1 << _COUNT_SHIFT) * mine:
        _warn(identity)


def _warn(identity: int) -> None:
    warnings.warn(
        f"{names.called(*names.tagged(identity))} on this rank was synchronised with a different "
        "layer on another rank, so its statistics and gradients are wrong. All ranks must run the "
        "same layers in the same order. The usual causes are branches that depend on the data or "
        "the rank, and layers that are dropped at random (LayerDrop, stochastic depth) with a "
        "different seed on each rank. SYNCNORM_DEBUG=1 shows where each rank is",
        RankMismatchWarning,
        stacklevel=1,
    )


# A kernel that finds a mismatch leaves its `identity` here, in host memory, unless one is there.
word = ctypes.c_uint64()
_is_pinned = False


def address() -> int:
    global word, _is_pinned
    if not _is_pinned:
        pinned = cuda_backend("exchange.tickets").pinned_zeros(ctypes.sizeof(word))
        word, _is_pinned = ctypes.c_uint64.from_address(pinned), True
        atexit.register(poll)
    return ctypes.addressof(word)


def poll() -> None:
    if identity := word.value:
        word.value = 0
        _warn(identity)
