"""`masked` gives what plain batch norm gives on the valid positions, whenever a pass runs."""

import copy
import pickle
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from oracle import assert_close, random
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import syncnorm
from syncnorm._batch_norm import mask_blocks
from syncnorm._torch import autograd


def plain_net(device):
    torch.manual_seed(1)
    layers = nn.Conv1d(3, 4, 1), nn.BatchNorm1d(4), nn.SiLU(), nn.BatchNorm1d(4), nn.Tanh()
    return nn.Sequential(*layers).to(device, torch.float64)


@pytest.fixture(params=["converted", "patched"])
def net(request, device):
    torch.compiler.reset()
    if request.param == "patched":
        syncnorm.patch(), request.addfinalizer(syncnorm.unpatch)
    converter = nn.SyncBatchNorm if request.param == "patched" else syncnorm
    return converter.convert_sync_batchnorm(plain_net(device))


def batch(device, seed):
    x = random(3, 3, 7, device=device, dtype=torch.float64, seed=seed).requires_grad_()
    return x, torch.arange(7, device=device) < torch.tensor([[7], [2 + seed], [5 - seed]]).to(
        device
    )


def loss_of(output):
    return (output.square() + output).sum()


def assert_right_gradient(x, mask):
    """`mask` is None for a batch that had none."""
    leaf = x.detach().requires_grad_()
    valid = leaf if mask is None else leaf.transpose(1, 2)[mask].T[None]
    loss_of(plain_net(x.device)(valid)).backward()
    assert_close(x.grad, leaf.grad, "the input gradient", tolerance=1e-10)


class OtherCheckpoint(torch.autograd.Function):
    """As fairscale, DeepSpeed and Megatron have one."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach().requires_grad_()
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.function(ctx.x).backward(gradient)
        return None, ctx.x.grad


WAYS = {
    "plain": lambda f, x: f(x),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "not reentrant": partial(checkpoint, use_reentrant=False),
    "nested": lambda f, x: WAYS["reentrant"](partial(WAYS["not reentrant"], f), x),
    "another library's": OtherCheckpoint.apply,
}


def check_batches_in_flight(model, run, device):
    """The last backward passes run inside the `with` of another batch."""
    batches = [batch(device, 0), (batch(device, 1)[0], None), batch(device, 2)]
    losses = []
    for x, mask in batches:
        with nullcontext() if mask is None else syncnorm.masked(model, mask):
            losses.append(loss_of(run(x)))
    losses[0].backward()
    with syncnorm.masked(model, batch(device, 3)[1]):
        (losses[1] + losses[2]).backward()
    for x, mask in batches:
        assert_right_gradient(x, mask)


@pytest.mark.parametrize("way", WAYS)
def test_batches_in_flight(net, device, way):
    check_batches_in_flight(net, partial(WAYS[way], net), device)
    assert net[1].num_batches_tracked == 3


@pytest.mark.parametrize("way", ["plain", "another library's"])
def test_fused(net, device, way):
    check_batches_in_flight(syncnorm.fuse_activations(net), partial(WAYS[way], net), device)
    assert syncnorm.fusion_report(net)["1"] == "fused: silu"


@pytest.mark.parametrize("place", ["inside", "outside"])
def test_compiled_with_a_checkpoint(net, device, place):
    compile = partial(torch.compile, backend="aot_eager", fullgraph=True)
    checkpointed = WAYS["not reentrant"]
    inside = compile(lambda x: checkpointed(net, x))
    run = inside if place == "inside" else partial(checkpointed, compile(net))
    net.apply(lambda layer: setattr(layer, "track_running_stats", False))
    check_batches_in_flight(net, run, device)


@pytest.mark.parametrize("way", ["not reentrant", "reentrant", "compiled"])
def test_threads(net, device, way):
    together, batches = (
        threading.Barrier(3, timeout=100),
        [batch(device, seed) for seed in range(3)],
    )
    batches[1] = batches[1][0], None
    run = torch.compile(net, backend="eager") if way == "compiled" else partial(WAYS[way], net)
    turn = threading.Lock()

    def step(x, mask):
        with nullcontext() if mask is None else syncnorm.masked(net, mask):
            together.wait()
            with turn:
                loss = loss_of(run(x))
            together.wait()
        return loss

    with ThreadPoolExecutor(3) as pool:
        sum(pool.map(step, *zip(*batches, strict=True))).backward()
    for x, mask in batches:
        assert_right_gradient(x, mask)


@pytest.mark.parametrize("way", WAYS)
def test_masks_are_freed_with_their_step(net, device, way):
    masks = []
    for step in range(4):
        x, mask = batch(device, step % 3)
        with syncnorm.masked(net, mask):
            loss = loss_of(WAYS[way](net, x))
        masks.append(weakref.ref(mask))
        del mask
        if way != "another library's":  # That one would add to its own copy's gradient.
            loss.backward(retain_graph=True), setattr(x, "grad", None)
        loss.backward()
        assert_right_gradient(x, batch(device, step % 3)[1])
    del loss
    assert not any(each() is not None for each in masks)


@pytest.mark.parametrize("way", ["reentrant", "not reentrant"])
def test_block_begins_while_another_thread_frees_the_last(net, device, way, monkeypatch):
    """As gloo's thread does, which holds on to a checkpoint until just after an all-reduce."""
    wrap, is_undoing = autograd.wrap_second_passes, threading.Event()

    def with_a_slow_undo(wrapper):
        undo = wrap(wrapper)
        return lambda: (is_undoing.set(), time.sleep(0.1), undo())

    monkeypatch.setattr(autograd, "wrap_second_passes", with_a_slow_undo)
    monkeypatch.setattr(mask_blocks, "_living", set())  # Other tests may have left some.
    x, mask = batch(device, 0)
    with syncnorm.masked(net, mask):
        graphs = [WAYS[way](net, x)]
    (other := threading.Thread(target=graphs.clear)).start()
    assert is_undoing.wait(10)
    with syncnorm.masked(net, mask):
        other.join()
        loss = loss_of(WAYS[way](net, x))
    loss.backward()
    assert_right_gradient(x, mask)


