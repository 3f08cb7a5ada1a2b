"""Runs the fused layer norm forward and backward against the oracle."""

import oracle
import torch
from oracle import TOLERANCES, assert_close, random, wide

from syncnorm.functional import dropout_residual_layer_norm

NAMES = ["input", "residual", "weight", "bias", "input_bias"]


def make(shape, device, dtype=torch.float32, without=()):
    shapes = [shape] * 2 + [shape[-1:]] * 3
    return {
        name: None if name in without else random(*size, dtype=dtype, device=device, seed=seed)
        for seed, (name, size) in enumerate(zip(NAMES, shapes, strict=True))
    }


def next_mask(x, p=0.0, training=True, **_):
    """The mask that the next call will draw. Asking that call for it would run another kernel."""
    with torch.random.fork_rng([x.device] if x.is_cuda else []):
        ones = torch.ones(x.shape, device=x.device)
        _, mask = dropout_residual_layer_norm(ones, p=p, training=training, return_mask=True)
    assert mask.dtype == torch.bool
    return mask


def check(
    tensors, *, use="output", grad=None, frozen=(), call=dropout_residual_layer_norm, **options
):
    """Within the table's tolerance, or twice the error of eager torch if that is larger."""
    tensors = {
        n: t if t is None else t.detach().requires_grad_(n not in frozen)
        for n, t in tensors.items()
    }
    x, prenorm = tensors["input"], use != "output"
    mask = next_mask(x, **options)
    results = call(**tensors, **options, prenorm=prenorm)
    output, *z = results if prenorm else [results]
    assert output.dtype == options.get("out_dtype", x.dtype)

    p, training = options.get("p", 0.0), options.get("training", True)
    if options.get("mode") == "downscale_in_infer":
        scale = 1 if training else 1 - p
    else:
        scale = 1 / (1 - p) if training and p < 1 else 1
    row_scale = options.get("row_scale")
    grads = [
        random(*x.shape, dtype=t.dtype, device=x.device, seed=8 + i)
        for i, t in enumerate([output, *z])
    ]
    grads[0] = grads[0] if grad is None else grad
    used = {"output": slice(1), "z": slice(1, 2), "both": slice(2)}[use]

    def results(outputs, leaves):
        torch.autograd.backward(
            outputs[used], [g.to(t.dtype) for g, t in zip(grads, outputs, strict=False)][used]
        )
        found = {name: leaf.grad for name, leaf in leaves.items() if leaf is not None}
        return found | dict(zip(["output", "z"][: 1 + prenorm], outputs, strict=False))

    def torch_results(cast):
        leaves = {name: None if t is None else cast(t) for name, t in tensors.items()}
        factor = scale if row_scale is None else scale * cast(row_scale).detach()
        how = {
            "rms": options.get("rms", False),
            "zero_centered": options.get("zero_centered_weight", False),
        }
        return results(oracle.layer_norm(*leaves.values(), mask, factor, **how), leaves)

    ours, exact = results([output, *z], tensors), torch_results(wide)
    eager = torch_results(lambda t: t.detach().to(x.dtype).clone().requires_grad_())
    for name, value in exact.items():
        if value is None or name in frozen:
            assert ours[name] is None or not ours[name].any(), name
            continue
        assert name not in tensors or ours[name].dtype == tensors[name].dtype, name
        allowed = max(TOLERANCES[x.dtype], TOLERANCES[ours[name].dtype])
        allowed = max(allowed, 2 * oracle.error(eager[name], value))
        assert_close(ours[name], value, name, tolerance=allowed)
    return ours, mask
