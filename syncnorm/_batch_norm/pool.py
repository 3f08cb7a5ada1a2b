"""A max pool that follows the activation. Its *choices* are a byte for each output, which says what
tap of the window it took: the row times the window's size, plus the column."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Pool(NamedTuple):
    """`F.max_pool2d` with a square window and no dilation."""

    size: int
    stride: int
    padding: int
    ceil_mode: bool

    def has_kernels(self) -> bool:
        """Forward holds a window in registers, and backward the four outputs that may share it."""
        return 2 <= self.size <= 3 and self.stride >= 2 and 0 <= 2 * self.padding <= self.size

    def suits(self, input: Tensor) -> bool:
        """Whether it is channels-last in whole vectors, with room for a window."""
        if input.dim() != 4 or input.shape[1] * input.itemsize % 16:
            return False
        samples, _, height, width = input.shape
        fits = height >= self.size and width >= self.size and samples * height * width < 2**31
        return fits and input.is_contiguous(memory_format=torch.channels_last)

    def output_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """With `ceil_mode`, a window may hang over the end, but not start in the padding there."""
        reach = 2 * self.padding - self.size
        if self.ceil_mode:
            reach = min(reach + self.stride, self.padding) - 1
        return *shape[:2], *((side + reach) // self.stride + 1 for side in shape[2:])

    def apply(self, values: Tensor) -> Tensor:
        return F.max_pool2d(values, self.size, self.stride, self.padding, ceil_mode=self.ceil_mode)

    def _corners(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """The row and the column at which each window starts."""
        rows, columns = (
            torch.arange(side, device=like.device) * self.stride - self.padding
            for side in like.shape[2:]
        )
        return rows[:, None], columns

    def choose(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the choices."""
        output, places = F.max_pool2d(values, *self[:3], 1, self.ceil_mode, return_indices=True)
        (rows, columns), width = self._corners(output), values.shape[3]
        return output, (places // width - rows) * self.size + places % width - columns

    def spread(self, gradient: Tensor, choices: Tensor, shape: Sequence[int]) -> Tensor:
        """The gradient at the pool's input, in differentiable ops."""
        (rows, columns), taps = self._corners(gradient), choices.long()
        places = (rows + taps // self.size) * shape[3] + columns + taps % self.size
        zeros = gradient.new_zeros(*shape[:2], shape[2] * shape[3])
        return zeros.scatter_add(2, places.flatten(2), gradient.flatten(2)).view(*shape)
