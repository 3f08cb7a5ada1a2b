"""An add or a pool that has been folded into a norm's call. Dynamo only predicts types and strides,
so the call looks at the real tensors, and runs that op as it was written if they do not fit."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .._batch_norm.activations import activate
from .._batch_norm.call import Inputs, Options
from .._batch_norm.layout import is_laid_out, memory_format
from .._batch_norm.norm import BATCH_NORM
from .._batch_norm.pool import Pool
from .._engine.route import graph_node

Call = Callable[[Any, Any], Tensor]  # Of a norm, given its inputs and options.


class Add(NamedTuple):
    """How the user's code adds a norm's output and a residual."""

    is_residual_first: bool
    is_in_place: bool

    def fits(self, input: Tensor, residual: Tensor) -> bool:
        """Whether the sum has the output's type and strides."""
        if residual.dtype is not input.dtype:
            return False
        if not self.is_residual_first or (input.is_contiguous() and residual.is_contiguous()):
            return True
        like = memory_format(input)
        return residual.is_contiguous(memory_format=like) or is_laid_out(residual, like)

    def run_unfused(self, norm: Call, inputs: Any, options: Options) -> Tensor:
        alone = options._replace(adds_last=False)
        alone = alone if options.adds_last else alone._replace(activation=None)
        output = norm(inputs._replace(residual=None), alone)
        first, second = (inputs.residual, output)[:: 1 if self.is_residual_first else -1]
        total = first.clone().add_(second) if self.is_in_place else first + second
        if options.adds_last:
            return total
        return activate(total, options.activation, options.negative_slope)


def fit_test(options: Options, add: Any) -> Callable[[Tensor, Tensor], bool]:
    """Of the input and the residual. `add` has the fields of an `Add`, or is None for a pool."""
    if add is not None:
        return Add(*add).fits
    pool = Pool(*options.pool)
    return lambda input, _: pool.suits(input)


def run_unfused(norm: Call, inputs: Any, options: Options, add: Any, of: str) -> Any:
    """`norm` is the plain one, and `of` the name of that which the graph expects."""
    if add is not None:
        result = Add(*add).run_unfused(norm, Inputs(*inputs), options)
    else:
        result = Pool(*options.pool).apply(norm(inputs, options._replace(pool=None)))
    return result if of == BATCH_NORM.name else (result, result)


def folded_node(inputs: Any, options: Any, group: Any, name: Any, of: str, add: Any) -> Any:
    """`graph_node`, with one more argument."""

    def norm(inputs: Any, options: Any) -> Tensor:
        return graph_node(inputs, options, group, name, BATCH_NORM.name)

    if fit_test(Options(*options), add)(inputs[0], inputs[3]):
        return graph_node(inputs, options, group, name, of)
    return run_unfused(norm, inputs, Options(*options), add, of)
