"""Records all that a step of a module does, to compare it with the same step of its twin."""

import contextlib
import itertools
import random
import sys
import textwrap
import types
import warnings

import numpy
import torch
import torch.distributed as dist

_serials = itertools.count()


def indented(lines):
    return textwrap.indent("\n".join(lines), " " * 8)


@contextlib.contextmanager
def module_of(source, names):
    """Gives its globals. Dynamo finds a module by its name, and remembers it."""
    module = types.ModuleType(f"generated_{next(_serials)}")
    sys.modules[module.__name__] = module
    try:
        vars(module).update(names)
        exec(source, vars(module))
        yield vars(module)
    finally:
        del sys.modules[module.__name__]


def seed_all(seed):
    torch.manual_seed(seed), random.seed(seed), numpy.random.seed(seed)


def _frozen(value):
    if isinstance(value, dict):
        return _frozen([*value.items()])
    if isinstance(value, (list, tuple)):
        return (
            value
            if all(type(each) is int for each in value[:9]) and len(value) > 99
            else [*map(_frozen, value)]
        )
    return value.detach().clone() if torch.is_tensor(value) else value


def step(module, call, names, x, effects):
    """`call` is the source of an expression in `names` and x."""
    x, output, errors = x.requires_grad_(), None, []
    module.zero_grad()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            output = eval(call, names, {"x": x})
            errors.append("no error in forward")
            if output.requires_grad:
                weights = torch.arange(output.numel(), device=x.device).sin().view(output.shape)
                output.backward(weights.to(output.dtype))
        except Exception as error:
            errors.append(type(error))
    # After an error in backward, what it has reached depends on the order of autograd's nodes.
    is_whole = errors == ["no error in forward"]
    gradients = [t.grad for t in (x, *module.parameters())] if is_whole else None
    generators = [torch.get_rng_state(), random.getstate(), numpy.random.get_state()[1].tolist()]
    generators += [torch.cuda.get_rng_state()] if x.is_cuda else []
    record = {
        "errors": errors,
        "output": output,
        "gradients": gradients,
        "buffers": [*module.buffers()],
        "effects": effects(),
        "random state": generators,
    }
    return {name: _frozen(value) for name, value in record.items()}


def _largest(value):
    if isinstance(value, list):
        return max(map(_largest, value), default=0)
    is_float = torch.is_tensor(value) and value.is_floating_point() and value.numel()
    return float(value.double().nan_to_num(0, 0, 0).abs().max()) if is_float else 0


def _is_same(found, wanted, allowed):
    if type(found) is not type(wanted):
        return False
    if isinstance(wanted, list):
        pairs = zip(found, wanted, strict=False)
        return len(found) == len(wanted) and all(_is_same(*pair, allowed) for pair in pairs)
    if not torch.is_tensor(wanted):
        return found == wanted
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return False
    return torch.allclose(found.double(), wanted.double(), 0, allowed, equal_nan=True)


def assert_same(found, wanted, tolerances, description):
    """Each step's tolerance is a share of the largest value in each part of a record."""
    for index, (ours, twins, tolerance) in enumerate(zip(found, wanted, tolerances, strict=True)):
        for part in twins:
            is_same = _is_same(ours[part], twins[part], tolerance * _largest(twins[part]))
            assert is_same, (
                f"{part} of step {index}: {str(ours[part])[:300]}, not {str(twins[part])[:300]}\n"
                f"{description}"
            )


def main(check):
    first, count = map(int, sys.argv[1:3])
    device = sys.argv[3] if len(sys.argv) > 3 else "cpu"
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    taken = failed = 0
    for seed in range(first, first + count):
        try:
            taken += check(random.Random(seed), device)
        except AssertionError as error:
            failed += 1
            print(f"seed {seed}: {error}\n", flush=True)
    print(f"{count} modules: {taken} ran on our code, {failed} differ from their twins")
    dist.destroy_process_group()
    sys.exit(bool(failed))
