"""Runs a program in Python. It is the reference for the C++ interpreter, and needs no compiler."""

from array import array
from collections.abc import Sequence
from typing import Any

from torch.autograd.graph import increment_version

from .ops import (
    COUNTERS,
    IDENTITY,
    PARTIALS,
    SLOTS,
    TICKET,
    Alloc,
    AllReduce,
    Driver,
    Launch,
    Program,
    Scratch,
)


def run(
    program: Program, driver: Driver, tensors: Sequence[Any], exchange: Any, identity: int
) -> list[Any]:
    """The tensors have passed the gate, and their device is the current one."""
    rest = SLOTS - len(tensors)
    slots: list[Any] = [*tensors, *[None] * rest]
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors] + [0] * rest
    addresses[TICKET], addresses[IDENTITY] = 0 if exchange is None else exchange.slot(), identity
    stream = driver.stream()
    try:
        for op in program.ops:
            if type(op) is Alloc:
                slot, form = op
                slots[slot] = made = driver.empty(form)
                addresses[slot] = made.data_ptr()
            elif type(op) is Launch:
                kernel, grid, fields, pointers = op
                words, pairs = array("Q", fields), iter(pointers)
                for word, slot in zip(pairs, pairs):  # noqa: B905
                    if address := addresses[slot]:
                        words[word] += address
                driver.launch(kernel, grid, stream, words.buffer_info()[0])
            elif type(op) is Scratch:
                addresses[COUNTERS], room, _ = driver.scratch(stream, op.bytes)
                slots[PARTIALS] = room
                addresses[PARTIALS] = room if isinstance(room, int) else room.data_ptr()
            elif type(op) is AllReduce:
                if exchange is not None:
                    exchange.all_reduce(slots[op.slot], op.direction, identity)
            else:
                function, arguments, result = op  # type: ignore[misc]
                value: Any = function(exchange, *(slots[slot] for slot in arguments))
                if result is not None:
                    slots[result], addresses[result] = value, value.data_ptr()
    except BaseException:
        if exchange is not None:
            exchange.abandon()
        raise
    for slot in program.written:
        if slots[slot] is not None:
            increment_version(slots[slot])
    return [None if slot is None else slots[slot] for slot in program.results]
