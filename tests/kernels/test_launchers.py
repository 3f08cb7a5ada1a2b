"""Both interpreters fill each kernel's struct with the right values, by name. Needs no GPU."""

import pytest
import torch

pytest.importorskip("cupy", reason="the steps import CuPy: install syncnorm[nvrtc]")

from recording_driver import ALARM, COUNTERS, PARTIALS, TICKET, RecordingExchange, recording

from syncnorm._batch_norm import call as batch_norm
from syncnorm._batch_norm import plan as batch_norm_plan
from syncnorm._layer_norm import call as layer_norm
from syncnorm._layer_norm import plan as layer_norm_plan

IDENTITY, SOME = 4000, object()


@pytest.fixture(params=["python", "native"])
def driver(request):
    with recording(request.param) as driver:
        yield driver


def assert_launched(driver, entry, **expected):
    """A field that is not named must be 0, and one that is `SOME` must not."""
    name, fields, _ = driver.launches.pop(0)
    if "geometry" in fields:
        expected |= {"slot": TICKET, "identity": IDENTITY, "geometry": SOME}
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
    plan = batch_norm_plan.prepare(batch_norm.Spec.of(inputs, options, True, False))
    exchange, scratch = (
        RecordingExchange(driver, True),
        {"counters": COUNTERS, "partials": PARTIALS},
    )

    output, *saved, statistics = plan.forward(inputs, exchange, IDENTITY)
    saved, rough = batch_norm.Saved(*saved), None
    for counted, sums in [(batches, SOME), (None, statistics)] * training:
        rough = assert_launched(
            driver, "local_stats_columns", **scratch, input=input, mask=mask, rough=rough,
            sums=sums, num_batches_tracked=counted, tally=COUNTERS + 4088, is_followed=1,
        )["sums"]  # fmt: skip
        assert_launched(driver, "all_reduce")
    assert (saved.open_bits is not None) == (activation == "leaky_relu")
    assert batches is None or batches._version == 1
    shared = {"weight": weight, "bias": bias, "eps": 0.125, "negative_slope": 0.5}
    shared |= {"statistics": statistics, "mask": mask}
    assert_launched(
        driver, "affine_columns", **shared, input=input, residual=residual, output=output,
        open_bits=saved.open_bits, running_mean=mean, running_var=var, momentum=0.25,
        skip_nonfinite=1, num_batches_tracked=batches, **ALARM,
    )  # fmt: skip

    needs = batch_norm.Needs(True, True, training, True)
    results = plan.backward(grad, saved, statistics, needs, exchange, IDENTITY)
    grad_input, grad_weight, grad_bias, g, sums = results
    assert (grad_bias is not None) == training
    assert_launched(
        driver, "backward_stats_columns", **scratch, **shared, grad_output=grad, saved=input,
        residual=None if training else residual, open_bits=saved.open_bits, sums=sums,
        grad_weight=grad_weight, grad_bias=grad_bias, grad_residual=g, is_followed=1,
    )  # fmt: skip
    assert_launched(driver, "all_reduce")
    assert_launched(
        driver, "backward_data_columns", **shared, grad_output=g, saved=input,
        sums=sums if training else None, grad_input=grad_input, **ALARM,
    )  # fmt: skip
    assert not driver.launches


@pytest.mark.parametrize("width", [16, 262144])
def test_layer_norm(driver, width):
    input, residual, grad_output, grad_z = torch.zeros(4, 5, width)
    inputs = layer_norm.Inputs(input, residual, *torch.zeros(3, width), torch.zeros(1, 1))
    options = layer_norm.Options(
        0.5, 0.125, True, "upscale_in_train", True, False, False, True, True
    )
    spec = layer_norm.Spec.of(inputs, options, True)
    steps = layer_norm_plan.prepare(spec).steps
    seed = steps.draw_seed()
    problem = {"rows": 5, "width": width, "drop_limit": 2**31 - 1, "scale": 2, "share": 1 / width}
    problem |= {"seed": seed, "rows_per_scale": 5}

    results = steps.forward(inputs, seed)
    tensors = inputs._asdict() | results._asdict()
    assert_launched(driver, "layer_norm_forward", **problem, **tensors, eps=0.125)
    incoming, saved = layer_norm.Incoming(grad_output, grad_z), layer_norm.Saved.of(inputs, results)
    names = [f"grad_{name}" for name in inputs._fields[:5]]
    gradients = list(zip(names, steps.backward(incoming, saved, seed, spec.types), strict=True))
    tensors = incoming._asdict() | saved._asdict() | dict(gradients[:2])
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
