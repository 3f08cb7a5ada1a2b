"""Generates blocks from a small grammar, and compares each, fused, with its untouched twin.

python tests/support/generated_blocks.py FIRST_SEED COUNT
"""

import collections
import contextlib
import functools
import itertools
import math
import os
import random
import types

import numpy
import torch
import torch.distributed as dist
import torch.nn.functional as F
import twins
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import syncnorm

# Each statement may use x, and leaves its result in y. z is another tensor of that shape.
NORMS = [
    "y = self.norm(y)",
    "y = self.other(self.conv(y))",
    "y = self.inner(y)",
    "y = (self.norm if self.scale > 1 else self.other)(y)",
    "z, y = y, self.norm(y)",
    "y = self.norm(y) + self.other(z)",
]
ADDS = [
    "y = y + z",
    "y += z",
    "y = z + y",
    "y = z.add_(y)",
    "y = torch.add(y, x)",
    "y = y + self.table",
]
ACTIVATIONS = [
    "y = F.relu(y)", "y = self.act(y)", "y.relu_()", "y = F.silu(y)", "y = F.leaky_relu_(y, 0.2)",
    "y = self.helper(y)", "y = SHARED.function(y)", "y = F.gelu(y)",
]  # fmt: skip
PLAIN = [
    "z = z * self.scale", "z = z * self._gain", "z = z + self.OFFSET", "z = z * self.config.gain",
    "z = z * GAIN", "z = z * self.sizes[-1]", "z = z * self.options.get('gain', 2)",
    "z = z * getattr(self, 'late', 1.0)", "z = z * self.doubled", "z = z * helper(2)",
    "z = z.flip(0)", "z = z[:, :, :1].expand_as(z).clone()", "z.mul_(0.5)", "y.mul_(0.5)",
    "z[:, 0] = 1", "z = z if x.shape[0] > 3 else -z", "z = z if self.training else 2 * z",
    "z = F.dropout(z, 0.3, self.training)", "z = z + torch.randn_like(z)",
    "z = z * sum(n for n in range(x.dim()))", "z = torch.stack([z * n for n in (1, 2)]).sum(0)",
    "z = z + F.embedding(self.ids, self.table.view(2, 2), max_norm=0.5).sum()",
    "z = z + self.table[self.ids].sum()", "self.table.mul_(1.5)", "assert x.shape[0] > 2",
    "z = self.norm.running_mean[:, None].expand_as(z)", "z = z * (x.dtype == torch.float64)",
    "z = z * torch.is_grad_enabled()", "z = z * float(os.environ.get('TWIN_GAIN', 1))",
    "z = z * (1 + torch.backends.cudnn.benchmark)",
]  # fmt: skip
AWKWARD = [
    # Effects.
    "self.calls += 1", "self.seen.append(y.detach().sum())", "self.counts['calls'] += 1",
    "LOG.append(x.shape[0])", "self.last = y", "type(self).total += 1", "self.config.steps += 1",
    "self.steps += 1", "self.observe(y)", "z = z * next(self.counter)",
    "z = z * cached(x.shape[0])", "setattr(self, 'late', 3.0)", "y.note = 1",
    "self.queue.append(1)", "SHARED.flags.add(x.shape[0])",
    "z = z * self.options.setdefault('gain', 3)", "count()",
    # Random numbers.
    "z = z * random.random()", "z = z * random.sample(range(9), 2)[0]",
    "order = [0, 1, 2, 3]; random.shuffle(order); z = z[:, order]", "z = z * self.rng.random()",
    "z = z * self.rng.choice([1, 2, 3])", "z = z * numpy.random.rand()", "z = z * self.draw()",
    "z = z * torch.rand((), generator=self.generator)", "z = z * max([1, 2], key=self.key)",
    # Branches and checks on values, or on what a tracer gets wrong.
    "z = z if z.sum() > 0 else -z", "z = z * z.max().item()", "assert x.isfinite().all()",
    "torch._assert(x.isfinite().all(), 'finite')", "z = z * (1 + torch.compiler.is_compiling())",
    "z = z * (1 + (y.grad_fn is None))", "z = z * (1 + x._version)", "z = z * [*{3, 2, len(x)}][0]",
    "z = z * len(f'{z.sum():.3f}')",
    "try: z = z + self.table[self.ids].sum()\nexcept IndexError: z = -z",
    "try: z = z + self.table[self.ids].sum()\nfinally: self.table.add_(1)",
    "with torch.no_grad(): z = z * 2", "with self.watching(): z = z + self.table[self.ids].sum()",
    "y.register_hook(lambda g: 2 * g) if y.requires_grad else None", "z.data = z.data * 2",
    "z = z * max(y.sum(), y.sum() * 1)", "z = z * math.sqrt(y.square().sum())",
    "z.unsqueeze_(0)", "z = z * round(y.sum())", "z = z * (not y.sum())",
    "z = z * self.tally['new']",
    # Collectives.
    "parts = [y * 0]; dist.all_gather(parts, y); parts[0] = y; y = torch.cat(parts)",
    "parts = [torch.empty_like(y)]; dist.all_gather(parts, y); z = parts[0]; parts[0] = y",
    "dist.all_reduce(z)", "z = z * dist.get_world_size()",
    "y = checkpoint(self.inner, y, use_reentrant=False)",
]  # fmt: skip

