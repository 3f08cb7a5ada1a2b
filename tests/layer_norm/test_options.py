"""The zero-centred weight, the output's type and the rows' scale; and the layer among torch's."""

import oracle
import pytest
import torch
from layer_norm_case import check, make
from oracle import assert_close, random
from torch import fx, nn

import syncnorm
from syncnorm.functional import dropout_residual_layer_norm


@pytest.mark.parametrize("width", [7, 768, 20_000])
@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.bfloat16),
        (torch.float16, torch.float16),
        (torch.float64, torch.float32),
    ],
    ids=str,
)
def test_all_three_together(device, dtype, out_dtype, width):
    row_scale = random(3, 1, 1, dtype=dtype, device=device, seed=9)
    how = {"zero_centered_weight": True, "out_dtype": out_dtype, "row_scale": row_scale}
    check(make((3, 5, width), device, dtype), p=0.2, use="both", **how)


@pytest.mark.parametrize(
    "shape", [(), (1,), (2, 1, 1, 1), (2, 3, 1, 1), (2, 3, 4, 1), (4, 1), (2, 1, 4, 1)], ids=str
)
def test_row_scale_broadcasts_and_gets_no_gradient(device, shape):
    row_scale = random(*shape, device=device, seed=9)
    for scale in (row_scale, row_scale, row_scale > 0, row_scale.half(), nn.Parameter(row_scale)):
        check(make((2, 3, 4, 96), device, without=["input_bias"]), row_scale=scale)
        assert scale.grad is None


def test_row_scale_of_no_rows(device):
    check(make((0, 3, 8), device), row_scale=torch.ones(0, 1, 1, device=device))


def test_small_zero_centred_weight_keeps_its_digits(device):
    x = random(4, 96, dtype=torch.bfloat16, device=device)
    weight = torch.full_like(x[0], 2**-10)
    how = {"weight": weight, "zero_centered_weight": True, "out_dtype": torch.float32}
    exact, _ = oracle.layer_norm(x.double(), None, 1 + weight.double(), None, None)
    assert_close(dropout_residual_layer_norm(x, **how), exact)


def test_compiled_and_double_backward(device):
    torch.compiler.reset()
    tensors = make((3, 2, 6), device, torch.float64)
    how = {"zero_centered_weight": True, "row_scale": random(3, 1, 1, device=device)}
    compiled = torch.compile(dropout_residual_layer_norm, fullgraph=True, backend="aot_eager")
    check(tensors, call=compiled, out_dtype=torch.float32, **how)

    def call(*leaves):
        return dropout_residual_layer_norm(**dict(zip(tensors, leaves, strict=True)), **how)

    leaves = [tensor.requires_grad_() for tensor in tensors.values()]
    exact, _ = oracle.layer_norm(*leaves, None, how["row_scale"], zero_centered=True)
    found, wanted = (
        torch.autograd.grad(y.sin().sum(), leaves, create_graph=True)
        for y in (call(*leaves), exact)
    )
    for pair in zip(found, wanted, strict=True):
        assert_close(*pair)
    assert torch.autograd.gradgradcheck(call, leaves, fast_mode=True)


class DropPath(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = syncnorm.FusedDropoutResidualLayerNorm(
            (4, 6), zero_centered_weight=True, out_dtype=torch.bfloat16
        )

    def forward(self, x, kept):
        return self.norm(x, x.cos(), row_scale=kept)


@pytest.mark.parametrize("tool", ["eager", "fx", "export"])
def test_module_starts_as_a_plain_layer_norm(device, tool):
    model, call = (
        DropPath().to(device),
        (random(3, 4, 6, device=device), random(3, 1, 1, device=device)),
    )
    assert not model.norm.weight.any()
    if tool != "eager":
        model = (
            fx.symbolic_trace(model) if tool == "fx" else torch.export.export(model, call).module()
        )
    output, x = model(*call), call[0].double()
    assert output.dtype == torch.bfloat16
    assert_close(output, nn.functional.layer_norm(x * call[1] + x.cos(), (4, 6)))


def test_p_that_drops_nothing_is_a_warning():
    with pytest.warns(UserWarning, match="p=1e-12 rounds to no dropout"):
        syncnorm.FusedDropoutResidualLayerNorm(64, 1e-12, 1e-6)


@pytest.mark.filterwarnings("ignore:syncnorm", "ignore:The PyTorch API of nested")
@pytest.mark.parametrize(
    ("layout", "affine"),
    [(torch.jagged, True), (torch.jagged, False), (torch.strided, True)],
    ids=str,
)
def test_nested_tensors(device, layout, affine):
    pieces = [random(n, 8, device=device) for n in (3, 5)]
    nested = torch.nested.as_nested_tensor(pieces, layout=layout)
    how = {"elementwise_affine": affine, "device": device}
    fused = syncnorm.FusedDropoutResidualLayerNorm(8, **how)
    converted = syncnorm.convert_layer_norm(nn.LayerNorm(8, **how))
    for output, factor in (fused(nested), 1), (fused(nested, nested), 2), (converted(nested), 1):
        for row, piece in zip(output.unbind(), pieces, strict=True):
            assert_close(row, nn.functional.layer_norm(factor * piece.double(), (8,)))
