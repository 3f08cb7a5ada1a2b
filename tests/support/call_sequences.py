"""Random sequences of calls of both norms, which each interpreter must answer alike."""

import contextlib
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
from oracle import channels_last, random
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import syncnorm

WIDTH = 8
LAYOUTS = [torch.clone] * 3 + [
    channels_last,
    lambda x: torch.cat([x, x], -1)[..., ::2],
    lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    lambda x: torch._neg_view(x),
]
CHANGES = [
    *[lambda norm, tail: None] * 4,
    lambda norm, tail: (norm.train(not norm.training), tail.train(not tail.training)),
    lambda norm, tail: (setattr(norm, "eps", 2 * norm.eps), setattr(tail, "p", 0.25 - tail.p)),
    lambda norm, tail: setattr(norm, "momentum", None),
    lambda norm, tail: setattr(norm, "track_running_stats", not norm.track_running_stats),
    lambda norm, tail: (norm.weight.requires_grad_(False), tail.bias.requires_grad_(False)),
    lambda norm, tail: setattr(
        norm.running_var, "requires_grad", not norm.running_var.requires_grad
    ),
    lambda norm, tail: setattr(tail, "prenorm", not tail.prenorm),
    lambda norm, tail: (norm.bfloat16(), tail.bfloat16()),
    lambda norm, tail: (norm.float(), tail.float()),
]


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def _moving_hooks():
    return torch.autograd.graph.saved_tensors_hooks(
        lambda t: torch.stack([t, t], -1), lambda t: t[..., 0]
    )


CONTEXTS = [contextlib.nullcontext] * 6 + [
    torch.no_grad,
    torch.inference_mode,
    Watching,
    _moving_hooks,
    lambda: torch.autograd.set_detect_anomaly(True, check_nan=False),
]


def _call(rng, norm, tail, device):
    """A function of the input, and its other leaves."""
    shape = rng.choice([0, 1, 2, 5, 5, 5, 300, 301]), WIDTH, *rng.choice([(), (WIDTH,), (3, WIDTH)])
    dtype = rng.choice([torch.float32] * 3 + [torch.bfloat16] * 2 + [torch.float64])
    x, residual, grad = (
        rng.choice(LAYOUTS)(random(*shape, dtype=dtype, device=device, seed=rng.randrange(99)))
        for _ in range(3)
    )
    x.requires_grad_(rng.random() < 0.8)
    options = (
        {"residual": residual.requires_grad_(rng.random() < 0.7)} if rng.random() < 0.4 else {}
    )
    if rng.random() < 0.5:
        options["activation"] = rng.choice([None, "relu", "silu"])
        options |= {"mask": x.detach()[:, 0] > 0} if rng.random() < 0.3 else {}
        return lambda x: norm(x, **options), x, residual, grad
    if rng.random() < 0.3:
        options["row_scale"] = x.new_full((len(x), *[1] * (x.dim() - 1)), 2.0)
    which = rng.choice([0, 0, 1])

    def one_result(x):
        return tail(x, **options)[which] if tail.prenorm else tail(x, **options)

    return one_result, x, residual, grad


def _step(rng, norm, tail, device, keep):
    rng.choice(CHANGES)(norm, tail)
    function, x, residual, grad = _call(rng, norm, tail, device)
    around_forward, around_backward = rng.choice(CONTEXTS), rng.choice([*CONTEXTS[:6], Watching])
    is_checkpointed, passes = rng.random() < 0.15, rng.choice([1, 1, 1, 2])
    leaves = [t for t in (x, residual, *norm.parameters(), *tail.parameters()) if t.requires_grad]
    if rng.random() < 0.4:  # A third call takes a shortcut, unless its context forbids that.
        with rng.choice([contextlib.nullcontext, torch.no_grad, around_forward])():
            function(x), function(x)
    with around_forward():
        output = checkpoint(function, x, use_reentrant=False) if is_checkpointed else function(x)
    keep(output), keep(output.requires_grad), keep(output.stride())
    for index in range(passes) if output.requires_grad else ():
        with around_backward():
            retain = index + 1 < passes and rng.random() < 0.7
            found = torch.autograd.grad(output, leaves, grad, retain, allow_unused=True)
        for gradient in found:
            keep(gradient)


def run(rng, device, group, keep, switch_stream):
    """`keep` gets each result."""
    torch.manual_seed(0)
    norm = syncnorm.SyncBatchNorm(WIDTH, process_group=rng.choice([None, group]), device=device)
    tail = syncnorm.FusedDropoutResidualLayerNorm(WIDTH, input_bias=True, device=device)

    def step():
        try:
            with switch_stream(rng.choice([0, 0, 1, 2])):
                _step(rng, norm, tail, device, keep)
        except (RuntimeError, ValueError, TypeError) as error:
            keep(type(error))
        for buffer in norm.buffers():
            keep(buffer)

    with warnings.catch_warnings(), ThreadPoolExecutor(1) as pool:
        warnings.simplefilter("ignore")
        for _ in range(25):
            pool.submit(step).result() if rng.random() < 0.15 else step()
