"""The watchdog's tickets, where no other kernel stands beside an exchange, and its words."""

import functools
from typing import Annotated, NamedTuple

import torch

from ..._program.ops import Kernel
from ..runtime import _cupy
from ..runtime.arguments import Pointer, UInt32, pack
from ..runtime.compiler import Source, load
from ..runtime.driver import CudaDriver, driver_of
from ..runtime.graphs import pinned_zeros as pinned_zeros

SOURCE = Source.of("exchange/ticket", {})
WORD = Source.of("common/workspace", {"BYTES": 16})
TicketField = Annotated[Pointer, "ticket"]
AlarmField = Annotated[Pointer, "alarm"]


class Arguments(NamedTuple):
    slot: TicketField
    identity: TicketField
    sums: Pointer
    mismatch: AlarmField
    halted: AlarmField
    direction: UInt32
    channels: UInt32


@functools.cache
def kernel(driver: CudaDriver) -> Kernel:
    return driver.kernel(SOURCE, "ticket", 1)


def write(device: int, slot: int, identity: int, direction: int, channels: int) -> None:
    driver, arguments = driver_of(device), Arguments(slot, identity, 0, 0, 0, direction, channels)
    with torch.cuda.device(device):
        driver.launch(kernel(driver), (1, 1), driver.stream(), pack(arguments))


def new_word(device: int) -> int:
    """Zeroed memory on that GPU. A module's can be had inside a capture too."""
    return _cupy.driver.moduleGetGlobal(load(WORD, device), "syncnorm_workspace")


def clear_word(device: int, address: int) -> None:
    """After the kernels that are under way."""
    with torch.cuda.device(device):
        _cupy.runtime.memsetAsync(address, 0, 4, driver_of(device).stream())
