"""Every kind of tensor, in every role of both modules, gives torch's result or a clear error."""

import contextlib

import oracle
import pytest
import torch
from oracle import assert_close, channels_last, random
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.testing._internal.two_tensor import TwoTensor

from syncnorm.functional import dropout_residual_layer_norm, sync_batch_norm

pytestmark = pytest.mark.core

SHAPE = 3, 4, 5, 6


class Tagged(torch.Tensor):
    pass


def freed(tensor, keep=0):
    copy = tensor.clone()
    copy.untyped_storage().resize_(keep)
    return copy


def outlived_transform(tensor):
    leaked = []
    torch.func.grad(lambda x: (leaked.append(x), x.sum())[1])(tensor)
    return leaked[0].detach()


# Each makes a tensor with the same values, or for the last two with values of its own.
READABLE = {
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "gaps": lambda t: torch.stack([t, t], -1)[..., 0],
    "misaligned": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
    "negative view": lambda t: torch._neg_view(-t),
    "imaginary part of a conjugate": lambda t: torch.complex(t, -t).conj().imag,
    "copy on write": lambda t: torch._lazy_clone(t),
    "subclass": lambda t: t.as_subclass(Tagged),
    "parameter": lambda t: nn.Parameter(t, requires_grad=False),
    "pending collective": AsyncCollectiveTensor,
    "outlived a transform": outlived_transform,
    "expanded": lambda t: t[:1].expand_as(t),
    "zeros without memory": lambda t: torch._efficientzerotensor(
        t.shape, dtype=t.dtype, device=t.device
    ),
}
UNBACKED = {
    "freed": freed,
    "freed, with an offset": lambda t: (
        v := torch.cat([t, t])[len(t) :],
        v.untyped_storage().resize_(0),
    )[0],
}


class BatchNorm:
    differentiable = "input", "residual", "weight", "bias"

    def __init__(self, activation, training):
        self.activation, self.training = activation, training

    def tensors(self, device):
        whole = {
            n: channels_last(random(*SHAPE, device=device, seed=i))
            for i, n in enumerate(self.differentiable[:2])
        }
        names = "weight", "bias", "running_mean", "running_var"
        return whole | {
            n: 0.5 + random(4, device=device, seed=i).abs() for i, n in enumerate(names)
        }

    def ours(self, **t):
        return sync_batch_norm(**t, training=self.training, activation=self.activation)

    def exact(self, residual, **t):
        value = nn.functional.batch_norm(**t, training=self.training) + residual
        return oracle.ACTIVATIONS[self.activation](value, 0)


class LayerNorm:
    differentiable = "input", "residual", "weight", "bias", "input_bias"

    def tensors(self, device):
        shapes = zip(self.differentiable, [SHAPE] * 2 + [SHAPE[-1:]] * 3, strict=True)
        return {n: random(*shape, device=device, seed=i) for i, (n, shape) in enumerate(shapes)}

    ours = staticmethod(dropout_residual_layer_norm)

    def exact(self, input, **t):
        return oracle.layer_norm(input, **t)[0]


CALLS = {
    "relu, training": BatchNorm("relu", True),
    "silu, eval": BatchNorm("silu", False),
    "layer norm": LayerNorm(),
}
ROLES = [(name, role) for name, call in CALLS.items() for role in call.tensors("cpu")]
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def values(tensor):
    return tensor.detach().to_dense().clone().as_subclass(torch.Tensor).double()


def check(call, tensors, grad=None, around=contextlib.nullcontext):
    """A plain call comes first, which must not open the gate for the next."""
    device = tensors["input"].device
    plain = {n: t.requires_grad_(n in call.differentiable) for n, t in call.tensors(device).items()}
    call.ours(**plain).backward(torch.ones_like(plain["input"]))

    grad = random(*SHAPE, device=device, seed=9) if grad is None else grad
    wide = {n: values(t).requires_grad_(n in call.differentiable) for n, t in tensors.items()}
    exact = call.exact(**wide)
    wanted = torch.autograd.grad(exact, [wide[n] for n in call.differentiable], values(grad))
    leaves = [tensors[name].requires_grad_() for name in call.differentiable]
    with around():
        output = call.ours(**tensors)
    found = torch.autograd.grad(output, leaves, grad)
    assert_close(values(output), exact, "output", dtype=torch.float32)
    for name, ours, theirs in zip(call.differentiable, found, wanted, strict=True):
        assert_close(values(ours), theirs, name, dtype=torch.float32)
    for name in tensors.keys() - call.differentiable:
        assert_close(values(tensors[name]), wide[name], name, dtype=torch.float32)
    return output


