"""One rank's results against the oracle: types, layouts, sizes and awkward values."""

import itertools

import oracle
import pytest
import torch
from batch_norm_case import check, compare, expect, make_layer, parameter_type, random_mask
from gpus import H100
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from oracle import FLOATS, assert_close, channels_last, random

import syncnorm
from syncnorm._batch_norm.cuda.tiling import choose
from syncnorm._batch_norm.layout import dense_strides, split
from syncnorm.functional import sync_batch_norm

LAYOUTS = pytest.mark.parametrize("layout", [torch.clone, channels_last], ids=["nchw", "nhwc"])
SHAPES = [
    (37, 5),
    (300, 64),
    (9, 1001),
    (4, 6, 33),
    (8, 64, 7, 7),
    (5, 65, 7, 7),
    (3, 3, 31, 29),
    (2, 65, 20, 20),
    (2, 16, 25, 42),
    (6, 1, 9, 9),
    (2, 4, 5, 6, 7),
    (2, 3, 2, 3, 2, 3),
]


@LAYOUTS
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_matches_oracle(device, dtype, layout, training, poisoned_memory):
    for shape in SHAPES:
        x = layout(random(*shape, dtype=dtype, device=device, mean=1, std=2))
        layer = make_layer(shape[1], device, parameter_type(dtype)).train(training)
        poisoned_memory()
        output = check(layer, [x])
        assert output.stride() == oracle.output_strides(x)
        assert layer.num_batches_tracked == training