def test_hugging_faces_forms_of_mask_under_ddp(net, device, one_rank_group):
    model, (x, mask) = DistributedDataParallel(net), batch(device, 0)
    with syncnorm.masked(model, mask.long()[:, None].cpu(), torch.ones(3, 9).long(), mask):
        loss = loss_of(model(x))
    loss.backward()
    assert_right_gradient(x, mask)


def test_copies_made_inside_have_no_mask(net, device):
    with syncnorm.masked(net, batch(device, 0)[1]):
        for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
            x = batch(device, 0)[0]
            loss_of(twin(x)).backward()
            assert_right_gradient(x, None)


def test_mask_that_does_not_fit_or_is_not_the_only_one(net, device):
    x, mask = batch(device, 0)
    for masks, problem in ([mask[:, :5]], "no mask fits"), ([mask, ~mask], "several different"):
        message = rf"{problem}.*layer '1'.*\(3, 4, 7\).*\(3, [57]\)"
        with pytest.raises(ValueError, match=message), syncnorm.masked(net, *masks):
            net(x)
    assert net[1].num_batches_tracked == 0


def test_what_cannot_be_known_is_refused(net, device):
    x, mask = batch(device, 0)
    other = OtherCheckpoint.apply
    for run, reason in [
        (partial(other, partial(other, net)), "inside another"),
        (partial(other, torch.compile(net, backend="aot_eager")), "under torch.compile"),
        (lambda x: (WAYS["reentrant"](net, x), mask.fill_(True))[0], "changed in place"),
    ]:
        with syncnorm.masked(net, mask):
            loss = loss_of(run(x))
        with pytest.raises(RuntimeError, match=reason):
            loss.backward()


def test_bad_arguments(device):
    mask, plain = batch(device, 0)[1], plain_net(device)
    for arguments, message in [
        ((plain, mask), "no batch norm that runs on syncnorm"),
        ((plain, mask, mask.float()), r"masks\[1\] must be a tensor of booleans or integers"),
        ((nn.Sequential(syncnorm.SyncBatchNorm(3), plain), mask), "'1.1' of model .* the padding"),
        ((plain,), "at least one mask"),
        ((mask, mask), "model must be an nn.Module"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message), syncnorm.masked(*arguments):
            pass


class Pruned(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(4, dtype=torch.float64)
        self.register_buffer("_masks", torch.tensor([1.0, 0, 1, 0]))
        self._stay = 0.5

    def forward(self, x):
        return super().forward(x) * self._masks + self._stay


@pytest.mark.parametrize("route", ["conversion", "patch"])
def test_layers_own_attributes_outlast_masked_local_and_a_copy(device, one_rank_group, route):
    reference, net = (nn.Sequential(Pruned()).to(device) for _ in range(2))
    x = random(6, 4, device=device, dtype=torch.float64)
    mask = torch.arange(6, device=device) < 4
    try:
        if route == "patch":
            syncnorm.patch(convert=True)
        else:
            syncnorm.convert_sync_batchnorm(net)
        model = DistributedDataParallel(net)
        with syncnorm.masked(model, mask):
            assert_close(model(x)[mask], reference(x[mask]))
        with syncnorm.local(model):
            assert_close(net(x), reference(x))
        assert_close(copy.deepcopy(net)(x), reference(x))
    finally:
        syncnorm.unpatch()