@pytest.mark.parametrize("kind", READABLE)
@pytest.mark.parametrize(("name", "role"), ROLES)
def test_argument(device, name, role, kind):
    call = CALLS[name]
    tensors = call.tensors(device)
    tensors[role] = READABLE[kind](tensors[role])
    is_written = role.startswith("running") and call.training
    if is_written and kind in ("expanded", "zeros without memory"):
        with pytest.raises(ValueError, match=f"{role} cannot be updated"):
            call.ours(**tensors)
    else:
        check(call, tensors)


@pytest.mark.parametrize("kind", [*READABLE, "sparse"])
@each_call
def test_gradient(device, call, kind):
    make = READABLE.get(kind, torch.Tensor.to_sparse)
    check(call, call.tensors(device), make(channels_last(random(*SHAPE, device=device, seed=9))))


@pytest.mark.parametrize("kind", [*list(READABLE)[:-2], "float64", "on the cpu"])
@each_call
def test_saved_tensor(device, call, kind):
    change = (READABLE | {"float64": torch.Tensor.double, "on the cpu": torch.Tensor.cpu})[kind]

    def unpack(tensor):
        return change(tensor) if tensor.is_floating_point() or kind == "gaps" else tensor

    check(call, call.tensors(device), around=lambda: saved_tensors_hooks(torch.detach, unpack))


@pytest.mark.parametrize("kind", UNBACKED)
@pytest.mark.parametrize(("name", "role"), ROLES)
def test_argument_without_memory_is_refused(device, name, role, kind):
    call = CALLS[name]
    tensors = call.tensors(device)
    call.ours(**tensors)
    tensors[role] = UNBACKED[kind](tensors[role])
    try:  # No traceback may reach pytest, which would print the tensor.
        call.ours(**tensors)
        message = ""
    except ValueError as error:
        message = str(error)
    assert message.startswith(f"{role} has no memory")


@each_call
def test_shrunk_storage_is_refused_by_the_full_check(device, call):
    tensors = call.tensors(device)
    with pytest.raises(ValueError, match="input has no memory"):
        call.ours(**tensors | {"input": freed(tensors["input"][:2], 8), "residual": None})


@pytest.mark.parametrize("role", ["weight", "gradient"])
@each_call
def test_memory_freed_before_backward_is_refused(device, call, role):
    tensors = {
        n: t.requires_grad_(n in call.differentiable) for n, t in call.tensors(device).items()
    }
    output, grad = call.ours(**tensors), torch.ones_like(tensors["input"])
    output.backward(grad, retain_graph=True)
    tensors.get(role, grad).untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"{role} has no memory"):
        output.backward(grad)


@each_call
def test_saved_tensor_of_another_shape_is_refused(device, call):
    with pytest.raises(ValueError, match=r"the saved \w+ has shape"):
        check(
            call,
            call.tensors(device),
            around=lambda: saved_tensors_hooks(torch.flatten, torch.detach),
        )


@each_call
def test_weight_whose_type_changes_before_backward(device, call):
    tensors = call.tensors(device)
    x, weight = tensors["input"].requires_grad_(), tensors["weight"].requires_grad_()
    exact = call.exact(**{name: tensor.double() for name, tensor in tensors.items()})
    (wanted,) = torch.autograd.grad(exact.square().sum(), x)
    output = call.ours(**tensors)
    weight.data = weight.data.double()
    assert_close(torch.autograd.grad(output.square().sum(), x)[0], wanted)


@pytest.mark.parametrize(("name", "role"), ROLES)
def test_sparse_argument_is_refused(device, name, role):
    tensors = CALLS[name].tensors(device)
    with pytest.raises(TypeError, match=f"{role} must be a dense tensor"):
        CALLS[name].ours(**tensors | {role: tensors[role].to_sparse()})


