"""How an in-place kernel tells the host of a weight that it cannot invert, with no sync.

The kernel writes to pinned host memory, and each later in-place step looks there.
"""

import atexit
import ctypes
import functools

import torch

from ..._batch_norm.call import warn_of_lost_channel


class Alarm:
    def __init__(self) -> None:
        self._memory = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=True)
        self.address = self._memory.data_ptr()
        self._flag = ctypes.c_int.from_address(self.address)
        atexit.register(self.poll)  # Replays of a graph run no host code.

    def poll(self) -> None:
        if value := self._flag.value:
            self._flag.value = 0
            warn_of_lost_channel(value - 1)


alarm = functools.cache(Alarm)
