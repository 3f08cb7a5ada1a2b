"""The programs of a batch norm on a GPU: both directions, and for custom ops each step alone."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._backend import cuda_backend
from .._program.emit import Builder
from .._program.runner import Runner
from . import algorithm
from .call import Inputs, LocalGradients, Needs, Saved, Spec


def runner_for(spec: Spec) -> Runner:
    backend = cuda_backend("batch_norm.steps")
    driver, kind = backend.driver_of(spec.device.index), Spec((), (), *spec[2:])
    return Runner(driver, kind, backend.Sizes(spec, driver))


def _steps(builder: Builder, driver: Any, kind: Spec, is_whole: bool = False) -> Any:
    return cuda_backend("batch_norm.steps").CudaSteps(builder, driver, kind, is_whole)


class _EmittedExchange:
    """It stands for whichever exchange a call is given, or none."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def all_reduce(self, sums: Any, direction: int, identity: int) -> Any:
        self._builder.all_reduce(sums, direction)
        return sums


def _inputs(builder: Builder) -> Inputs:
    return Inputs(*builder.slots(len(Inputs._fields)))


def _backward_arguments(builder: Builder) -> tuple[Any, Saved, Any]:
    gradient, *saved, statistics = builder.slots(len(Saved._fields) + 2)
    return gradient, Saved(*saved), statistics


def forward(builder: Builder, driver: Any, kind: Spec) -> Sequence[Any]:
    steps, inputs = _steps(builder, driver, kind, True), _inputs(builder)
    return algorithm.forward(kind, steps, inputs, _EmittedExchange(builder), 0)


def backward(builder: Builder, driver: Any, kind: Spec, needs: Needs) -> Sequence[Any]:
    steps, arguments = _steps(builder, driver, kind, True), _backward_arguments(builder)
    return algorithm.backward(kind, steps, *arguments, needs, _EmittedExchange(builder), 0)


def _forward_step(
    builder: Builder, driver: Any, kind: Spec, is_first: bool, has_sums: bool
) -> Sequence[Any]:
    steps, inputs = _steps(builder, driver, kind), _inputs(builder)
    (slot,) = builder.slots(1)
    sums = slot if has_sums else None
    return [steps.local_stats(inputs, sums, 0)] if is_first else steps.affine(inputs, sums, 0)


def _backward_stats(builder: Builder, driver: Any, kind: Spec, needs: Needs) -> Sequence[Any]:
    return _steps(builder, driver, kind).backward_stats(*_backward_arguments(builder), needs, 0)


def _backward_data(builder: Builder, driver: Any, kind: Spec) -> Sequence[Any]:
    arguments = *_backward_arguments(builder), *builder.slots(1)
    return [_steps(builder, driver, kind).backward_data(*arguments, 0)]


class SingleSteps:
    """See `Steps` for the contract."""

    def __init__(self, runner: Runner) -> None:
        self._run = runner.run

    def local_stats(self, inputs: Inputs, rough: Tensor | None, identity: int) -> Tensor:
        return self._run(
            _forward_step, (True, rough is not None), (*inputs, rough), None, identity
        )[0]

    def affine(self, inputs: Inputs, sums: Tensor | None, identity: int) -> Any:
        return self._run(_forward_step, (False, sums is not None), (*inputs, sums), None, identity)

    def backward_stats(
        self, gradient: Tensor, saved: Saved, statistics: Tensor, needs: Needs, identity: int
    ) -> LocalGradients:
        tensors = gradient, *saved, statistics
        return LocalGradients(*self._run(_backward_stats, (needs,), tensors, None, identity))

    def backward_data(
        self, gradient: Tensor, saved: Saved, statistics: Tensor, sums: Tensor | None, identity: int
    ) -> Tensor:
        return self._run(_backward_data, (), (gradient, *saved, statistics, sums), None, identity)[
            0
        ]

    def finish(self, sums: Tensor, identity: int) -> None:
        raise NotImplementedError("only a whole direction has a ticket to close")
