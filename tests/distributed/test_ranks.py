"""Runs the cases in cases/ under torchrun: on gloo, and on NCCL where there is a GPU."""

import pytest
import torchrun

CORE = [("training", 2), ("compiled", 2), ("fused", 2), ("leftovers", 3), ("from_outside", 2)]
ON_BOTH = [
    ("exactness", 4),
    ("debug_mode", 3),
    ("pytorch_suite", 2),
    ("docs", 2),
    ("groups", 4),
    ("mismatch", 2),
    ("like_plain", 3),
    ("uneven", 3),
    ("uneven_lengths", 4),
]
ON_GPUS = [("exactness", 2), ("graphs", 2), ("nccl", 2), ("nccl", 4), ("peer", 2), ("peer", 4)]
THROUGH_PEER_MEMORY = [
    ("exactness", 2), ("exactness", 4), ("training", 2), ("compiled", 2), ("graphs", 2),
    ("graphs", 4), ("mismatch", 2),
]  # fmt: skip


def launches(listed, device, exchange="nccl", *marks):
    for module, ranks in listed:
        path, label = f"distributed/cases/{module}.py", f"{device}-{exchange}-{module}-{ranks}"
        label = label.replace("cpu-nccl", "cpu")
        own = [pytest.mark.xdist_group(label), *[pytest.mark.cuda] * (device == "cuda")]
        for name in torchrun.cases(path):  # They share one launch.
            call = path, name, device, ranks, exchange
            yield pytest.param(call, id=f"{label}-{name[5:]}", marks=[*own, *marks])


@pytest.mark.parametrize(
    "call",
    [
        *launches(CORE, "cpu", "nccl", pytest.mark.core),
        *launches(ON_BOTH, "cpu"),
        *launches(CORE + ON_BOTH + ON_GPUS, "cuda"),
        *launches(THROUGH_PEER_MEMORY, "cuda", "peer"),
        *launches([("exactness", 16)], "cpu", "nccl", pytest.mark.exhaustive),
    ],
)
def test_case(call):
    torchrun.check_case(*call)
