"""The fused layer norm against float64 torch."""

import itertools

import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_norm_case import NAMES, check, make
from oracle import FLOATS, assert_close, random
from saved_memory import saved_bytes
from torch import nn
from torch.utils.checkpoint import checkpoint

import syncnorm
from syncnorm.functional import dropout_residual_layer_norm


@pytest.mark.parametrize("p", [0.0, 0.1])
@pytest.mark.parametrize("without", [(), ("input_bias",)], ids=["input bias", "none"])
@pytest.mark.parametrize("width", [1024, 1000])
def test_all_five_gradients_in_the_eight_cases(device, width, without, p, poisoned_memory):
    tensors = make((8, 128, width), device, without=without)
    poisoned_memory()
    ours, _ = check(tensors, p=p)
    assert all(gradient.abs().max() > 0.1 for gradient in ours.values())


@pytest.mark.parametrize("rms", [False, True])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("width", [7, 96, 768, 1025, 4096, 12288, 65537])
def test_widths_and_types(device, width, dtype, rms):
    check(make((5, width), device, dtype), p=0.2, rms=rms, use="both")


@pytest.mark.parametrize("width", [33, 196, 1022, 40_004])
def test_rows_that_start_inside_a_vector(device, width):
    tensors = make((37, width), device, torch.bfloat16)
    check(tensors | {name: tensors[name].float() for name in ("weight", "bias")}, p=0.2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [33, 65, 100, 1023, 1280, 2049, 5120, 16383, 20480, 170_001])
def test_widths_without_residual_or_dropout(device, width, dtype):
    """Such calls have tilings of their own."""
    check(make((11, width), device, dtype, without=["residual", "input_bias"]))


@pytest.mark.parametrize("shape", [(1, 1025), (7, 1027), (9, 2053), (67, 1031)], ids=str)
@pytest.mark.parametrize("parameters", [torch.float16, torch.float32], ids=str)
def test_odd_widths_without_dropout(device, shape, parameters, poisoned_memory):
    """Each of 8 rows in turn starts at another place in a vector."""
    tensors = make(shape, device, torch.float16)
    tensors |= {name: tensors[name].to(parameters) for name in NAMES[2:]}
    poisoned_memory()
    check(tensors, use="both")
    check(tensors | {"residual": None, "bias": None}, rms=True, zero_centered_weight=True)


@pytest.mark.cuda
@pytest.mark.parametrize("without", [(), ("residual", "input_bias")], ids=["all", "plain"])
@pytest.mark.parametrize(
    "shape", [(9001, 1029), (601, 8191), (333, 16_383), (77, 65_535), (21, 170_003)], ids=str
)
def test_blocks_take_many_odd_rows_in_turn(shape, without, poisoned_memory):
    tensors = make(shape, "cuda", torch.float16, without)
    poisoned_memory()
    check(tensors)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("width", [20_480, 28_673, 65_536])
def test_clusters_take_many_rows_in_turn(width, dtype):
    check(make((333, width), "cuda", dtype), p=0.2, use="both")


@pytest.mark.parametrize("case", ["first element 1e4", "first part 1000", "mean 1000"])
def test_wide_rows_keep_their_digits(device, case):
    tensors = make((3, 200_000), device, without=["residual", "input_bias"])
    columns = {"first element 1e4": 1, "first part 1000": 8192, "mean 1000": None}[case]
    tensors["input"][:, :columns] += float(case.split()[-1])
    check(tensors)


@pytest.mark.parametrize("width", [7, 768, 65537])
def test_returned_mask_is_the_one_that_was_used(device, width):
    tensors = make((5, width), device)
    output, mask = dropout_residual_layer_norm(**tensors, p=0.25, return_mask=True)
    assert_close(output, oracle.layer_norm(*map(oracle.wide, tensors.values()), mask, 4 / 3)[0])


def test_width_one_gives_the_bias(device):
    tensors = {name: t.requires_grad_() for name, t in make((5, 1), device).items()}
    output = dropout_residual_layer_norm(**tensors, p=0.2)
    output.sum().backward()
    assert (output == tensors["bias"]).all() and tensors["bias"].grad == 5
    assert not any(tensors[name].grad.any() for name in NAMES if name != "bias")


@pytest.mark.parametrize(
    "shape", [(0, 64), (2, 0, 64), (64,), (3, 64), (100_000, 64), (300, 20_000)], ids=str
)
def test_row_counts(device, shape):
    check(make(shape, device), p=0.1)


