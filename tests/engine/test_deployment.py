"""In eval mode both modules pass through torch's tracers, which must see torch's own ops."""

import io

import pytest
import torch
from oracle import assert_close, random
from small_models import make
from torch import nn

import syncnorm

pytestmark = pytest.mark.core

needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="TorchScript is gone")


def exported(model, x, **options):
    program = torch.export.export(
        model, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}], **options
    )
    assert "syncnorm." not in program.graph_module.code
    return program.module()


def jit_traced(model, x):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(model, x), file)  # Saving refuses Python functions.
    return torch.jit.load(io.BytesIO(file.getvalue()))


def fx_traced(model, _):
    traced = torch.fx.symbolic_trace(model)
    assert "syncnorm" not in traced.code
    return traced


def in_onnxruntime(model, x):
    runtime = pytest.importorskip("onnxruntime", reason="needs the stacks extra")
    program = torch.onnx.export(model, (x,), dynamic_shapes=[{0: "N"}], verbose=False)
    content = program.model_proto.SerializeToString()
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda x: torch.from_numpy(session.run(None, {name: x.cpu().numpy()})[0]).to(x.device)


TRACERS = [
    exported,
    pytest.param(lambda model, x: exported(model, x, strict=True), id="exported strictly"),
    pytest.param(jit_traced, marks=needs_jit),
    fx_traced,
    pytest.param(in_onnxruntime, marks=pytest.mark.stacks),
]


@pytest.mark.parametrize("kind", ["converted", "fused", "layer norm", "rms norm"])
@pytest.mark.parametrize("tracer", TRACERS)
def test_traced_model_computes_the_same_on_other_input(device, kind, tracer):
    model, exact = make(kind, device)
    sample = random(2, 3, 6, 8, device=device)
    model(sample)  # A plan for these tensors must not take the call from the tracer.
    traced = tracer(model, sample)
    x = random(5, 3, 6, 8, device=device, seed=1)
    assert_close(traced(x), exact(x.double()))


@pytest.mark.parametrize("tracer", [exported, pytest.param(jit_traced, marks=needs_jit)])
def test_tracing_in_training_mode_is_as_torchs_unless_there_is_a_group(
    device, tracer, one_rank_group
):
    (model, exact), x = make("converted", device), random(2, 3, 6, 8, device=device)
    traced = tracer(model.train(), x)
    exact.load_state_dict(traced.state_dict())
    assert_close(traced(x), exact.train()(x.double()))
    assert_close(traced.state_dict()["norm.running_var"], exact.norm.running_var)
    with pytest.raises(RuntimeError, match=r"Call model.eval\(\)"):
        tracer(syncnorm.convert_sync_batchnorm(model, one_rank_group), x)


@pytest.mark.parametrize("has_hook", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_fx_graph_follows_the_mode_that_is_set_later(training, has_hook):
    (model, exact), x = make("fused", "cpu"), random(2, 3, 6, 8)
    for each in (model, exact) if has_hook else ():
        each.norm.register_forward_hook(lambda _, __, output: output * 2)
    traced = torch.fx.symbolic_trace(model.train(training)).train(not training)
    assert_close(traced(x), exact.train(not training)(x.double()))
    assert_close(model.norm.running_var, exact.norm.running_var)
    dropout = nn.Sequential(syncnorm.FusedDropoutResidualLayerNorm(8, p=0.5, prenorm=True))
    traced = torch.fx.symbolic_trace(dropout.train(training)).train(not training)
    assert traced(x)[1].all() == training


def test_reverted_model_can_be_scripted_and_fused_for_quantisation():
    model, exact = make("fused", "cpu")
    model, x = syncnorm.revert_sync_batchnorm(model), random(2, 3, 6, 8)
    if hasattr(torch.jit, "script"):
        assert_close(torch.jit.script(model)(x), exact(x.double()))
    folded = torch.ao.quantization.fuse_modules(model, [["stem.0", "stem.1", "stem.2"]])
    assert isinstance(folded.stem[1], nn.Identity)
    assert_close(folded(x), exact(x.double()))


@needs_jit
@pytest.mark.parametrize("kind", ["converted", "layer norm"])
def test_scripting_says_what_to_do(kind):
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace"):
        torch.jit.script(make(kind, "cpu")[0])
