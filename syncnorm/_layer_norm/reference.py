"""The layer norm's steps in plain torch: the twin of the CUDA kernels. See `Steps`."""

import torch
from torch import Tensor

from .._checks import accumulator
from . import formulas
from .call import SEEDS, Incoming, Inputs, Results, Saved, Spec, Types


class ReferenceSteps:
    def __init__(self, spec: Spec) -> None:
        self.spec, self.options = spec, spec.options

    def draw_seed(self) -> Tensor:
        return torch.randint(SEEDS, (1,), device="cpu")

    def _keep_mask(self, seed: Tensor | None) -> Tensor | None:
        if seed is None:
            return None
        generator = torch.Generator().manual_seed(int(seed))
        draws = torch.empty(self.spec.shape, dtype=torch.int32, device="cpu")
        return draws.random_(65536, generator=generator) >= self.options.drop_threshold

    def forward(self, inputs: Inputs, seed: Tensor | None) -> Results:
        spec, options = self.spec, self.options
        input, residual, weight, bias, input_bias, row_scale = inputs
        wide, mask = accumulator(input.dtype), self._keep_mask(seed)
        z = input.to(wide) if input_bias is None else input.to(wide) + input_bias
        z = formulas.dropout(z, mask, options.scale, row_scale)
        z = (z if residual is None else z + residual).to(spec.z_dtype)
        output, mean, rstd = formulas.normalise(z.to(wide), options.eps, options.rms)
        if weight is not None:
            output *= formulas.gain(weight, options)
        if bias is not None:
            output += bias
        if options.return_mask and mask is None:
            mask = torch.ones_like(input, dtype=torch.bool)
        return Results(
            output=output.to(spec.out_dtype),
            z=(z.clone() if z is input else z) if spec.makes_z else None,
            mask=mask if options.return_mask else None,
            stats=torch.stack([mean.flatten(), rstd.flatten()]) if spec.makes_stats else None,
        )

    def backward(
        self, incoming: Incoming, saved: Saved, seed: Tensor | None, needs: Types
    ) -> list[Tensor | None]:
        mean, rstd = saved.stats.view(2, *self.spec.shape[:-1], 1)
        normalised, mask = (saved.z - mean) * rstd, self._keep_mask(seed)
        return formulas.gradients(incoming, normalised, rstd, saved, mask, self.options, needs)