@settings(max_examples=25)
@given(
    rows=st.integers(1, 70),
    width=st.integers(3, 300) | st.integers(1, 400).map(lambda n: 8 * n),
    dtype=st.sampled_from(FLOATS),
    without=st.sets(st.sampled_from(NAMES[1:])),
    p=st.sampled_from([0.0, 0.3]),
    use=st.sampled_from(["output", "z", "both"]),
    rms=st.booleans(),
)
def test_random_calls(device, rows, width, dtype, without, p, use, rms):
    check(make((rows, width), device, dtype, without), p=p, use=use, rms=rms)


def test_input_bias_gradient_is_the_column_sum(device):
    ours, _ = check(make((300, 96), device), p=0.4)
    assert_close(ours["input_bias"], ours["input"].double().sum(0))


@pytest.mark.parametrize("mode", ["upscale_in_train", "downscale_in_infer"])
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("p", [1e-9, 0.25, 1.0])
def test_modes(device, mode, training, p):
    _, mask = check(make((40, 96), device), p=p, mode=mode, training=training)
    assert float(mask.float().mean()) == pytest.approx(
        1 - p * training, abs=0.03 * (p == 0.25) + 1e-6
    )


@pytest.mark.parametrize("use", ["output", "z", "both"])
@pytest.mark.parametrize(
    "without", [NAMES[1:], ["residual", "input_bias"], ["weight"], []], ids=str
)
def test_absent_tensors_and_unused_results(device, without, use):
    check(make((6, 96), device, without=without), use=use)


@pytest.mark.parametrize("name", NAMES)
def test_only_some_gradients(device, name):
    check(make((6, 96), device), p=0.1, frozen=[name])
    check(make((6, 96), device), frozen=[other for other in NAMES if other != name])


@pytest.mark.parametrize("frozen", [[], ["weight"], ["bias"], ["input_bias"]], ids=str)
def test_many_rows_whose_column_sums_outgrow_the_registers(device, frozen):
    check(make((300, 10_000), device), p=0.1, frozen=frozen)


@pytest.mark.parametrize("which", [*NAMES, "grad"])
def test_strided_and_misaligned_tensors(device, which):
    def shifted(t):
        return torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape)

    for view in (shifted, lambda t: torch.stack([t, t], -1)[..., 0]):
        tensors = make((6, 96), device, torch.bfloat16)
        tensors["grad"] = tensors["residual"].flip(0)
        tensors[which] = view(tensors[which])
        grad = tensors.pop("grad")
        check(tensors, grad=grad, p=0.1)


def test_constant_rows_give_the_bias(device):
    tensors = make((4, 1000), device, without=["residual", "input_bias"])
    tensors["input"] = torch.tensor([0, 1, 1234.567, -6e4], device=device)[:, None].repeat(1, 1000)
    ours, _ = check(tensors)
    assert_close(ours["output"], tensors["bias"].expand(4, -1))


def test_zero_weight(device):
    tensors = make((6, 96), device)
    tensors["weight"][::2] = 0
    check(tensors, p=0.1)


@pytest.mark.parametrize(
    ("dtype", "mean", "std"), [(torch.float16, 60000, 800), (torch.float32, 1000, 1)]
)
def test_rows_far_from_zero(device, dtype, mean, std):
    tensors = make((64, 1024), device, dtype, without=["residual", "input_bias"])
    tensors["input"] = random(64, 1024, dtype=dtype, device=device, mean=mean, std=std)
    check(tensors)


def test_shared_gradient_is_not_written_over(device):
    grad = random(6, 96, device=device, seed=7)
    before = grad.clone()
    check(make((6, 96), device), grad=grad, p=0.1)
    assert torch.equal(grad, before)


def test_input_and_residual_do_not_share_a_gradient_tensor(device):
    ours, _ = check(make((6, 96), device))
    assert ours["input"].data_ptr() != ours["residual"].data_ptr()


@pytest.mark.parametrize("residual_in_fp32", [False, True])
@pytest.mark.parametrize("residual_type", [torch.float32, torch.bfloat16, None], ids=str)
def test_autocast_types(device, residual_type, residual_in_fp32):
    tensors = make((6, 96), device)
    tensors["input"] = tensors["input"].bfloat16()
    tensors["residual"] = residual_type and tensors["residual"].to(residual_type)
    call = torch.autocast(device, torch.bfloat16)(dropout_residual_layer_norm)
    ours, _ = check(tensors, p=0.1, use="both", residual_in_fp32=residual_in_fp32, call=call)
    assert ours["z"].dtype == (
        torch.float32 if residual_in_fp32 else residual_type or torch.bfloat16
    )