SOURCE = """
GAIN, LOG, SHARED = 1.5, [], types.SimpleNamespace(function=F.relu, flags=set())

def helper(n, more=1):
    return n + more

@functools.lru_cache
def cached(n):
    LOG.append(n)
    return len(LOG)

def count():
    global GAIN
    GAIN += 1

class Config:
    gain, steps = 0.5, 0

class Block(nn.Module):
    OFFSET, total = 0.25, 0

    def __init__(self):
        super().__init__()
        self.conv, self.act = nn.Conv1d(4, 4, 1), nn.ReLU(True)
        self.norm, self.other = nn.BatchNorm1d(4), nn.BatchNorm1d(4)
        self.inner = nn.Sequential(nn.BatchNorm1d(4), nn.LeakyReLU(0.1))
        self.scale, self._gain, self.config = 2.0, 0.7, Config()
        self.sizes, self.options, self.generator = [1, 2], dict(), torch.Generator()
        self.calls, self.seen, self.counts, self.queue = 0, [], dict(calls=0), collections.deque()
        self.counter, self.rng = itertools.count(1), random.Random(1)
        self.draw, self.key = functools.partial(random.uniform, 1, 2), lambda _: random.random()
        self.tally = collections.defaultdict(lambda: 2)
        self.register_buffer("table", torch.randn(4, 1))
        self.register_buffer("ids", torch.tensor([0, 1]))
        self.register_buffer("steps", torch.zeros(()))

    doubled = property(lambda self: 2 * self._gain)

    def helper(self, y):
        return F.relu(y)

    def observe(self, y):
        LOG.append(y.shape)

    @contextlib.contextmanager
    def watching(self):
        try:
            yield
        finally:
            self.table.add_(1)

    def forward(self, x):
        y, z = x * 1, x.sin()
{body}
        return y * x + z
"""

