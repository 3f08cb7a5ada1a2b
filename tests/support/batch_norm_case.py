"""Runs one batch-norm layer forward and backward, on one rank or several, against the oracle."""

import oracle
import torch
from oracle import assert_close, random

import syncnorm


def make_layer(channels, device, dtype=torch.float32, cls=syncnorm.SyncBatchNorm, **options):
    """With weights of both signs, and nothing at its default."""
    layer = cls(channels, device=device, dtype=dtype, **options)
    with torch.no_grad():
        if layer.weight is not None:
            weight = random(channels, seed=11)
            layer.weight.copy_(weight.sign() * (0.5 + weight.abs() / 2))
        if layer.bias is not None:
            layer.bias.copy_(random(channels, seed=12, std=0.5))
        if layer.running_mean is not None:
            layer.running_mean.copy_(random(channels, seed=13, std=0.5))
            layer.running_var.copy_(0.5 + random(channels, seed=14).abs())
    return layer


def parameter_type(dtype):
    return torch.float64 if dtype == torch.float64 else torch.float32


def expect(
    layer, parts, grads=None, residuals=None, activation=None, negative_slope=0.01, masks=None
):
    """The oracle's results for the layer's next call, and the output gradients that it used."""
    grads = grads or [
        random(*x.shape, dtype=x.dtype, device=x.device, seed=20 + rank, mean=0.25)
        for rank, x in enumerate(parts)
    ]
    tracks = layer.running_mean is not None

    def run():
        return oracle.batch_norm(
            parts,
            grads,
            layer.weight,
            layer.bias,
            (layer.running_mean, layer.running_var) if tracks else None,
            residuals=residuals,
            masks=masks,
            activation=activation,
            negative_slope=negative_slope,
            training=layer.training or not tracks,
            momentum=layer.momentum,
            eps=layer.eps,
        )

    exact = run()
    for kink in oracle.KINKS.get(activation, ()):
        # Right at a kink, rounding decides the side: no gradient comes in there.
        sides = zip(grads, exact.before_activation, strict=True)
        grads = [grad * ((value - kink).abs() > 1e-4) for grad, value in sides]
        exact = run()
    return exact, grads


def compare(layer, exact, rank, x, output, residual=None, tolerance=None):
    dtype = x.dtype
    assert output.dtype == dtype
    results = {"output": output, "grad_input": x.grad}
    if residual is not None:
        results["grad_residual"] = residual.grad
    for name in ("weight", "bias"):
        if (parameter := getattr(layer, name)) is not None and parameter.requires_grad:
            assert parameter.grad.dtype == parameter.dtype
            results[f"grad_{name}"] = parameter.grad
    for name, result in results.items():
        if name == "grad_input" and not x.requires_grad:
            continue
        by_rank = getattr(exact, name)
        scale = max(float(t.detach().abs().max()) for t in by_rank if t.numel())
        coarser = max(dtype, result.dtype, key=oracle.TOLERANCES.get)
        assert_close(result, by_rank[rank], name, dtype=coarser, scale=scale, tolerance=tolerance)
    if layer.running_mean is not None:
        assert_close(layer.running_mean, exact.running_mean, "running_mean")
        assert_close(layer.running_var, exact.running_var, "running_var")


def check(
    layer,
    parts,
    rank=0,
    *,
    grads=None,
    residuals=None,
    masks=None,
    needs_grad=True,
    call=None,
    **how,
):
    """`parts` holds every rank's input. Returns this rank's output."""
    exact, grads = expect(layer, parts, grads, residuals, masks=masks, **how)
    layer.zero_grad()
    x, grad, residual = parts[rank], grads[rank], residuals and residuals[rank]
    if masks:
        how["mask"], hidden = masks[rank], ~masks[rank].unsqueeze(1)
        x, grad, residual = (poisoned(each, hidden) for each in (x, grad, residual))
    x = x.detach().requires_grad_(needs_grad)
    residual = residuals and residual.detach().requires_grad_()
    output = (layer if call is None else call)(
        x.clone() if getattr(layer, "inplace", False) else x, residual=residual, **how
    )
    output.backward(grad)
    compare(layer, exact, rank, x, output, residual)
    if masks:
        results = output, x.grad, residuals and residual.grad
        assert not any((each * hidden).any() for each in results if each is not None)
    return output


def poisoned(tensor, hidden):
    """With NaN where it must not matter, and with the tensor's strides and alignment."""
    if tensor is None:
        return None
    room = tensor.new_empty(tensor.untyped_storage().nbytes() // tensor.itemsize)
    copy = room.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return copy.copy_(tensor.detach()).masked_fill_(hidden, torch.nan)


def random_mask(x, seed=0, threshold=0.0):
    return random(x.shape[0], *x.shape[2:], device=x.device, seed=70 + seed) > threshold
