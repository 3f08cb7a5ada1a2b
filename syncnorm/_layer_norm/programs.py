"""The programs of a layer norm on a GPU."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from .._backend import cuda_backend
from .._program.emit import Builder
from .._program.runner import Runner
from .call import Incoming, Inputs, Results, Saved, Spec, Types

# The arguments of each direction that are read in vectors. Other kernels serve those that do not
# start on one.
FORWARD_VECTORS, BACKWARD_VECTORS = (0, 1, 2, 3, 4), (0, 1, 2, 3)


def runner_for(spec: Spec) -> Runner:
    backend = cuda_backend("layer_norm.steps")
    driver, kind = backend.driver_of(spec.device.index), Spec(spec.shape[-1:], *spec[1:-1], ())
    return Runner(driver, kind, backend.Sizes(spec, driver))


def _steps(builder: Builder, driver: Any, kind: Spec, aligned: bool) -> Any:
    return cuda_backend("layer_norm.steps").CudaSteps(builder, driver, kind, aligned)


def _seed(builder: Builder, driver: Any, kind: Spec) -> Sequence[Any]:
    return [_steps(builder, driver, kind, True).draw_seed()]


def _forward(builder: Builder, driver: Any, kind: Spec, aligned: bool) -> Sequence[Any]:
    *inputs, seed = builder.slots(len(Inputs._fields) + 1)
    return _steps(builder, driver, kind, aligned).forward(Inputs(*inputs), seed)


def whole_forward(builder: Builder, driver: Any, kind: Spec) -> Sequence[Any]:
    """Gives the `Results`, the values of `Saved`, and the seed."""
    steps, inputs = _steps(builder, driver, kind, True), Inputs(*builder.slots(len(Inputs._fields)))
    seed = steps.draw_seed() if kind.options.drops else None
    results = steps.forward(inputs, seed)
    return *results, *Saved.of(inputs, results), seed


def backward(
    builder: Builder,
    driver: Any,
    kind: Spec,
    aligned: bool,
    has_grad_z: bool,
    needs: Types,
    is_shared: bool = False,
) -> Sequence[Any]:
    """`is_shared` gives the input's gradient as the residual's too."""
    grad_output, grad_z, *saved, seed = builder.slots(len(Saved._fields) + 3)
    incoming = Incoming(grad_output, grad_z if has_grad_z else None)
    results = _steps(builder, driver, kind, aligned).backward(incoming, Saved(*saved), seed, needs)
    return [results[0], results[0], *results[2:]] if is_shared else results


def _are_aligned(tensors: Sequence[Any], which: Iterable[int]) -> bool:
    return not any(tensors[i] is not None and tensors[i].data_ptr() % 16 for i in which)


class SingleSteps:
    """See `Steps` for the contract."""

    def __init__(self, runner: Runner) -> None:
        self._run = runner.run

    def draw_seed(self) -> Tensor:
        return self._run(_seed, (), ())[0]

    def forward(self, inputs: Inputs, seed: Tensor | None) -> Results:
        aligned = _are_aligned(inputs, FORWARD_VECTORS)
        return Results(*self._run(_forward, (aligned,), (*inputs, seed)))

    def backward(
        self, incoming: Incoming, saved: Saved, seed: Tensor | None, needs: Types
    ) -> list[Tensor | None]:
        tensors = *incoming, *saved, seed
        flags = _are_aligned(tensors, BACKWARD_VECTORS), incoming.grad_z is not None, needs
        return [*self._run(backward, flags, tensors)]