@each_call
def test_gradient_of_sgn_is_zeros(device, call):
    tensors = call.tensors(device)
    leaves = [tensors[name].requires_grad_() for name in call.differentiable]
    call.ours(**tensors).sgn().sum().backward()
    assert not any(leaf.grad.any() for leaf in leaves)


@each_call
def test_subclass_is_kept_and_may_be_changed_in_place(device, call):
    tensors = call.tensors(device)
    wide = {name: oracle.wide(t).requires_grad_(name == "input") for name, t in tensors.items()}
    x = tensors["input"].requires_grad_()
    output = call.ours(**tensors | {"input": x.as_subclass(Tagged)})
    assert type(output) is Tagged
    output.relu_().square().sum().backward()
    call.exact(**wide).relu().square().sum().backward()
    assert_close(x.grad, wide["input"].grad)


@pytest.mark.parametrize("name", ["silu, eval", "layer norm"])
def test_wrapper_that_unwraps_itself(device, name):
    call = CALLS[name]
    tensors = call.tensors(device)
    halves = [tensors["input"], 2 * tensors["input"]]
    output = call.ours(**tensors | {"input": TwoTensor(*halves)})
    for ours, x in zip((output.a, output.b), halves, strict=True):
        assert_close(
            ours, call.exact(**{n: t.double() for n, t in (tensors | {"input": x}).items()})
        )


def both_ways(call, device):
    """Functions of the input alone: ours, and the oracle's. Each call gets fresh buffers."""
    return (
        lambda x: call.ours(**call.tensors(device) | {"input": x}),
        lambda x: call.exact(
            **{n: t.double() for n, t in (call.tensors(device) | {"input": x}).items()}
        ),
    )


def slower_on(device):
    return (
        pytest.warns(UserWarning, match="torch's own ops")
        if device == "cuda"
        else contextlib.nullcontext()
    )


@each_call
def test_forward_mode(device, call):
    x, direction = random(2, *SHAPE, device=device)
    with forward_ad.dual_level(), slower_on(device):
        dual = forward_ad.make_dual(x, direction)
        ours, exact = (forward_ad.unpack_dual(f(dual)).tangent for f in both_ways(call, device))
    assert_close(ours, exact)


@each_call
def test_gradient_with_a_tangent(device, call):
    x, grad, direction = random(3, *SHAPE, device=device)
    ours, exact = (f(x.requires_grad_()) for f in both_ways(call, device))
    (wanted,) = torch.autograd.grad(exact, x, direction.double())
    with forward_ad.dual_level(), slower_on(device):
        (found,) = torch.autograd.grad(ours, x, forward_ad.make_dual(grad, direction))
        assert_close(forward_ad.unpack_dual(found).tangent, wanted)


@pytest.mark.parametrize("how", ["vmap", "is_grads_batched"])
@each_call
def test_batched_gradients(device, call, how):
    x, grads = (
        random(*SHAPE, device=device).requires_grad_(),
        random(2, *SHAPE, device=device, seed=1),
    )
    ours, exact = (f(x) for f in both_ways(call, device))
    with slower_on(device):
        if how == "vmap":
            (found,) = torch.vmap(lambda grad: torch.autograd.grad(ours, x, grad))(grads)
        else:
            (found,) = torch.autograd.grad(ours, x, grads, is_grads_batched=True)
    for gradient, grad in zip(found, grads, strict=True):
        assert_close(gradient, torch.autograd.grad(exact, x, grad.double(), retain_graph=True)[0])


def test_what_cannot_be_sent_is_refused_by_a_synchronised_layer(device, one_rank_group):
    x = random(*SHAPE, device=device).requires_grad_()

    def run(x):
        return sync_batch_norm(x, None, None, training=True, process_group=one_rank_group)

    with pytest.raises(RuntimeError, match="cannot be sent to other ranks"):
        torch.autograd.grad(run(x), x, torch.stack([x, x]), is_grads_batched=True)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="cannot synchronise"):
        run(forward_ad.make_dual(x, x))
