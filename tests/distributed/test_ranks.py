"""Runs the cases in cases/ under torchrun: on gloo, and on NCCL where there is a GPU."""

import pytest
import torchrun

LAUNCHES = [
    ("exactness", 2),
    ("exactness", 4),
    ("training", 2),
    ("compiled", 2),
    ("debug_mode", 3),
    ("pytorch_suite", 2),
    ("docs", 2),
]


def launch(module, ranks, *marks):
    path = f"distributed/cases/{module}.py"
    marks += (pytest.mark.xdist_group(f"{module}-{ranks}"),)  # Its cases share one launch.
    return [
        pytest.param(path, name, ranks, id=f"{module}-{ranks}-{name[5:]}", marks=marks)
        for name in torchrun.cases(path)
    ]


@pytest.mark.parametrize(("path", "name", "ranks"), [c for each in LAUNCHES for c in launch(*each)])
def test_case(device, path, name, ranks):
    torchrun.check_case(path, name, device, ranks)


@pytest.mark.parametrize(("path", "name", "ranks"), launch("exactness", 16, pytest.mark.slow))
def test_sixteen_gloo_ranks(path, name, ranks):
    torchrun.check_case(path, name, "cpu", ranks)


@pytest.mark.cuda
@pytest.mark.parametrize(("path", "name", "ranks"), launch("graphs", 2))
def test_cuda_graphs(path, name, ranks):
    torchrun.check_case(path, name, "cuda", ranks)