@pytest.mark.parametrize("rms", [False, True])
def test_statistics(device, rms):
    x = random(2, 3, 96, device=device, mean=2).requires_grad_()
    _, z, mask, mean, rstd = dropout_residual_layer_norm(
        x, x, p=0.5, rms=rms, prenorm=True, return_mask=True, return_stats=True
    )
    assert_close(z, x.double() * (1 + 2 * mask))
    exact_mean = z.double().mean(-1) * (not rms)
    assert_close(mean, exact_mean)
    assert_close(rstd, ((z.double() - exact_mean[..., None]).square().mean(-1) + 1e-5).rsqrt())
    assert not mean.requires_grad


def draw_mask(x, p=0.3):
    return dropout_residual_layer_norm(x, p=p, return_mask=True)[1]


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_masks_are_independent_with_the_right_rate(device, dtype):
    x = torch.ones(512, 1000, device=device, dtype=dtype)
    first, second = (draw_mask(x).double() - 0.7 for _ in range(2))
    five_sigma = 5 / x.numel() ** 0.5
    assert abs(first.mean()) < five_sigma * 0.21**0.5
    others = [second] + [first.roll(n, dim) for n, dim in itertools.product([1, 2, 4, 8], [0, 1])]
    assert all(abs((first * other).mean() / 0.21) < five_sigma for other in others)
    assert first.mean(0).abs().max() < 0.11 and first.mean(1).abs().max() < 0.08


def test_mask_follows_manual_seed(device):
    masks = []
    for seed, dtype in [(1, torch.float32), (1, torch.bfloat16), (2, torch.float32)]:
        torch.manual_seed(seed)
        masks.append(draw_mask(torch.ones(8, 96, device=device, dtype=dtype)))
    assert torch.equal(masks[0], masks[1]) and not torch.equal(masks[0], masks[2])


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_repeats_the_mask(device, reentrant):
    def call(input, residual, **rest):
        def run(*pair):
            return dropout_residual_layer_norm(*pair, **rest)

        return checkpoint(run, input, residual, use_reentrant=reentrant)

    check(make((6, 96), device), p=0.5, call=call)


@pytest.mark.parametrize(
    "options", [{}, {"p": 0.3, "prenorm": True}, {"p": 0.3, "rms": True}], ids=str
)
@pytest.mark.parametrize("without", [[], ["residual", "input_bias"]], ids=str)
def test_double_backward(device, options, without):
    tensors = {
        n: t.requires_grad_()
        for n, t in make((3, 6), device, torch.float64).items()
        if n not in without
    }

    def function(*values, **more):
        torch.manual_seed(1)
        return dropout_residual_layer_norm(
            **dict(zip(tensors, values, strict=True)), **options, **more
        )

    leaves = list(tensors.values())
    output, *_, mask = function(*leaves, return_mask=True)
    exact, _ = oracle.layer_norm(
        *map(tensors.get, NAMES), mask, 1 / (1 - options.get("p", 0)), rms="rms" in options
    )
    found, wanted = (
        torch.autograd.grad(y.sin().sum(), leaves, create_graph=True) for y in (output, exact)
    )
    for pair in zip(found, wanted, strict=True):
        assert_close(*pair)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)


def test_keeps_one_input_sized_tensor(device):
    layer = syncnorm.FusedDropoutResidualLayerNorm(1024, p=0.1, input_bias=True, device=device)
    x, residual = random(64, 1024, device=device), random(64, 1024, device=device)
    assert x.nbytes < saved_bytes(lambda: layer(x, residual)) < 1.05 * x.nbytes


@pytest.mark.parametrize("shape", [24, (4, 6)], ids=str)
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"elementwise_affine": False}], ids=str)
def test_module_stands_in_for_layer_norm(device, shape, options):
    theirs = nn.LayerNorm(shape, device=device, **options)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    with torch.device("meta"):
        ours = syncnorm.FusedDropoutResidualLayerNorm(shape, p=0.5, prenorm=True, **options)
    ours.to_empty(device=device).eval().load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    x, residual = random(2, 5, *theirs.normalized_shape, device=device)
    with torch.inference_mode():
        output, z = ours(x, residual)
    assert_close(z, x.double() + residual)
    assert_close(output, theirs.double()(x.double() + residual))