CHANGES = [
    "pass", "pass", "pass", "block.scale = 0.5", "block._gain = 3", "Block.OFFSET = 2.0",
    "Config.gain = 4", "block.config.gain = 6", "GAIN = -1.0", "block.sizes.append(7)",
    "block.options['gain'] = 5", "block.late = 2.0", "helper.__defaults__ = (5,)",
    "helper.__code__ = (lambda n, more=1: n * 7).__code__",
    "Block.helper = lambda self, y: y.tanh()",
    "Block.helper.__code__ = (lambda self, y: y.cos()).__code__", "SHARED.function = torch.tanh",
    "Block.doubled = property(lambda self: 9.0)", "block.act = nn.GELU()", "block.eval()",
    "block.norm.eval()", "block.norm.momentum = 0.6", "block.conv.requires_grad_(False)",
    "block.ids.fill_(9)",
    "block.norm.register_forward_hook(lambda *a: LOG.append(a[2].detach().sum()))",
    "block.act.register_forward_hook(lambda *a: a[2] - 1)",
    "block.conv.register_forward_hook(lambda m, *a: setattr(m, 'seen', 1), always_call=True)",
    "os.environ['TWIN_GAIN'] = '3'", "torch.backends.cudnn.benchmark = True",
]  # fmt: skip
CALLS = ["block(x)"] * 8 + [
    "torch.no_grad()(block)(x)",
    "block(x * (x[0, 0, 0] / 0))",
    "block(x[:, :3])",
    "block(x=x)",
    "watched(block, x)",
]


def watched(block, x):
    with FlopCounterMode(display=False):
        return block(x)


NAMES = {
    each.__name__.rpartition(".")[2]: each
    for each in (collections, contextlib, functools, itertools, os, random, types, numpy, torch, nn)
} | {"F": F, "math": math, "dist": dist, "checkpoint": checkpoint, "watched": watched}


def generate(rng):
    """The source of a block, and for each step a change, a call and a batch size."""
    lines = []
    for _ in range(rng.randint(1, 2)):
        for choices, chance in (
            (PLAIN, 0.4),
            (NORMS, 1),
            (PLAIN, 0.4),
            (ADDS, 0.6),
            (ACTIVATIONS, 0.8),
        ):
            lines += [rng.choice(choices)] * (rng.random() < chance)
    for choices, chance in (PLAIN, 0.4), (AWKWARD, 0.5):
        if rng.random() < chance:
            lines.insert(rng.randint(0, len(lines)), rng.choice(choices))
    size = rng.choice([2, 4])
    steps = [("pass", "block(x)", size), ("pass", rng.choice(CALLS), size)]
    steps += [(rng.choice(CHANGES), rng.choice(CALLS), rng.choice([size] * 3 + [5])) for _ in "ab"]
    return SOURCE.format(body=twins.indented(lines)), steps


def run(names, steps, device, prepare):
    twins.seed_all(0)
    block = names["block"] = prepare(names["Block"]().to(device, torch.float64))
    records = []
    try:
        for change, call, size in steps:
            exec(change, names)
            x = torch.randn(size, 4, 3, dtype=torch.float64).to(device)
            effects = lambda: (  # noqa: E731
                names["LOG"], names["GAIN"], sorted(names["SHARED"].flags), names["Block"].total,
                block.calls, block.seen, block.counts, len(block.queue), block.config.steps,
                block.options, getattr(block, "last", None), getattr(block, "late", None),
                repr(block.counter), block.rng.getstate(), block.generator.get_state(),
                hasattr(block.conv, "seen"), block.tally,
            )  # fmt: skip
            records.append(twins.step(block, call, names, x, effects))
    finally:
        os.environ.pop("TWIN_GAIN", None)
        torch.backends.cudnn.benchmark = False
    return records


def check(rng, device="cpu"):
    return compare(*generate(rng), device)


def compare(source, steps, device):
    """Returns whether anything in the block's own forward was fused."""
    fused = []

    def fuse(block):
        block = syncnorm.fuse_activations(syncnorm.convert_sync_batchnorm(block))
        block.register_forward_hook(lambda *_: fused.extend(syncnorm.fusion_report(block).items()))
        return block

    with twins.module_of(source, NAMES) as names:
        found = run(names, steps, device, fuse)
    with twins.module_of(source, NAMES) as names:
        wanted = run(names, steps, device, syncnorm.convert_sync_batchnorm)
    twins.assert_same(
        found, wanted, [1e-9] * len(steps), f"{source[source.index('    def forward') :]}\n{steps}"
    )
    return any(line.startswith("fused") for name, line in fused if name != "inner.0")


if __name__ == "__main__":
    twins.main(check)
