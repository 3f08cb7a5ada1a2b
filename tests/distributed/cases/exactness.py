"""N ranks give what batch norm gives on all their elements together."""

import itertools

import oracle
import pytest
import torch
import torch.distributed as dist
from batch_norm_case import check, expect, make_layer, parameter_type, random_mask
from oracle import FLOATS, channels_last, random
from torch import nn


def parts(job, sizes, dtype=torch.float32, seed=0, mean=0.0, plane=lambda rank: (5, 7)):
    return [
        random(
            sizes[r % len(sizes)],
            6,
            *plane(r),
            dtype=dtype,
            device=job.device,
            seed=seed + r,
            mean=mean + r % 3,
        )
        for r in range(job.ranks)
    ]


def case_unequal_batches_and_image_sizes(job):
    for dtype, layout in itertools.product(FLOATS, (torch.clone, channels_last)):
        inputs = parts(job, [1, 3, 8], dtype, plane=lambda rank: (3 + 15 * (rank % 2), 20 - rank))
        layer = make_layer(6, job.device, parameter_type(dtype))
        check(layer, [layout(x) for x in inputs], job.rank)


def case_running_statistics_have_the_same_bits_on_all_ranks(job):
    layer = make_layer(6, job.device, torch.float64)
    for step in range(3):
        check(layer, parts(job, [4, 0, 9, 1], torch.float64, seed=step), job.rank)
    mine = torch.cat([layer.running_mean, layer.running_var])
    everyones = [torch.empty_like(mine) for _ in range(job.ranks)]
    dist.all_gather(everyones, mine)
    assert all(torch.equal(mine, other) for other in everyones)


def case_one_rank_is_empty(job):
    for needs_grad in (True, job.rank != 1):
        layer = make_layer(6, job.device)
        output = check(layer, parts(job, [3, 0, 2]), job.rank, needs_grad=needs_grad)
        if job.rank == 1:
            assert output.shape == (0, 6, 5, 7)
            assert not layer.weight.grad.any() and not layer.bias.grad.any()


def case_every_rank_is_empty(job):
    layer, untouched = make_layer(6, job.device), make_layer(6, job.device)
    x = parts(job, [0])[0].requires_grad_()
    layer(x).sum().backward()
    assert x.grad.shape == x.shape and not layer.weight.grad.any()
    assert torch.equal(layer.running_mean, untouched.running_mean)
    assert torch.equal(layer.running_var, untouched.running_var)


def case_one_value_per_channel_on_each_rank(job):
    layer = make_layer(6, job.device, torch.float64, eps=0.1)
    check(layer, parts(job, [1], torch.float64, plane=lambda rank: ()), job.rank)


def case_one_value_per_channel_in_all(job):
    layer = make_layer(6, job.device)
    output = layer(random(int(job.rank == 0), 6, device=job.device))
    output.sum().backward()
    assert (output == layer.bias).all()
    assert all(
        t.isfinite().all() for t in (layer.running_mean, layer.running_var, layer.weight.grad)
    )


def case_fused_activations_residuals_and_inplace(job):
    fused = itertools.product(oracle.ACTIVATIONS, (False, True), [False])
    for dtype, (activation, has_residual, inplace) in itertools.product(
        (torch.bfloat16, torch.float32), [*fused, (None, False, True), ("leaky_relu", False, True)]
    ):
        sizes = [5, 0, 2, 1] if job.ranks > 2 or dtype == torch.bfloat16 else [5, 2]
        layer = make_layer(6, job.device, inplace=inplace)
        residuals = parts(job, sizes, dtype, seed=50) if has_residual else None
        how = {"activation": activation, "negative_slope": 0.1}
        check(layer, parts(job, sizes, dtype), job.rank, residuals=residuals, **how)


def case_masks_and_a_rank_with_nothing_valid(job):
    for dtype in (torch.float32, torch.float64):
        inputs = parts(job, [3, 2, 8], dtype)
        masks = [random_mask(x, r, (0, 9, -1)[r % 3]) for r, x in enumerate(inputs)]
        layer = make_layer(6, job.device, parameter_type(dtype))
        check(layer, inputs, job.rank, masks=masks, activation="relu")


def case_only_one_rank_has_a_mask(job):
    layer, inputs = make_layer(6, job.device), parts(job, [3, 2])
    masks = [random_mask(x, r, -99 * r) for r, x in enumerate(inputs)]
    call = layer if job.rank == 0 else lambda x, **_: layer(x)
    check(layer, inputs, job.rank, masks=masks, call=call)


def case_float64_far_from_zero(job):
    inputs = parts(job, [3, 0, 2], torch.float64, mean=1.7e9)
    layer = make_layer(6, job.device, torch.float64)
    exact, _ = expect(layer, [x - 1.7e9 for x in inputs])
    four_roundings = 4 * torch.finfo(torch.float64).eps * 1.7e9
    oracle.assert_close(layer(inputs[job.rank]), exact.output[job.rank], tolerance=four_roundings)
    oracle.assert_close(layer.running_var, exact.running_var)


def case_subgroups(job):
    group, _ = dist.new_subgroups(2)
    pair = parts(job, [2, 5, 3])[job.rank // 2 * 2 :][:2]
    check(make_layer(6, job.device, process_group=group), pair, job.rank % 2)


def case_rank_outside_the_group(job):
    layer = make_layer(6, job.device, process_group=dist.new_group([0]))
    if job.rank == 0:
        check(layer, parts(job, [3])[:1])
        return
    with pytest.raises(ValueError, match=f"rank {job.rank} is not a member of process_group"):
        layer(parts(job, [3])[0])
    assert layer.num_batches_tracked == 0


def case_error_is_within_twice_stocks_or_four_roundings(job):
    """Stock runs on GPUs only, so on the CPU the bound is four roundings."""
    for dtype, mean in itertools.product(FLOATS, (0.0, 30.0)):
        inputs = parts(job, [1, 3, 8], dtype, mean=mean, plane=lambda rank: (19, 21))
        layers = [make_layer(6, job.device, parameter_type(dtype))]
        if job.device.type == "cuda":
            layers.append(make_layer(6, job.device, parameter_type(dtype), cls=nn.SyncBatchNorm))
        exact, grads = expect(layers[0], inputs)
        errors = []
        for layer in layers:
            x = inputs[job.rank].clone().requires_grad_()
            output = layer(x)
            output.backward(grads[job.rank])
            results = {
                "output": (output, exact.output[job.rank]),
                "grad_input": (x.grad, exact.grad_input[job.rank]),
                "grad_weight": (layer.weight.grad, exact.grad_weight[job.rank]),
                "grad_bias": (layer.bias.grad, exact.grad_bias[job.rank]),
                "running_mean": (layer.running_mean, exact.running_mean),
                "running_var": (layer.running_var, exact.running_var),
            }
            errors.append({name: oracle.error(*pair) for name, pair in results.items()})
        for name, (result, _) in results.items():
            allowed = max(
                [4 * torch.finfo(result.dtype).eps / 2] + [2 * e[name] for e in errors[1:]]
            )
            if dtype == torch.float64:
                allowed = 1e-12
            assert errors[0][name] <= allowed, f"{name}, {dtype}, mean {mean}: {errors}"
