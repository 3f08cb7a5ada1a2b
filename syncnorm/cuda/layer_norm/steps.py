"""The layer norm's steps, which emit kernel launches. See `Steps` for the contract.

They are given slots in the place of tensors, and a spec whose shape is only its width.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import torch

from ..._checks import accumulator
from ..._gate import Form
from ..._layer_norm.call import SEEDS, Incoming, Inputs, Results, Saved, Spec, Types
from ..._program.emit import Builder
from ..._program.ops import Kernel, Launch
from ..runtime.arguments import Draft
from ..runtime.compiler import Source
from ..runtime.driver import CudaDriver
from ..runtime.driver import driver_of as driver_of
from ..runtime.sizes import ceil_div
from . import sources
from .sources import Variant

_UNIT = (1,)


class Sizes:
    """All in the programs of a spec that depends on its number of rows."""

    __slots__ = "rows", "rows_per_scale", "shape", "strides"

    def __init__(self, spec: Spec, driver: CudaDriver) -> None:
        self.shape, self.strides, self.rows = spec.shape, spec.strides, prod(spec.shape[:-1])
        self.rows_per_scale = self.rows // max(prod(spec.scale_shape), 1)


class CudaSteps:
    """`aligned` says whether all tensors that are read in vectors start on one."""

    def __init__(self, builder: Builder, driver: CudaDriver, kind: Spec, aligned: bool) -> None:
        self._builder, self._driver, self._kind, self._aligned = builder, driver, kind, aligned
        self._options, self._width = kind.options, kind.shape[-1]
        self._accumulator = accumulator(kind.types.input)

    def _variant(self, residual: torch.dtype | None) -> Variant:
        return Variant(
            width=self._width,
            aligned=self._aligned,
            input=self._kind.types.input,
            residual=residual,
            z=self._kind.z_dtype,
            weight=self._kind.types.weight,
            dropout=bool(self._options.drops),
            rms=bool(self._options.rms),
            output=self._kind.out_dtype,
            zero_centered=bool(self._options.zero_centered_weight),
            row_scale=self._kind.types.row_scale,
        )

    def _kernel(self, source: Source, entry: str, threads: int, shared_bytes: int = 0) -> Kernel:
        return self._driver.kernel(source, f"layer_norm_{entry}", threads, shared_bytes)

    def _like_input(self, dtype: torch.dtype | None) -> Any:
        return dtype and self._builder.alloc(lambda sizes: Form(sizes.shape, sizes.strides, dtype))

    def _vector(self, length: Callable[[Sizes], int], dtype: torch.dtype | None) -> Any:
        return dtype and self._builder.alloc(lambda sizes: Form((length(sizes),), _UNIT, dtype))

    def _launch(
        self, record: Any, kernel: Kernel, grid: Callable[[Sizes], Any], fields: dict[str, Any]
    ) -> None:
        problem = {
            "width": self._width,
            "drop_limit": (self._options.drop_threshold << 16) - 1 if self._options.drops else 0,
            "scale": self._options.scale,
            "share": 1 / self._width,
        }
        draft = Draft(record, fields | problem)

        def sized(sizes: Sizes) -> Launch | None:
            rest = {"rows": sizes.rows, "rows_per_scale": sizes.rows_per_scale}
            return draft.launch(kernel, grid(sizes), **rest) if sizes.rows else None

        self._builder.add(sized)

    def draw_seed(self) -> Any:
        seed = self._vector(lambda _: 1, torch.int64)
        self._builder.call_python(lambda _, tensor: tensor.random_(SEEDS), seed)
        return seed

    def forward(self, inputs: Inputs, seed: Any) -> Results:
        kind, options, wide = self._kind, self._options, self._accumulator
        results = Results(
            output=self._like_input(kind.out_dtype),
            z=self._like_input(kind.z_dtype if kind.makes_z else None),
            mask=self._like_input(torch.bool if options.return_mask else None),
            stats=self._builder.alloc(lambda sizes: Form((2, sizes.rows), (sizes.rows, 1), wide))
            if kind.makes_stats
            else None,
        )
        source, tiling = sources.forward_source(
            self._variant(kind.types.residual),
            kind.types.bias,
            kind.types.input_bias,
            options.return_mask,
        )
        self._launch(
            sources.Forward,
            self._kernel(source, "forward", tiling.threads),
            lambda sizes: (ceil_div(sizes.rows, tiling.block_rows), 1),
            inputs._asdict() | results._asdict() | {"seed": seed, "eps": options.eps},
        )
        return results

    def backward(self, incoming: Incoming, saved: Saved, seed: Any, needs: Types) -> list[Any]:
        gpu, variant, width = self._driver.gpu, self._variant(needs.residual), self._width
        has_grad_z, row = incoming.grad_z is not None, variant.row
        source, tiling = sources.backward_source(variant, has_grad_z, needs.parameters, gpu)
        main = self._kernel(source, "backward", tiling.threads, tiling.shared_bytes)
        segments = tiling.segments(row)
        resident = tiling.blocks_per_sm * gpu.multiprocessors // segments
        if tiling.cluster > 1:
            resident = self._driver.resident_clusters(main, segments)

        def blocks(sizes: Sizes) -> int:
            """For each segment."""
            return tiling.backward_blocks(row, sizes.rows, resident)

        wide = self._accumulator
        made = {
            "grad_input": self._like_input(needs.input),
            "grad_residual": self._like_input(needs.residual),
            "partials": self._vector(
                lambda sizes: 3 * blocks(sizes) * width, wide if any(needs.parameters) else None
            ),
            "row_sums": self._vector(
                lambda sizes: 2 * sizes.rows * segments, wide if tiling.segmented else None
            ),
        }
        fields = incoming._asdict() | saved._asdict() | made | {"seed": seed}
        if tiling.segmented:
            self._launch(
                sources.Backward,
                self._kernel(source, "row_sums", tiling.threads),
                lambda sizes: (ceil_div(sizes.rows, tiling.block_rows) * segments, 1),
                fields,
            )
        self._launch(sources.Backward, main, lambda sizes: (segments, blocks(sizes)), fields)
        parameters = self._column_sums(made["partials"], blocks, needs)
        return [made["grad_input"], made["grad_residual"], *parameters]

    def _column_sums(
        self, partials: Any, blocks: Callable[[Sizes], int], needs: Types
    ) -> list[Any]:
        width, names = self._width, ("grad_weight", "grad_bias", "grad_input_bias")
        gradients = [self._vector(lambda _: width, dtype) for dtype in needs.parameters]
        if any(needs.parameters):
            source = sources.column_sums_source(self._kind.types.input, needs.parameters)
            kernel = self._kernel(source, "column_sums", sources.COLUMN_SUMS_THREADS)
            fields = dict(zip(names, gradients, strict=True), partials=partials, width=width)
            draft, grid = Draft(sources.ColumnSums, fields), (ceil_div(width, 32), 3)
            self._builder.add(lambda sizes: draft.launch(kernel, grid, blocks=blocks(sizes)))
        return gradients
