"""Writes the watchdog's ticket where no other kernel stands beside an exchange."""

import functools
from collections.abc import Callable
from typing import Annotated, NamedTuple

from ..runtime.arguments import Pointer, UInt32
from ..runtime.compiler import Program
from ..runtime.graphs import pinned_zeros as pinned_zeros
from ..runtime.launch import Kernel, launch_stream

PROGRAM = Program.of("exchange/ticket", {})
TicketField = Annotated[Pointer, "ticket"]


class Arguments(NamedTuple):
    slot: TicketField
    layer: TicketField
    direction: UInt32
    channels: UInt32


@functools.cache
def _launch(device: int) -> Callable[..., None]:
    return Kernel(PROGRAM, "ticket", Arguments, 1, device).bind((1, 1))


def write(device: int, slot: int, layer: int, direction: int, channels: int) -> None:
    launch = _launch(device)
    launch(launch_stream(device), slot=slot, layer=layer, direction=direction, channels=channels)
