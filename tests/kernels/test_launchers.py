"""Each launcher fills its kernel's struct with the right values, by name. Needs no GPU.

The launchers get CPU tensors, and a stand-in for the driver that records what it is given.
"""

import pytest
import torch
from gpus import H100

pytest.importorskip("cupy", reason="the launchers import CuPy: install syncnorm[nvrtc]")

from syncnorm._batch_norm import call as batch_norm
from syncnorm._layer_norm import call as layer_norm
from syncnorm._torch import cuda
from syncnorm.cuda.batch_norm import steps as batch_norm_steps
from syncnorm.cuda.layer_norm import steps as layer_norm_steps
from syncnorm.cuda.runtime.arguments import binder, layout

GPU, STREAM, COUNTERS, PARTIALS = torch.device("cuda", 0), 77, 1000, 2000
SLOT, LAYER = 3000, 4000


@pytest.fixture
def launches(monkeypatch):
    recorded = []

    class Kernel:
        def __init__(self, program, entry, record, *_, **__):
            self.entry, self.record = entry, record

        def bind(self, grid, **fixed):
            def start(stream, packed):
                assert stream == STREAM and min(grid) >= 1
                fields = self.record(*layout(self.record).unpack(packed))._asdict()
                recorded.append((self.entry, fields))

            return binder(self.record, frozenset(fixed))(start, **fixed)

    def forget_kernels():
        for module in (batch_norm_steps, layer_norm_steps):
            for value in vars(module).values():
                getattr(value, "cache_clear", int)()

    monkeypatch.setitem(
        vars(cuda), "empty", lambda *form: torch.empty_strided(*form[:2], dtype=form[2])
    )
    for module in (batch_norm_steps, layer_norm_steps):
        monkeypatch.setattr(module, "Kernel", Kernel)
        monkeypatch.setattr(module, "launch_stream", lambda _: STREAM)
        monkeypatch.setattr(module, "gpu_of", lambda _: H100._replace(is_hopper_or_later=False))
    monkeypatch.setattr(batch_norm_steps, "scratch", lambda *_: (COUNTERS, PARTIALS, None))
    forget_kernels()
    yield recorded
    forget_kernels()


def assert_launched(launches, entry, unchecked=(), **expected):
    """A field that is not named must be 0."""
    name, fields = launches.pop(0)
    expected |= {"slot": SLOT, "layer": LAYER * ("stats" in entry)} if "geometry" in fields else {}
    assert name == entry and expected.keys() <= fields.keys()
    for field in fields.keys() - {"geometry", *unchecked}:
        value = expected.get(field)
        assert fields[field] == (value.data_ptr() if torch.is_tensor(value) else value or 0), field
    return fields


@pytest.mark.parametrize(("activation", "training"), [("leaky_relu", True), ("silu", False)])
def test_batch_norm(launches, activation, training):
    input, residual, grad = torch.empty(3, 50, 8)
    weight, bias, mean, var = torch.empty(4, 8)
    batches = torch.tensor(3) if training else None
    mask, rough = torch.empty(50, dtype=torch.bool), torch.empty(17, dtype=torch.float64)
    inputs = batch_norm.Inputs(input, weight, bias, residual, mask, mean, var, batches)
    options = batch_norm.Options(training, True, 0.25, 0.125, activation, 0.5, False, True)
    spec = batch_norm.Spec.of(inputs, options, True, False)._replace(device=GPU)
    steps, scratch = batch_norm_steps.CudaSteps(spec), {"counters": COUNTERS, "partials": PARTIALS}

    sums = None
    for earlier, counted in [(None, batches), (rough, None)] * training:
        sums = steps.local_stats(inputs, earlier, SLOT, LAYER)
        assert_launched(
            launches, "local_stats_columns", **scratch, input=input, mask=mask, rough=earlier,
            sums=sums, num_batches_tracked=counted, tally=COUNTERS + 4088,
        )  # fmt: skip
    output, statistics, bits = steps.affine(inputs, sums, SLOT)
    assert (bits is not None) == (activation == "leaky_relu")
    layer = {"weight": weight, "bias": bias, "eps": 0.125, "negative_slope": 0.5}
    layer |= {"statistics": statistics, "mask": mask}
    assert_launched(
        launches, "affine_columns", **layer, input=input, residual=residual, output=output,
        open_bits=bits, running_mean=mean, running_var=var, momentum=0.25, skip_nonfinite=1,
    )  # fmt: skip

    saved = batch_norm.Saved(input, None, weight, bias, None if training else residual, bits, mask)
    local = steps.backward_stats(
        grad, saved, statistics, batch_norm.Needs(True, True, training, True), SLOT, LAYER
    )
    assert (local.bias is not None) == training
    assert_launched(
        launches, "backward_stats_columns", **scratch, **layer, grad_output=grad, saved=input,
        residual=saved.residual, open_bits=bits, sums=local.sums, grad_weight=local.weight,
        grad_bias=local.bias, grad_residual=local.g,
    )  # fmt: skip
    grad_input = steps.backward_data(local.g, saved, statistics, local.sums, SLOT)
    assert_launched(
        launches, "backward_data_columns", **layer, grad_output=local.g, saved=input,
        sums=local.sums, grad_input=grad_input,
    )  # fmt: skip


@pytest.mark.parametrize("width", [16, 65536])
def test_layer_norm(launches, width):
    input, residual, grad_output, grad_z = torch.empty(4, 5, width)
    inputs = layer_norm.Inputs(input, residual, *torch.empty(3, width), torch.empty(1, 1))
    seed = torch.tensor([1])
    options = layer_norm.Options(
        0.5, 0.125, True, "upscale_in_train", True, False, False, True, True
    )
    spec = layer_norm.Spec.of(inputs, options, True)._replace(device=GPU)
    steps = layer_norm_steps.CudaSteps(spec)
    problem = {
        "rows": 5,
        "width": width,
        "drop_limit": 2**31 - 1,
        "scale": 2,
        "share": 1 / width,
        "seed": seed,
        "rows_per_scale": 5,
    }

    results = steps.forward(inputs, seed)
    assert_launched(
        launches,
        "layer_norm_forward",
        **problem,
        **inputs._asdict(),
        **results._asdict(),
        eps=0.125,
    )
    incoming = layer_norm.Incoming(grad_output, grad_z)
    saved = layer_norm.Saved(results.z, inputs.weight, results.stats, inputs.row_scale)
    names = [f"grad_{name}" for name in inputs._fields[:5]]
    gradients = list(zip(names, steps.backward(incoming, saved, seed, spec.types), strict=True))
    tensors = incoming._asdict() | saved._asdict() | dict(gradients[:2])
    scratch = ["partials", "row_sums"]
    found = [
        assert_launched(launches, f"layer_norm_{name}", scratch, **problem, **tensors)
        for name in ["row_sums"] * (width > 16) + ["backward"]
    ]
    partials = found[-1]["partials"]
    assert partials and found[0] == found[-1] and bool(found[0]["row_sums"]) == (width > 16)
    assert_launched(
        launches,
        "layer_norm_column_sums",
        **dict(gradients[2:]),
        partials=partials,
        blocks=1 if width == 16 else 5,
        width=width,
    )
