"""Writes the watchdog's ticket where no other kernel stands beside an exchange."""

import functools
from typing import Annotated, NamedTuple

from ..._program.ops import Kernel
from ..runtime.arguments import Pointer, UInt32, pack
from ..runtime.compiler import Source
from ..runtime.driver import CudaDriver, driver_of
from ..runtime.graphs import pinned_zeros as pinned_zeros

SOURCE = Source.of("exchange/ticket", {})
TicketField = Annotated[Pointer, "ticket"]


class Arguments(NamedTuple):
    slot: TicketField
    identity: TicketField
    sums: Pointer
    mismatch: Pointer
    direction: UInt32
    channels: UInt32


@functools.cache
def kernel(driver: CudaDriver) -> Kernel:
    return driver.kernel(SOURCE, "ticket", 1)


def write(device: int, slot: int, identity: int, direction: int, channels: int) -> None:
    driver, arguments = driver_of(device), Arguments(slot, identity, 0, 0, direction, channels)
    driver.launch(kernel(driver), (1, 1), driver.stream(), pack(arguments))
