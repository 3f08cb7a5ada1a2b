"""All that a captured block may do. Whatever is missing here leaves the block unfused.

An op is named as a function of torch, `torch.nn.functional` or `operator`, or as a method of a
tensor. Dynamo must record it as it stands, with nothing folded in that it does not guard.
"""

import builtins
import collections
import dataclasses
import functools
import itertools
import math
import operator
import typing
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F

from .._torch.modules import HELPERS, NATIVE_FUNCTIONAL

# Unless it is given `inplace` or `out`, each of these writes nothing and fails on no value. A norm
# may move past it.
HARMLESS = frozenset(
    """
    add sub subtract mul multiply truediv neg pos pow square sqrt rsqrt reciprocal abs sign exp log
    log1p log2 sin cos erf floor ceil round clamp clip clamp_min clamp_max minimum maximum lerp
    where masked_fill nan_to_num isnan isinf isfinite eq ne lt le gt ge and_ or_ xor invert not_
    logical_and logical_or logical_not bitwise_and bitwise_or bitwise_not

    relu relu6 leaky_relu prelu elu selu celu gelu silu mish hardswish hardsigmoid hardtanh sigmoid
    tanh softplus softsign logsigmoid threshold glu softmax log_softmax

    sum mean var std var_mean std_mean amax amin max min argmax argmin prod cumsum logsumexp norm
    all any normalize

    view view_as reshape reshape_as flatten unflatten squeeze unsqueeze permute transpose t movedim
    moveaxis swapaxes expand expand_as broadcast_to repeat tile contiguous clone detach cat concat
    concatenate stack split tensor_split chunk unbind narrow select flip roll rot90 tril triu pad
    unfold fold pixel_shuffle pixel_unshuffle channel_shuffle meshgrid

    to type_as float double half bfloat16 long int bool size dim numel ndimension is_floating_point

    zeros ones empty full arange linspace eye zeros_like ones_like empty_like full_like new_zeros
    new_ones new_empty new_full rand randn rand_like randn_like

    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d linear bilinear matmul
    mm bmm baddbmm einsum scaled_dot_product_attention interpolate grid_sample affine_grid
    avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d lp_pool1d lp_pool2d
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
    layer_norm rms_norm group_norm local_response_norm
    dropout dropout1d dropout2d dropout3d alpha_dropout
    """.split()
)
# These may write, or fail on some values. So may `add_`, `+=` and all their like.
_OTHERS = frozenset(
    """
    getitem setitem index index_select gather scatter scatter_add index_add take_along_dim topk sort
    argsort embedding one_hot max_unpool1d max_unpool2d max_unpool3d
    div divide floordiv floor_divide mod remainder fmod
    batch_norm instance_norm multi_head_attention_forward
    bernoulli uniform normal rrelu copy fill zero
    """.split()
)
_BASIC = HARMLESS | _OTHERS
_AUGMENTED = {f"i{name.rstrip('_')}" for name in _BASIC} & {*operator.__all__}
# These would change the shape that the graph has on record for an earlier node.
_RESHAPING = {"t_", "transpose_", "swapaxes_", "squeeze_", "unsqueeze_", "detach_"}
OPS = _BASIC | _AUGMENTED | {f"{name}_" for name in _BASIC} - _RESHAPING

# Those that Dynamo works out as eager does. It only estimates strides, and knows nothing of others.
TENSOR_ATTRIBUTES = frozenset(
    """
    shape ndim dtype device is_cuda is_nested requires_grad T mT
    """.split()
)


def _members(homes: Iterable[ModuleType], names: Iterable[str]) -> dict[Any, str]:
    found = ((getattr(home, name, None), name) for home in homes for name in sorted(names))
    return {member: name for member, name in found if callable(member)}


OP_FUNCTIONS = _members((operator, torch, F, NATIVE_FUNCTIONAL), OPS) | {
    HELPERS.weight_norm: "norm"
}

# Functions whose result depends on their arguments alone, or on state that Dynamo guards.
_PYTHON = """
    abs callable dict enumerate getattr hasattr isinstance issubclass iter len list next pow range
    reversed setattr slice sorted str sum super tuple type zip
"""
_TORCH = """
    Size device finfo iinfo promote_types is_tensor is_grad_enabled is_autocast_enabled
    get_autocast_dtype sym_int sym_float sym_max sym_min sym_not
    are_deterministic_algorithms_enabled
"""
# Given tensors, Dynamo would turn these into ops, which have gradients and take any shape.
ON_NUMBERS = {
    *_members([math], "ceil floor trunc sqrt isqrt pow exp log log2 sin cos gcd prod".split()),
    *(all, any, bool, divmod, float, int, max, min, round, operator.not_),
}
FUNCTIONS = {
    *OP_FUNCTIONS,
    *_members([builtins], _PYTHON.split()),
    *_members([torch], _TORCH.split()),
    *ON_NUMBERS,
    *_members([itertools], ("chain", "islice", "pairwise", "product", "repeat", "zip_longest")),
    *(collections.OrderedDict, functools.partial, functools.reduce, typing.cast),
    *(dataclasses.fields, str.format),
    *(torch.jit.is_scripting, torch.jit.is_tracing, torch.overrides.has_torch_function),
    *(torch.overrides.has_torch_function_unary, torch.overrides.has_torch_function_variadic),
    *HELPERS,
}
# Any method of these is accepted. One that changes an object from before the call is an effect.
CONTAINERS = tuple, list, dict, range, slice, str, int, float, torch.SymInt, torch.SymFloat
