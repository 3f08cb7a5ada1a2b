"""Generates norm-like layers from a small grammar, and compares each, converted, with its twin.

python tests/support/generated_norms.py FIRST_SEED COUNT
"""

import contextlib
import random
import types
import warnings

import numpy
import torch
import torch.distributed as dist
import torch.nn.functional as F
import twins
from conversion import ran_on_our_layer_norm
from oracle import TOLERANCES
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import syncnorm

EPS = [
    "self.eps", "self._eps", "self.EPS", "self.config.eps", "EPS", "self.options['eps']", "1e-2",
    "self.computed", "getattr(self, 'late', 0.3)", "eps_of(self)", "self.epsilons[-1]", "CLOSED",
    "self.unset or torch.finfo(x.dtype).eps * 1e4", "0.5 if x.dtype == torch.float32 else 0.01",
    "self.eps if self.training else 1.0", "self.eps * x.shape[-1]", "self.numpy_eps", "self.tiny()",
]  # fmt: skip
ODD_EPS = [
    "self.eps * x.shape[-2]", "self.eps * len(x)", "random.random()", "self.rng.random()",
    "self.eps if x.shape[-2] < 5 else 1.0", "self.eps if x.abs().max() < 50 else 1.0",
    "self.eps * (1 + x.requires_grad)", "self.eps * (1 + torch.is_grad_enabled())", "-1e-9",
    "self.array[0]", "self.eps * dist.get_world_size()", "self.eps * (1 + x.is_contiguous())",
]  # fmt: skip
CENTRES = ["pass", "h = h - h.mean(-1, keepdim=True)", "h = h - h.sum(-1, True) / h.size(-1)"]
SCALES = [
    "h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + eps)",
    "h = h / (eps + (h * h).mean(dim=self.axis, keepdim=True)).sqrt()",
    "h = F.layer_norm(h, self.normalized_shape, eps=eps)",
    "h = F.rms_norm(h, h.shape[-1:], None, eps)",
    "h = self.normalise(h, eps)",
    "h = super().forward(h)",
]
AFFINES = [
    "h = h * self.weight", "h = h * (self._offset + self.weight)",
    "h = self.weight * h + self.bias",
    "h = h * self.weight if self.bias is None else torch.addcmul(self.bias, h, self.weight)",
    "pass",
]  # fmt: skip
AWKWARD = [
    "self.calls += 1", "self.counts['calls'] += 1", "self.seen.append(x.shape[-1])",
    "LOG.append(1)", "self.observe(h)", "self.last = h", "type(self).total += 1",
    "self.config.steps += 1", "count()", "self.options.update(eps=2 * self.options['eps'])",
    "h = h * 1; h *= 2", "self.weight.data.mul_(1.1)", "h = F.dropout(h, 0.2, self.training)",
    "h = h + 1e-3 * torch.randn_like(h)", "numpy.random.rand()", "h = h.clamp(-30, 30)",
    "h = h.half().to(h.dtype)", "h = h - 1e-3 * h.mean(-1, True).detach()",
    "h = h if x.shape[-2] < 5 else 2 * h", "h = h if x.dim() == 3 else -h",
    "dist.all_reduce(x.detach())", "assert x.isfinite().all()", "assert x.shape[-2] < 5",
    "h = h.view(-1, 8).view(x.shape)", "h = h - h.mean(0, keepdim=True)", "h = h + 0 * self.extra",
    "h = h * self.factor", "h = h + 1e-9 * x", "try: h = h * float(self.weight[0])\nexcept: pass",
    "with torch.no_grad(): h = h * 1",
]  # fmt: skip

SOURCE = """
EPS, LOG = 0.2, []

def eps_of(layer, factor=2):
    return factor * layer._eps

def count():
    global EPS
    EPS *= 2

class Config:
    eps, steps = 0.05, 0

def make(CLOSED):
  class Base(nn.LayerNorm):
    def forward(self, x):
        return F.layer_norm(x, self.normalized_shape, None, None, self._eps)

  class OddLayerNorm(Base):
    EPS, total, factor = 0.4, 0, 1

    def __init__(self, config, eps, offset):
        super().__init__(8, eps)
        nn.init.normal_(self.weight), nn.init.normal_(self.bias)
        self.extra = nn.Parameter(torch.ones(8))
        self._eps, self._offset, self.config = 3 * eps, offset, config
        self.unset, self.axis = None, -1
        self.options, self.epsilons, self.array = dict(eps=eps), [eps], numpy.array([0.1, 0.2])
        self.calls, self.seen, self.counts, self.rng = 0, [], dict(calls=0), random.Random(1)
        self.numpy_eps, self.qconfig = numpy.float64(eps), None

    computed = property(lambda self: 2 * self.eps)
    tiny = staticmethod(lambda: EPS / 8)

    def normalise(self, h, eps):
        return h * (h.square().mean(-1, True) + eps) ** -0.5

    def observe(self, h):
        LOG.append(h.shape)

    def forward(self, x):
{body}
        return h

  def reclose(value):
    nonlocal CLOSED
    CLOSED = value

  return OddLayerNorm, reclose

Norm, reclose = make(0.6)
config = Config()
"""

