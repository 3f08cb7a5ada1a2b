"""The watchdog's tickets, where no other kernel stands beside an exchange, and its words."""

import functools

import torch

from . import cupy_parts
from .arguments import layout
from .compiler import Source, load
from .driver import CudaDriver, driver_of
from .gpu import Kernel

SOURCE = Source.of("exchange/ticket", {})
WORD = Source.of("common/workspace", {"BYTES": 16})


@functools.cache
def kernel(driver: CudaDriver) -> Kernel:
    return driver.kernel(SOURCE, "ticket", 1)


def write(device: int, slot: int, identity: int, direction: int, channels: int) -> None:
    driver = driver_of(device)
    arguments = layout(SOURCE.name).pack(slot, identity, 0, 0, 0, direction, channels)
    with torch.cuda.device(device):
        driver.launch(kernel(driver), (1, 1), driver.stream(), arguments)


def new_word(device: int) -> int:
    """Zeroed memory on that GPU. A module's can be had inside a capture too."""
    return cupy_parts.driver.moduleGetGlobal(load(WORD, device), "syncnorm_workspace")


def clear_word(device: int, address: int) -> None:
    """After the kernels that are under way."""
    with torch.cuda.device(device):
        cupy_parts.runtime.memsetAsync(address, 0, 4, driver_of(device).stream())
