"""Both interpreters fill each kernel's struct with the right values, by name. Needs no GPU."""

import pytest
import torch
from oracle import channels_last
from recording_driver import ALARM, COUNTERS, PARTIALS, TICKET, RecordingExchange, recording

import syncnorm
from syncnorm._batch_norm import call as batch_norm
from syncnorm._batch_norm.cuda.tiling import Geometry
from syncnorm._batch_norm.norm import BATCH_NORM
from syncnorm._engine.plan import plan_of
from syncnorm._layer_norm import call as layer_norm
from syncnorm._layer_norm.norm import LAYER_NORM

pytestmark = pytest.mark.core

IDENTITY, SOME = 4000, object()


@pytest.fixture(params=["python", "native"])
def driver(request):
    with recording(request.param) as driver:
        yield driver


def assert_launched(driver, entry, **expected):
    """A field that is not named must be 0, and one that is `SOME` must not."""
    name, fields, _ = driver.launches.pop(0)
    if "tile_channels" in fields:
        assert [fields[each] for each in ("total", "inner", "channels")] == [400, 1, 8]
        expected |= {"slot": TICKET, "identity": IDENTITY}
        fields = {name: value for name, value in fields.items() if name not in Geometry._fields}
    assert name == entry and expected.keys() <= fields.keys()
    for field, found in fields.items():
        value = expected.get(field)
        value = value.data_ptr() if torch.is_tensor(value) else value or 0
        assert found if value is SOME else found == value, field
    return fields


@pytest.mark.parametrize(("activation", "training"), [("leaky_relu", True), ("silu", False)])
def test_batch_norm(driver, activation, training):
    input, residual, grad = torch.zeros(3, 50, 8, dtype=torch.float64)
    weight, bias, mean, var = torch.zeros(4, 8)
    batches, mask = torch.tensor(3) if training else None, torch.ones(50, dtype=torch.bool)
    inputs = batch_norm.Inputs(input, weight, bias, residual, mask, mean, var, batches)
    options = batch_norm.Options(training, True, 0.25, 0.125, activation, 0.5, False, True)
    plan = plan_of(BATCH_NORM.spec(inputs, options, True, False))
    exchange, scratch = (
        RecordingExchange(driver, True),
        {"counters": COUNTERS, "partials": PARTIALS},
    )

    output, *saved, statistics = plan.part().run(inputs, exchange, IDENTITY)
    open_bits, rough = saved[BATCH_NORM.saved.index("open_bits")], None
    for counted, sums in [(batches, SOME), (None, statistics)] * training:
        rough = assert_launched(
            driver, "local_stats_columns", **scratch, input=input, mask=mask, rough=rough,
            sums=sums, num_batches_tracked=counted, tally=COUNTERS + 4088, is_followed=1,
        )["sums"]  # fmt: skip
        assert_launched(driver, "all_reduce")
    assert (open_bits is not None) == (activation == "leaky_relu")
    assert batches is None or batches._version == 1
    shared = {"weight": weight, "bias": bias, "eps": 0.125, "negative_slope": 0.5}
    shared |= {"statistics": statistics, "mask": mask}
    assert_launched(
        driver, "affine_columns", **shared, input=input, residual=residual, output=output,
        open_bits=open_bits, running_mean=mean, running_var=var, momentum=0.25,
        skip_nonfinite=1, num_batches_tracked=batches, **ALARM,
    )  # fmt: skip

    backward = plan.part((True, True, training, True), (True,))
    results = backward.run((grad, *saved, statistics), exchange, IDENTITY)
    grad_input, grad_weight, grad_bias, g = results
    assert (grad_bias is not None) == training
    sums = assert_launched(
        driver, "backward_stats_columns", **scratch, **shared, grad_output=grad, saved=input,
        residual=None if training else residual, open_bits=open_bits, sums=SOME,
        grad_weight=grad_weight, grad_bias=grad_bias, grad_residual=g, is_followed=1,
    )["sums"]  # fmt: skip
    if training:
        assert_launched(driver, "all_reduce")
    assert_launched(
        driver, "backward_data_columns", **shared, grad_output=g, saved=input,
        sums=sums if training else None, grad_input=grad_input, **ALARM,
    )  # fmt: skip
    assert not driver.launches


@pytest.mark.parametrize(
    ("shape", "layout", "width", "gap"),
    [
        ((4, 8, 6, 6), channels_last, 24, 16),
        ((4, 8, 6, 6), torch.clone, 11, 3),
        ((4, 8, 6, 6), channels_last, 11, 0),  # Its rows do not start on vectors.
    ],
)
def test_slice_of_a_gradient_is_read_where_it_is(driver, shape, layout, width, gap):
    layer, x = syncnorm.SyncBatchNorm(8), layout(torch.zeros(shape)).requires_grad_()
    wide = layout(torch.zeros(shape[0], width, *shape[2:]))
    dense = x.detach()
    for grad, expected in [(wide[:, -8:], gap), (dense, 0)] * 3:
        layer(x).backward(grad)
        for _, fields, _ in driver.launches[-2:]:
            assert fields["gap"] == expected
            assert (fields["grad_output"] == grad.data_ptr()) == (grad is dense or gap > 0)


@pytest.mark.parametrize("width", [16, 262144])
def test_layer_norm(driver, width):
    input, residual, grad_output, grad_z = torch.zeros(4, 5, width)
    inputs = layer_norm.Inputs(input, residual, *torch.zeros(3, width), torch.zeros(1, 1))
    options = layer_norm.Options(
        0.5, 0.125, True, "upscale_in_train", True, False, False, True, True
    )
    plan = plan_of(LAYER_NORM.spec(inputs, options, True, False))
    results = plan.part().run(inputs, None, 0)
    outputs, saved, seed = results[:4], results[4:-1], results[-1]
    problem = {"rows": 5, "width": width, "drop_limit": 2**31 - 1, "scale": 2, "share": 1 / width}
    problem |= {"seed": seed, "rows_per_scale": 5}

    tensors = inputs._asdict() | dict(zip(LAYER_NORM.outputs, outputs, strict=True))
    assert_launched(driver, "layer_norm_forward", **problem, **tensors, eps=0.125)
    results = plan.part((True,) * 5, (True, True)).run((grad_output, grad_z, *saved, seed), None, 0)
    gradients = list(zip([f"grad_{name}" for name in inputs._fields[:5]], results, strict=True))
    tensors = dict(
        zip(LAYER_NORM.saved, saved, strict=True), grad_output=grad_output, grad_z=grad_z
    )
    tensors |= dict(gradients[:2])
    tensors |= {"partials": SOME, "row_sums": width > 16 and SOME}
    found = [
        assert_launched(driver, f"layer_norm_{name}", **problem, **tensors)
        for name in ["row_sums"] * (width > 16) + ["backward"]
    ]
    assert found[0] == found[-1]
    assert_launched(
        driver, "layer_norm_column_sums", **dict(gradients[2:]), partials=found[0]["partials"],
        blocks=1 if width == 16 else SOME, width=width,
    )  # fmt: skip
