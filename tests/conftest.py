import gc
import os

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:  # The workers already fill the cores.
    torch.set_num_threads(1)

# Where ranks outnumber the cores, gloo's polling thread takes the core from the thread whose lock
# it wants, and spins. Under this policy, which children inherit, a thread that wakes must wait.
if hasattr(os, "SCHED_BATCH") and not torch.cuda.is_available():
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

# Probing and compiling for the processor's vector units takes most of Inductor's time here.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")

# No test may depend on when the build of the C++ interpreter ends.
os.environ.setdefault("SYNCNORM_NATIVE", "1" if torch.cuda.is_available() else "auto")

# Comparisons of whole models need convolutions that are exact to float32.
torch.backends.cudnn.allow_tf32 = False


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_collection_finish():
    gc.freeze()  # Later collections need not look through all the imports.
    gc.set_threshold(100_000)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(autouse=True, scope="session")
def exact_hardswish():
    """torch's own GPU kernel takes 1/6 in float32, which puts a float64 oracle off by 3e-8."""

    def hardswish(x):
        return (x.double() * ((x.double() + 3).clamp(0, 6) / 6)).to(x.dtype)

    library = torch.library.Library("aten", "IMPL")
    if torch.cuda.is_available():
        library.impl("hardswish", hardswish, "CUDA")
        library.impl("hardswish_", lambda x: x.copy_(hardswish(x)), "CUDA")
    yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def poisoned_memory(device):
    """Fills the memory that the next allocations will get with NaN."""

    def poison():
        blocks = [torch.full((n,), torch.nan, device=device) for n in [2**22] * 8 + [2**14] * 64]
        del blocks

    return poison


@pytest.fixture
def one_rank_group(device):
    """An explicit group of one, over which the all-reduce is really issued."""
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()
