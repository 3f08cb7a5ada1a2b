"""Runs a program in Python. It is the reference for the C++ interpreter, and needs no compiler."""

import functools
import struct
from collections.abc import Callable, Sequence
from operator import itemgetter
from sys import byteorder
from typing import Any

import torch
from torch.autograd.graph import increment_version

from .program import (
    COUNTERS,
    IDENTITY,
    PARTIALS,
    SLOTS,
    TICKET,
    Alloc,
    AllReduce,
    Launch,
    Program,
    Scratch,
)

# A program as this loop wants it: the ops, a function that picks the results, and `written`.
Loaded = tuple[tuple[Any, ...], Callable[..., Sequence[Any]], tuple[int, ...]]


@functools.lru_cache(1024)
def _scatter(pointers: bytes) -> tuple[Callable[..., Any], Callable[..., bytes]]:
    """Picks a launch's addresses, and packs each at its word of a struct that is otherwise 0."""
    words, slots = pointers[::2], pointers[1::2]
    gaps = (word - before - 1 for before, word in zip((-1, *words), words, strict=False))
    return itemgetter(*slots), struct.Struct("".join(f"{8 * gap}xQ" for gap in gaps)).pack


def _loaded(op: Launch) -> tuple[Any, ...]:
    """With its struct as one long number, so that one addition puts all the addresses in."""
    fields = int.from_bytes(op.arguments, byteorder)
    return op.kernel, op.grid, fields, len(op.arguments), *_scatter(op.pointers)


@functools.lru_cache(1024)
def _picker(results: tuple[int | None, ...]) -> Callable[..., Sequence[Any]]:
    """The ticket's slot holds no tensor."""
    slots = [TICKET if slot is None else slot for slot in results]
    return itemgetter(*slots) if len(slots) > 1 else itemgetter(slice(slots[0], slots[0] + 1))


def load(program: Program) -> Loaded:
    ops = tuple(_loaded(op) if type(op) is Launch else op for op in program.ops)
    return ops, _picker(program.results), program.written


def run(program: Loaded, driver: Any, tensors: Sequence[Any], exchange: Any, identity: int) -> Any:
    """The tensors have passed the gate."""
    if driver.index >= 0 and driver.index != torch.cuda.current_device():
        with torch.cuda.device(driver.index):
            return _run(program, driver, tensors, exchange, identity)
    return _run(program, driver, tensors, exchange, identity)


def _run(program: Loaded, driver: Any, tensors: Sequence[Any], exchange: Any, identity: int) -> Any:
    ops, pick_results, written = program
    rest = SLOTS - len(tensors)
    slots: list[Any] = [*tensors, *[None] * rest]
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors] + [0] * rest
    addresses[TICKET], addresses[IDENTITY] = 0 if exchange is None else exchange.slot(), identity
    stream = driver.stream()
    try:
        for op in ops:
            if (kind := type(op)) is Alloc:
                slot, (shape, strides, dtype) = op
                slots[slot] = made = driver.empty(shape, strides, dtype)
                addresses[slot] = made.data_ptr()
            elif kind is tuple:
                kernel, grid, fields, size, pick, pack = op
                fields += int.from_bytes(pack(*pick(addresses)), byteorder)
                driver.launch(kernel, grid, stream, fields.to_bytes(size, byteorder))
            elif kind is Scratch:
                addresses[COUNTERS], room, _ = driver.scratch(stream, op.bytes)
                slots[PARTIALS] = room
                addresses[PARTIALS] = room if isinstance(room, int) else room.data_ptr()
            elif kind is AllReduce:
                if exchange is not None:
                    exchange.all_reduce(slots[op.slot], op.direction, identity)
            else:
                op.function(identity, *[slots[slot] for slot in op.arguments])
    except BaseException:
        if exchange is not None:
            exchange.abandon()
        raise
    for slot in written:
        if slots[slot] is not None:
            increment_version(slots[slot])
    return pick_results(slots)
