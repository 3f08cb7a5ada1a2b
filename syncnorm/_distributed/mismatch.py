"""The marks in the buffer's last slot. kernels/exchange/ticket.cuh has the same for a GPU.

By them a rank sees whether all ranks are at its layer, and whether any needs an input gradient.
Forward's mark is a binary fraction of 24 digits, added to the count. For N ranks, its low digits
count those whose layer has a name, and the others hold `tag % M + M * needs`, where M is the
largest prime for which N marks stay below 1. Backward's is `-(2**36 + tag)`, or 0 without a name.
"""

import ctypes
import functools
import math

import torch
from torch import Tensor

from .._cuda import graphs, tickets
from . import binding
from .binding import NAMED, TAGS
from .errors import RankMismatchError

# The upper bits of an identity: that this rank will all-reduce in backward, then N, then M.
NEEDS, _RANKS_AT, _MODULUS_AT = 1 << 25, 26, 43
_ONE, _COUNTED = 1 << 24, 1 << 36
_EXACT = 2**53 // _ONE  # From this count on, float64 rounds the marks.


@functools.cache
def group_bits(ranks: int) -> int:
    room = min(_ONE // ((2 * ranks + 1) << ranks.bit_length()), TAGS)
    primes = (n for n in range(room, 1, -1) if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return next(primes, 1) << _MODULUS_AT | ranks << _RANKS_AT


def _fields(identity: int) -> tuple[int, int, int, int]:
    """The tag, N, M, and the digits that count the names."""
    modulus, ranks = divmod(identity >> _RANKS_AT, 1 << _MODULUS_AT - _RANKS_AT)
    tag = identity & TAGS if identity & NAMED else 0
    return tag, ranks, modulus, ranks.bit_length() if modulus > 1 else 0


def forward_mark(identity: int) -> float:
    tag, _, modulus, digits = _fields(identity)
    value = modulus and tag % modulus + modulus * bool(identity & NEEDS)
    return ((value << digits) + bool(tag and digits)) / _ONE


def backward_mark(identity: int) -> int:
    tag = _fields(identity)[0]
    return tag and -(_COUNTED + tag)


def agrees_in_forward(total: float, identity: int) -> bool:
    tag, _, modulus, digits = _fields(identity)
    if not (tag and digits and 0 <= total < _EXACT):
        return not total < 0
    values, named = divmod(int(total % 1 * _ONE), 1 << digits)
    return (values - named * tag) % modulus == 0


def agrees_in_backward(total: float, identity: int) -> bool:
    mine = backward_mark(identity)
    return not mine or (total < 0 and total == -total // _COUNTED * mine)


def send_to_host(totals: Tensor, identity: int) -> None:
    """After forward's all-reduce, so that `is_backward_needed` waits for no later kernel."""
    last, event = totals[-1], None
    if totals.is_cuda:
        if torch.cuda.is_current_stream_capturing():
            return
        last, event = last.to("cpu", non_blocking=True), torch.cuda.Event()
        event.record()
    vars(totals.untyped_storage())[__name__] = last if event else float(last), event, identity


def is_backward_needed(totals: Tensor, identity: int) -> bool:
    """Given forward's totals. All ranks answer alike, and in doubt with yes."""
    if identity & NEEDS or (totals.is_cuda and torch.cuda.is_current_stream_capturing()):
        return True
    sent = vars(totals.untyped_storage()).get(__name__)
    last, event, identity = sent or (totals[-1], None, identity)
    if event is not None:
        event.synchronize()
    total = float(last)
    return not (total < _EXACT and total % 1 == _fields(identity)[1] * forward_mark(identity))


def error(identity: int) -> RankMismatchError:
    return RankMismatchError(
        f"{binding.called(*binding.tagged(identity))} on this rank has met a different layer or "
        "direction on another rank, so the step is wrong. All ranks must run the same layers in "
        "the same order. The usual causes are branches that depend on the data or the rank, and "
        "layers that are dropped at random (LayerDrop, stochastic depth) with a different seed on "
        "each rank. SYNCNORM_DEBUG=1 shows where each rank is"
    )


# The first kernel that finds a mismatch leaves its identity in this word of host memory. It also
# sets a word on its GPU, which keeps later layers from moving their running statistics.
word = ctypes.c_uint64()
_halted: dict[int, int] = {}  # The address of each GPU's.


def addresses(device: int) -> dict[str, int]:
    """Of both words."""
    global word
    if not _halted:
        word = ctypes.c_uint64.from_address(graphs.pinned_zeros(ctypes.sizeof(word)))
    if device not in _halted:
        _halted[device] = tickets.new_word(device)
    return {"mismatch": ctypes.addressof(word), "halted": _halted[device]}


def poll() -> None:
    if identity := word.value:
        word.value = 0
        for device, address in _halted.items():
            tickets.clear_word(device, address)
        raise error(identity)