CHANGES = [
    "pass", "layer.eps = 0.9", "layer._eps = 0.8", "layer._offset = 1 - layer._offset",
    "Norm.EPS = 2", "layer.EPS = 3", "config.eps = 0.7", "Config.eps = 1.5", "EPS = 1.0",
    "layer.options['eps'] = 0.6", "layer.config = types.SimpleNamespace(eps=2.0, steps=0)",
    "layer.late = 2.0", "reclose(2.5)", "layer.epsilons.append(4.0)", "eps_of.__defaults__ = (9,)",
    "layer.unset = 0.5", "layer.axis = -2", "Norm.computed = property(lambda self: 5.0)",
    "Norm.forward = lambda self, x: x.tanh()",
    "Norm.normalise.__code__ = (lambda self, h, eps: 2 * h).__code__", "Norm.factor = 2",
    "layer.normalise = lambda h, eps: h.sin()", "Norm.__base__.forward = lambda self, x: x.cos()",
    "model.eval()", "layer.bias = None",
    "layer.weight = nn.Parameter(2 * layer.weight[:1].detach())",
    "vars(layer).pop('qconfig', None)", "layer.array = numpy.array([0.5, 0.6])", "layer.step = 1",
    "layer.forward = lambda x: 2 * type(layer).forward(layer, x)", "layer.requires_grad_(False)",
    "nn.utils.parametrize.register_parametrization(layer, 'weight', nn.Dropout(0.5))",
    "F = types.SimpleNamespace(**vars(F) | dict(layer_norm=lambda h, *a, **k: h))",
]  # fmt: skip
CALLS = ["both(x)"] * 6 + [
    "both(x[0])", "both(100 * x)", "both(x / 30)", "both(x[..., :7])", "both(x[:0])",
    "both(x.transpose(0, 1))", "model[0](x=x)", "model[0](input=x)", "torch.no_grad()(both)(x)",
    "checkpoint(both, x, use_reentrant=False)", "under_mode(lambda: both(x))",
    "under_mode(lambda: checkpoint(both, x, use_reentrant=False))",
]  # fmt: skip


class Counting(TorchFunctionMode):
    def __init__(self, log):
        super().__init__()
        self.log = log

    def __torch_function__(self, function, _, args=(), kwargs=None):
        if function in (F.layer_norm, torch.rsqrt):
            self.log.append(function.__name__)
        return function(*args, **(kwargs or {}))


def generate(rng):
    """The source of a layer, and for each step a change, a call, a length and a type."""
    eps = rng.choice(EPS if rng.random() < 0.85 else ODD_EPS)
    lines = [rng.choice(each) for each in (CENTRES, SCALES, AFFINES)]
    if rng.random() < 0.35:
        lines.insert(rng.randint(0, 3), rng.choice(AWKWARD))
    types = torch.float32, torch.float64
    steps = [
        (
            rng.choice(CHANGES) if step else "pass",
            rng.choice(CALLS),
            rng.choice([3, 6]),
            rng.choice(types),
        )
        for step in range(5)
    ]
    return SOURCE.format(body=twins.indented([f"h, eps = x, {eps}", *lines])), steps


def run(source, steps, device, prepare):
    modules = random, types, numpy, torch
    names = {each.__name__: each for each in modules} | {"F": F, "nn": nn, "dist": dist}
    names |= {"checkpoint": checkpoint, "__name__": "generated"}
    exec(source, names)
    twins.seed_all(0)
    model = nn.ModuleList(names["Norm"](names["config"], *each) for each in [(0.1, 0), (0.02, 1)])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = prepare(model.to(device))
    outputs = []

    def both(x):
        outputs.append(torch.stack([layer(x) for layer in model]))
        return outputs[-1]

    def under_mode(call):
        with Counting(names["LOG"]):
            return call()

    def effects():
        own = [
            (m.calls, m.seen, m.counts, m.options, m.rng.getstate(), "last" in vars(m))
            for m in model
        ]
        return (
            names["LOG"],
            names["EPS"],
            names["config"].steps,
            [*model.parameters()],
            own,
            model[0].total,
        )

    names |= {"model": model, "layer": model[0], "both": both, "under_mode": under_mode}
    records = []
    for change, call, length, dtype in steps:
        with contextlib.suppress(KeyError, AttributeError):  # An earlier change may rule it out.
            exec(change, names)
        model.to(dtype)
        x = (torch.randn(2, length, 8, dtype=dtype) + 1).to(device)
        records.append(twins.step(model, call, names, x, effects))
    return any(map(ran_on_our_layer_norm, outputs)), records


def check(rng, device="cpu"):
    """Returns whether our layer norm ran."""
    source, steps = generate(rng)
    has_run, found = run(source, steps, device, syncnorm.convert_layer_norm)
    _, wanted = run(source, steps, device, lambda model: model)
    body = source[source.rindex("    def forward") : source.index("  def reclose")]
    twins.assert_same(found, wanted, [TOLERANCES[step[-1]] for step in steps], f"{body}{steps}")
    return has_run


if __name__ == "__main__":
    twins.main(check)