def forms_of(x):
    """The paths through the kernels that the tensor takes on an H100."""
    summing, writing = choose(*split(x.shape, dense_strides(x)), 16 // x.itemsize, H100)
    walk, _, splits, g = summing
    forms = {f"{walk}, {'shared' if splits > 1 else 'alone'}"}
    if g.row_length > g.channels * g.inner:
        forms.add(f"folded {'across tiles' if g.folded_channels > g.channels else 'in a block'}")
    if walk == "columns" and g.row_length * x.itemsize % 16:
        forms.add("rows of elements")
    if min(g.steps, writing.geometry.steps) > 16:
        forms.add(f"{walk}, main loop")
    if g.span_channels > g.tile_channels:
        forms.add("long spans")
    return forms | {"misaligned" if x.data_ptr() % 16 else "aligned"}


@pytest.mark.parametrize("is_masked", [False, True], ids=["whole", "masked"])
def test_random_shapes_and_strides_match_oracle(device, is_masked):
    forms = set()

    @settings(max_examples=200)
    @given(data=st.data())
    def run(data):
        forms.update(forms_of(check_random_tensor(device, data, is_masked)))

    run()
    walks = itertools.product(["columns", "planes", "ragged_planes"], ["shared", "alone"])
    assert forms >= {*map(", ".join, walks), "folded in a block", "aligned", "misaligned"}


@pytest.mark.parametrize(
    ("shape", "dtype", "form"),
    [
        ((9, 301), torch.bfloat16, "rows of elements"),
        ((21, 33, 5, 5), torch.bfloat16, "rows of elements"),
        ((700, 301), torch.bfloat16, "folded across tiles"),
        ((131, 35, 3, 3), torch.bfloat16, "folded across tiles"),
        ((33, 256_001), torch.float64, "long spans"),
    ],
    ids=str,
)
def test_wide_rows_that_are_not_whole_vectors(device, shape, dtype, form):
    x, residual = (random(*shape, dtype=dtype, device=device, seed=seed) for seed in (0, 1))
    assert form in forms_of(x)
    layer = make_layer(shape[1], device, parameter_type(dtype))
    for masks in (None, [random_mask(x, threshold=-1)]):
        check(layer, [x], residuals=[residual], masks=masks, activation="relu")


@pytest.mark.cuda
@pytest.mark.parametrize("is_masked", [False, True], ids=["whole", "masked"])
@pytest.mark.parametrize(
    ("shape", "walk"),
    [
        ((50_001, 232), "columns"),
        ((200_001, 65), "columns"),
        ((9001, 96, 15), "columns"),
        ((41, 128, 4096), "planes"),
        ((41, 128, 4099), "ragged_planes"),
    ],
    ids=str,
)
def test_tensors_so_large_that_threads_take_many_batches(shape, walk, is_masked):
    x, residual = (
        random(*shape, dtype=torch.bfloat16, device="cuda", seed=seed) for seed in (0, 1)
    )
    assert f"{walk}, main loop" in forms_of(x)
    masks = [random_mask(x)] if is_masked else None
    check(make_layer(shape[1], "cuda"), [x], masks=masks)
    check(make_layer(shape[1], "cuda"), [x], residuals=[residual], masks=masks, activation="relu")


def check_random_tensor(device, data, is_masked):
    channels = data.draw(st.integers(1, 40) | st.sampled_from([64, 65, 96, 257, 300, 520]))
    sizes = st.integers(1, 9) | st.integers(10, 70) | st.sampled_from([64, 999, 4096, 5001])
    rest = data.draw(st.lists(sizes, max_size=3))
    samples, kind = data.draw(st.integers(1, 12)), data.draw(st.integers(0, 5))
    if kind == 5:  # Many rows, which the sizes above seldom give,
        samples, channels, rest = 4000 + samples, 4 * data.draw(st.integers(4, 20)), []
    elif kind >= 3:  # and large planes.
        channels, vectors = data.draw(st.integers(2, 6)), data.draw(st.sampled_from([40, 700]))
        rest = [8 * (vectors + data.draw(st.integers(0, 9))) + data.draw(st.integers(0, 1))]
    shape = [samples, channels, *rest]
    count = torch.Size(shape).numel()
    assume(8 * channels <= count <= 400_000)
    dtype = data.draw(st.sampled_from(FLOATS))
    order = data.draw(st.just(list(range(len(shape)))) | st.permutations(range(len(shape))))
    offset = data.draw(st.sampled_from([0, 0, 0, 1]))
    flat = random(offset + count, dtype=dtype, device=device, mean=1)[offset:]
    x = flat.view([shape[d] for d in order]).permute([order.index(d) for d in range(len(shape))])
    activation, has_residual = data.draw(st.sampled_from([(None, False), ("relu", True)]))
    residuals = [random(*shape, dtype=dtype, device=device, seed=3)] if has_residual else None
    layer = make_layer(channels, device, parameter_type(dtype))
    masks = [random_mask(x)] if is_masked else None
    assume(not is_masked or masks[0].sum() >= 6)
    check(layer, [x], residuals=residuals, masks=masks, activation=activation)
    return x


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("narrow", ["weight", "bias", "running_mean", "running_var", "all"])
def test_each_parameter_and_buffer_has_its_own_type(device, dtype, narrow):
    layer = make_layer(12, device)
    for name in ["weight", "bias", "running_mean", "running_var"]:
        if narrow in (name, "all"):
            getattr(layer, name).data = getattr(layer, name).data.to(dtype)
    check(layer, [random(5, 12, 9, dtype=dtype, device=device)])


@LAYOUTS
@pytest.mark.parametrize("shape", [(8, 4, 50, 50), (16, 8, 224, 224), (4, 8, 7, 7)], ids=str)
@pytest.mark.parametrize("case", ["mean 1000", "first element 1e4", "last element 1e4"])
def test_variance_keeps_its_digits(device, layout, shape, case):
    x = random(*shape, device=device, mean=1000 if case == "mean 1000" else 0)
    if case != "mean 1000":  # Whichever end the sums start from, it must not spoil their shift.
        end = 0 if case == "first element 1e4" else -1
        x[end, :, end, end] = 1e4
    layer = syncnorm.SyncBatchNorm(shape[1], momentum=1.0, device=device)
    check(layer, [layout(x)])
    exact = x.double().var((0, 2, 3))
    assert ((layer.running_var - exact).abs() / exact).max() < 1e-4


@LAYOUTS
@pytest.mark.parametrize("mean", [1.7e9, -1e13])
@pytest.mark.parametrize("shape", [(500, 3), (8, 4, 50, 50), (4, 8, 7, 7)], ids=str)
def test_float64_far_from_zero(device, layout, shape, mean):
    """Such as timestamps. All that may be lost is the rounding of the mean itself."""
    x = layout(random(*shape, dtype=torch.float64, device=device, mean=mean, std=10))
    layer = syncnorm.SyncBatchNorm(shape[1], momentum=1.0, device=device, dtype=torch.float64)
    exact, grads = expect(layer, [x - mean])  # That subtraction is exact.
    output = layer(x.requires_grad_())
    output.backward(grads[0])
    four_roundings = 4 * torch.finfo(x.dtype).eps * abs(mean) / 10
    assert_close(output, exact.output[0], scale=1, tolerance=four_roundings)
    assert_close(x.grad, exact.grad_input[0], tolerance=four_roundings)
    assert_close(layer.running_var, exact.running_var, tolerance=1e-12 + four_roundings**2)
    assert_close(layer.running_mean, exact.running_mean + mean)
    assert layer.num_batches_tracked == 1


@LAYOUTS
@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
def test_constant_channel_gives_the_bias(device, layout, dtype):
    x = random(7, 4, 23, 21, dtype=dtype, device=device)
    x[:, 1], x[:, 2] = 1234.567, 0
    x = layout(x).requires_grad_()
    layer = make_layer(4, device)
    output = layer(x)
    output.backward(random(*x.shape, dtype=dtype, device=device))
    for channel in (1, 2):
        assert (output[:, channel] == layer.bias[channel].to(dtype)).all()
    assert all(t.grad.isfinite().all() for t in (x, layer.weight, layer.bias))


@LAYOUTS
def test_float16_near_its_largest_value_does_not_overflow(device, layout):
    x = random(2, 2, 1000, 1100, dtype=torch.float16, device=device, mean=60000, std=900)
    check(make_layer(2, device), [layout(x)])


@LAYOUTS
@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
@pytest.mark.parametrize("side", [7, 19])
def test_nan_stays_in_its_channel(device, layout, activation, side):
    x = random(3, 5, side, side, device=device)
    x[1, 2, 0, 0] = x[1, 2, -1, -1] = torch.nan
    x = layout(x).requires_grad_()
    layer = make_layer(5, device, skip_nonfinite=False)
    output = layer(x, activation=activation)
    output.backward(torch.ones_like(output))
    for result in (output, x.grad):
        assert result[:, 2].isnan().all()
        assert result[:, [0, 1, 3, 4]].isfinite().all()
    assert layer.running_var.isnan().tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_skip_nonfinite_spares_only_the_bad_channel(device, bad):
    x = random(6, 3, 10, device=device, dtype=torch.float16)
    layer = make_layer(3, device, skip_nonfinite=True)
    exact, _ = expect(layer, [x])
    exact.running_mean[1], exact.running_var[1] = layer.running_mean[1], layer.running_var[1]
    x[2, 1, 3] = bad
    layer(x)
    assert_close(layer.running_mean, exact.running_mean)
    assert_close(layer.running_var, exact.running_var)


VIEWS = {
    "odd offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "channel slice": lambda x: torch.cat([x, x], 1)[:, 3:11],
    "channels-last slice": lambda x: channels_last(torch.cat([x, x], 1))[:, 3:11],
    "every other column": lambda x: x[..., ::2],
    "expanded": lambda x: x[:1].expand_as(x),
    "transposed": lambda x: x.transpose(2, 3),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_views_are_right_as_input_and_as_gradient(device, view, dtype):
    x, grad = (
        VIEWS[view](random(4, 8, 18, 20, dtype=dtype, device=device, seed=s)) for s in (0, 1)
    )
    check(make_layer(8, device), [x])
    check(make_layer(8, device), [x.contiguous().clone()], grads=[grad])
    check(make_layer(8, device), [channels_last(x)], grads=[grad])


def test_gradient_of_a_sum_has_stride_zero(device):
    x = channels_last(random(4, 8, 5, 5, device=device)).requires_grad_()
    layer = make_layer(8, device)
    exact, _ = expect(layer, [x], [torch.ones_like(x)], activation="silu")
    output = layer(x, activation="silu")
    output.sum().backward()
    compare(layer, exact, 0, x, output)


def test_channels_last_input_is_saved_without_a_copy(device):
    x = channels_last(random(4, 16, 5, 6, device=device)).requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        output = make_layer(16, device)(x)
    assert saved[0].data_ptr() == x.data_ptr()
    assert output.stride() == x.stride()


def test_strided_parameters_and_running_statistics(device):
    table = 1 + random(6, 4, device=device).abs()
    mean, var, weight, bias = table.unbind(1)
    x = random(9, 6, device=device)
    exact = oracle.batch_norm([x], [x], weight, bias, (mean, var))
    assert_close(sync_batch_norm(x, mean, var, weight, bias, True), exact.output[0])
    assert_close(table[:, 0], exact.running_mean)
    assert_close(table[:, 1], exact.running_var)


@pytest.mark.parametrize("shape", [(70_000, 3), (9, 70_000), (70_000, 2, 40), (9, 66_001)], ids=str)
def test_more_than_65535_samples_or_channels(device, shape):
    check(make_layer(shape[1], device), [random(*shape, device=device)])


def test_zero_and_negative_weights(device):
    layer = make_layer(4, device)
    layer.weight.data = torch.tensor([0.0, -1.5, -1e-3, 2.0], device=device)
    check(layer, [random(5, 4, 11, device=device)], activation="relu")


@pytest.mark.parametrize("shape", [(0, 4), (0, 4, 50, 50), (3, 4, 0, 5)], ids=str)
def test_empty_input_leaves_running_statistics_alone(device, shape):
    layer = make_layer(4, device)
    before = layer.running_mean.clone(), layer.running_var.clone()
    x = torch.empty(shape, device=device, requires_grad=True)
    output = layer(x, residual=x, activation="relu")
    output.sum().backward()
    assert output.shape == x.grad.shape == shape
    assert not layer.weight.grad.any() and not layer.bias.grad.any()
    assert torch.equal(layer.running_mean, before[0]) and torch.equal(layer.running_var, before[1])


@LAYOUTS
def test_two_runs_give_the_same_bits(device, layout):
    x = layout(random(16, 24, 40, 40, device=device)).requires_grad_()
    runs = []
    for _ in range(2):
        layer = make_layer(24, device)
        output = layer(x)
        grads = torch.autograd.grad(output.square().sum(), [x, layer.weight, layer.bias])
        runs.append([output, layer.running_var, *grads])
    assert all(torch.equal(*pair) for pair in zip(*runs, strict=True))
