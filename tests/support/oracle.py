"""The float64 oracles, made of torch's own ops, and the one table of tolerances."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]

# The largest error allowed, as a share of the tensor's largest value.
TOLERANCES = {
    torch.float16: 4 * 2**-11,  # Four roundings.
    torch.bfloat16: 4 * 2**-8,
    torch.float32: 1e-5,
    torch.float64: 1e-12,
}

ACTIVATIONS = {
    None: lambda x, slope: x,
    "relu": lambda x, slope: F.relu(x),
    "leaky_relu": F.leaky_relu,
    "relu6": lambda x, slope: F.relu6(x),
    "silu": lambda x, slope: F.silu(x),
    "hardswish": lambda x, slope: F.hardswish(x),
    "gelu": lambda x, slope: F.gelu(x),
    "gelu_tanh": lambda x, slope: F.gelu(x, approximate="tanh"),
    "mish": lambda x, slope: F.mish(x),
}
# Where the derivative jumps.
KINKS = {"relu": [0], "leaky_relu": [0], "relu6": [0, 6], "hardswish": [-3, 3]}


def random(*shape, dtype=torch.float32, device="cpu", seed=0, mean=0.0, std=1.0):
    """The same values on every device and rank."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(shape, generator=generator, dtype=torch.float64) * std + mean
    return values.to(device, dtype)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def output_strides(x):
    """For dense input. torch knows channels-last only in four and five dimensions."""
    return (x if x.dim() in (4, 5) else x.contiguous()).stride()


def wide(tensor):
    """A float64 leaf with the tensor's values."""
    return None if tensor is None else tensor.detach().double().clone().requires_grad_()


def error(actual, exact, scale=None):
    assert actual.shape == exact.shape, f"shape {actual.shape}, expected {exact.shape}"
    if not exact.numel():
        return 0.0
    exact = exact.detach().double()
    scale = exact.abs().max() if scale is None else scale
    return float((actual.detach().double() - exact).abs().max()) / max(float(scale), 1e-300)


def assert_close(actual, exact, name="result", *, dtype=None, scale=None, tolerance=None):
    """`scale` stands in for the largest value where the result is a difference of larger terms."""
    assert actual is not None, f"{name} is missing"
    tolerance = tolerance or TOLERANCES[dtype or actual.dtype]
    found = error(actual, exact, scale)
    assert found <= tolerance, f"{name} is off by {found:.2e}; allowed is {tolerance:.2e}"


def batch_norm(
    parts,
    grads,
    weight=None,
    bias=None,
    running=None,
    *,
    residuals=None,
    masks=None,
    activation=None,
    negative_slope=0.01,
    training=True,
    momentum=0.1,
    eps=1e-5,
):
    """Batch norm on all valid elements of `parts` (an input for each rank) together.

    Results are lists with an entry for each rank; parameter gradients are each rank's share.
    """
    channels = parts[0].shape[1]
    inputs = [wide(part) for part in parts]
    residuals = [wide(residual) for residual in residuals or [None] * len(parts)]
    ones = torch.ones(channels, device=parts[0].device)
    weights = [wide(ones if weight is None else weight) for _ in parts]
    biases = [wide(0 * ones if bias is None else bias) for _ in parts]
    mean, var = (t.detach().double().clone() for t in running or (0 * ones, ones))

    def gather(tensor, rank):
        tensor = tensor.movedim(1, -1)
        return tensor[masks[rank]] if masks else tensor.reshape(-1, channels)

    def spread(rows, rank):
        shape = inputs[rank].movedim(1, -1).shape
        if masks:
            rows = rows.new_zeros(shape).masked_scatter(masks[rank][..., None], rows)
        return rows.reshape(shape).movedim(-1, 1)

    rows = [gather(x, rank) for rank, x in enumerate(inputs)]
    whole = torch.cat(rows)
    # A shift changes nothing, but without it torch's serial sums lose the last two digits.
    shift = whole.detach().mean(0).nan_to_num(0, 0, 0) * training
    mean -= shift
    whole = F.batch_norm(whole - shift, mean, var, None, None, training, momentum, eps)
    mean = mean + shift
    outputs, before = [], []
    for rank, piece in enumerate(whole.split([len(row) for row in rows])):
        value = piece * weights[rank] + biases[rank]
        if residuals[rank] is not None:
            value = value + gather(residuals[rank], rank)
        before.append(spread(value, rank))
        outputs.append(spread(ACTIVATIONS[activation](value, negative_slope), rank))
    torch.autograd.backward(outputs, [grad.double() for grad in grads])
    return SimpleNamespace(
        output=outputs,
        before_activation=before,
        grad_input=[x.grad for x in inputs],
        grad_residual=[None if r is None else r.grad for r in residuals],
        grad_weight=[w.grad for w in weights],
        grad_bias=[b.grad for b in biases],
        running_mean=mean,
        running_var=var,
    )


def layer_norm(
    x,
    residual,
    weight,
    bias,
    input_bias,
    mask=None,
    scale=1.0,
    *,
    rms=False,
    eps=1e-5,
    zero_centered=False,
):
    """Returns the output and z, in the type of its arguments."""
    z = x if input_bias is None else x + input_bias
    z = z * scale if mask is None else z * mask * scale
    z = z if residual is None else z + residual
    output = (F.rms_norm if rms else F.layer_norm)(z, z.shape[-1:], eps=eps)
    output = output if weight is None else output * (weight + zero_centered)
    return output if bias is None else output + bias, z
