"""The kernels compile, fit their Python structs, and are cached safely. Needs NVRTC but no GPU."""

import itertools
import re
import struct
import sys
from types import SimpleNamespace

import pytest
import torch
import torchrun
from gpus import H100, T4
from oracle import FLOATS

pytest.importorskip("cupy", reason="compiling the kernels needs CuPy: install syncnorm[nvrtc]")


from syncnorm._batch_norm import call as batch_norm
from syncnorm._batch_norm.activations import ACTIVATIONS
from syncnorm._batch_norm.cuda import launches as batch_norm_launches
from syncnorm._batch_norm.cuda.tiling import Geometry
from syncnorm._cuda import arguments, compiler, cupy_parts, peer, tickets, workspace
from syncnorm._engine.norm import Spec
from syncnorm._layer_norm import call as layer_norm
from syncnorm._layer_norm.cuda import launches as layer_norm_launches

KERNELS = "local_stats", "affine", "backward_stats", "backward_data"
FEATURES = [  # Training, activation, residual, in place, masked.
    (True, "relu", True, False, True),
    (True, None, False, False, False),
    (False, "silu", True, False, True),
    (True, "leaky_relu", False, True, True),
]


def kind_of(types, options, *shape):
    return Spec(None, None, types, options, True, False, shape, ())


def batch_norm_source(kernel, dtypes, training, activation, residual, inplace, masked=False):
    """`dtypes` are of the input, the weight, the bias and the running statistics."""
    types = batch_norm.Inputs(*dtypes[:3], residual or None, masked or None, *dtypes[3:])
    options = batch_norm.Options(training, True, 0.1, 1e-5, activation, 0.01, inplace, True)
    return batch_norm_launches.source_of(kernel, kind_of(types, options))


def sources_with_neighbours(dtype):
    """A fork of slices, an add after the activation, and the largest pool."""
    types = batch_norm.Inputs(dtype, *[torch.float32] * 2)
    options = batch_norm.Options(True, True, 0.1, 1e-5, "relu", 0.01, False, True)
    with_residual, source_of = types._replace(residual=dtype), batch_norm_launches.source_of
    pooled = kind_of(types, options._replace(pool=(3, 2, 1, False)))
    return [
        source_of(
            "backward_stats", kind_of(with_residual, options), is_sliced=True, is_forked=True
        ),
        source_of("backward_data", kind_of(types, options), is_sliced=True),
        source_of("affine", kind_of(with_residual, options._replace(adds_last=True))),
        *(source_of(name, pooled) for name in KERNELS[1:]),
    ]


def layer_norm_kind(width, dtypes, p=0.1, **options):
    plain = layer_norm.Options(p, 1e-5, True, "upscale_in_train", *[False] * 5)
    types = layer_norm.Inputs(*dtypes)
    return kind_of(types, plain._replace(**options), width)


def layer_norm_sources_of(kind, has_grad_z, gpu):
    return [
        layer_norm_launches.forward_source(kind, True)[0],
        layer_norm_launches.backward_source(kind, True, has_grad_z, kind.types, gpu)[0],
        layer_norm_launches.column_sums_source(kind, kind.types),
    ]


def assert_fields(members):
    """C++ that compiles only if `Arguments` has just these members, in these places."""
    assert len({member.name for member in members}) == len(members), "fields are filled by name"
    lines, codes = [], "@"
    for _, member, code in members:
        codes, value = codes + code, f"((Arguments*)0)->{member}"
        size = struct.calcsize(code)
        lines.append(f"static_assert(sizeof({value}) == {size});")
        lines.append(f"static_assert(__INTADDR__(&{value}) == {struct.calcsize(codes) - size});")
    return "\n".join([*lines, f"static_assert(sizeof(Arguments) == {struct.calcsize(codes)});"])


def build(source, *checks, arch=90):
    text = "\n".join([f'#include "{source.name}.cu"', *checks])
    return compiler.compile_source(text, source.flags, arch)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("dtype", "features"), list(zip(FLOATS, FEATURES, strict=True)), ids=str)
def test_batch_norm_compiles_for_both_layouts(kernel, dtype, features):
    code = build(
        batch_norm_source(kernel, (dtype, dtype, torch.float32, dtype, torch.float32), *features),
        assert_fields(members := arguments.members(f"batch_norm/{kernel}")),
        arch=75 if dtype == torch.float16 else 90,
    )
    assert [m.name for m in members if m.path.startswith("geometry.")] == [*Geometry._fields]
    for walk in ("columns", "planes", "ragged_planes"):
        assert f"syncnorm_{kernel}_{walk}".encode() in code


@pytest.mark.parametrize(
    ("dtype", "width"), list(itertools.product(FLOATS, [7, 4096, 12288, 65537])), ids=str
)
def test_layer_norm_compiles(dtype, width):
    options = {"residual_in_fp32": True, "return_mask": True} if width == 7 else {}
    if width == 4096:
        options = {"rms": True, "out_dtype": torch.float32, "zero_centered_weight": True}
    dtypes = dtype, dtype, torch.float32, dtype, dtype, dtype if width == 4096 else None
    for source in layer_norm_sources_of(layer_norm_kind(width, dtypes, **options), True, H100):
        code = build(source, assert_fields(arguments.members(source.name)))
        assert f"syncnorm_{source.name.replace('/', '_')}".encode() in code


def spilled_bytes(source, monkeypatch):
    """For each kernel of the source."""
    logs, destroy = [], cupy_parts.nvrtc.destroyProgram
    nvrtc = SimpleNamespace(**vars(cupy_parts.load()["nvrtc"]))
    nvrtc.destroyProgram = lambda handle: (
        logs.append(nvrtc.getProgramLog(handle)),
        destroy(handle),
    )
    monkeypatch.setattr(compiler, "nvrtc", nvrtc)
    build(source._replace(flags=(*source.flags, "--ptxas-options=-v")))
    return [*map(int, re.findall(r"(\d+) bytes spill stores", logs[0]))]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_usual_kernels_spill_next_to_no_registers(dtype, monkeypatch):
    wide = torch.float32
    features = (dtype, *[wide] * 4), True, "relu", True, False
    rows = layer_norm_kind(768, (dtype, dtype, wide, wide))
    for source, most in [
        *((batch_norm_source(name, *features), 16) for name in KERNELS),
        *((source, 16) for source in sources_with_neighbours(dtype)),
        *zip(layer_norm_sources_of(rows, False, H100), (0, 96), strict=False),
    ]:
        assert max(spilled_bytes(source, monkeypatch)) <= most, source


@pytest.mark.parametrize("module", [peer, tickets], ids=["peer", "tickets"])
@pytest.mark.core
def test_exchange_kernel_compiles(module):
    checks = [assert_fields(arguments.members(module.SOURCE.name))]
    if module is peer:
        checks.append(f"static_assert(sizeof(Inbox) == {peer.INBOX_BYTES});")
        for name, _ in peer.Status._fields_:
            offset = getattr(peer.Status, name).offset
            checks.append(f"static_assert(__INTADDR__(&((Status*)0)->{name}) == {offset});")
    assert b"syncnorm_" in build(module.SOURCE, *checks, arch=75)


@pytest.mark.parametrize(
    "arch",  # Only the NVRTC of CUDA 12 has the first.
    [pytest.param(70, marks=pytest.mark.core)]
    + [pytest.param(arch, marks=pytest.mark.slow) for arch in (75, 120)]
    + [pytest.param(arch, marks=pytest.mark.exhaustive) for arch in (80, 86, 89, 90, 100)],
)
def test_kernels_compile_for_each_architecture_that_the_readme_names(arch):
    if arch not in compiler.nvrtc.getSupportedArchs():
        pytest.skip("this NVRTC does not have it")
    types = torch.bfloat16, *[torch.float32] * 4
    is_masked = arch == 70  # Masks take long to compile, and use nothing that a later GPU lacks.
    features = types, True, "relu", True, False, is_masked
    rows = layer_norm_kind(768, (*types, types[0]), zero_centered_weight=True)
    gpu = H100 if arch >= 90 else T4
    sources = [
        *(batch_norm_source(kernel, *features) for kernel in KERNELS),
        *layer_norm_sources_of(rows, True, gpu),
        peer.SOURCE,
        tickets.SOURCE,
    ]
    odd = layer_norm_kind(20_001, (types[0], None, *types[2:]), p=0.0)
    source, tiling, row = layer_norm_launches.backward_source(odd, True, False, odd.types, gpu)
    assert row.is_peeled and (tiling.cluster > 1) == gpu.is_hopper_or_later
    sources.append(source)
    assert all(build(source, arch=arch).startswith(b"\x7fELF") for source in sources)


def test_gpu_that_nvrtc_does_not_know_gets_the_nearest_code_of_its_major_version(
    compilations, monkeypatch
):
    known = SimpleNamespace(
        getSupportedArchs=lambda: (60, 80, 86, 100, 120), getVersion=lambda: (12, 8)
    )
    monkeypatch.setattr(compiler, "nvrtc", known)
    monkeypatch.setattr(compiler, "compile_source", lambda source, flags, arch: b"%d" % arch)
    assert [compiler.cubin(workspace.SOURCE, arch) for arch in (89, 103, 121)] == [
        b"86",
        b"100",
        b"120",
    ]
    with pytest.raises(RuntimeError, match=r"compute capability 7\.0 or higher; this one has 6\.0"):
        compiler.cubin(workspace.SOURCE, 60)
    with pytest.raises(RuntimeError, match="cannot compile for this GPU"):
        compiler.cubin(workspace.SOURCE, 90)


@pytest.mark.parametrize(
    ("installed", "command"),
    [
        ({"numpy": "1.26.4"}, "pip install 'cupy-cuda12x>=13.6,<14' cuda-pathfinder"),
        (
            {"cupy-cuda13x": "14.0"},
            "pip uninstall -y cupy-cuda13x && pip install 'cupy-cuda12x>=13.6,<15' cuda-pathfinder",
        ),
    ],
)
def test_cure_for_a_missing_or_mismatched_cupy(monkeypatch, installed, command):
    found = [SimpleNamespace(name=name, version=version) for name, version in installed.items()]
    monkeypatch.setattr(cupy_parts.metadata, "distributions", lambda: found)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    assert cupy_parts.cure() == command


def test_cupy_of_another_cuda_version_is_reported(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "11.8")
    with pytest.warns(UserWarning, match="Run: pip uninstall -y cupy-cuda1.x && pip install"):
        cupy_parts.load.__wrapped__()


def test_a_struct_that_does_not_fit_is_caught():
    first, second, *rest = arguments.members("layer_norm/column_sums")
    source = layer_norm_sources_of(layer_norm_kind(8, [torch.float32]), False, H100)[-1]
    with pytest.raises(RuntimeError, match="static assertion failed"):
        build(source, assert_fields([second, first, *rest]))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_has_a_functor_of_its_kind(activation):
    row, types = ACTIVATIONS[activation], [torch.float32] * 5
    flags = batch_norm_source("affine", types, True, activation, False, False).flags
    source = f"""#include "batch_norm/activation.cuh"
    static_assert(kPiecewise == {int(row.is_closed is not None)});
    static_assert(Activation::kLeaks == {int(row.leaks)});
    __global__ void use(Acc* x) {{ *x = activate_backward(x[1], activate(*x, x[2]), x[2]); }}"""
    compiler.compile_source(source, flags, 90)
    with pytest.raises(RuntimeError, match="unknown"):
        compiler.compile_source(source, (*flags, "-UACTIVATION", "-DACTIVATION=unknown"), 90)


def test_digest_follows_headers_into_subfolders(monkeypatch, tmp_path):
    monkeypatch.setattr(compiler, "KERNELS", tmp_path)
    (tmp_path / "common").mkdir()
    digests = set()
    for text in ("one", "two"):
        (tmp_path / "common/header.cuh").write_text(text)
        digests.add(compiler._sources_digest.__wrapped__())
    assert len(digests) == 2


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    calls, compile_source = [], compiler.compile_source
    monkeypatch.setenv("SYNCNORM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        compiler, "compile_source", lambda *a: calls.append(a) or compile_source(*a)
    )
    return calls


def test_cache_is_keyed_by_sources_options_and_architecture(compilations, monkeypatch):
    assert compiler.cubin(workspace.SOURCE, 90) == compiler.cubin(workspace.SOURCE, 90)
    assert len(compilations) == 1
    compiler.cubin(workspace.SOURCE, 80)
    compiler.cubin(compiler.Source.of("common/workspace", {"BYTES": 64}), 90)
    monkeypatch.setattr(compiler, "_sources_digest", lambda: "a header has changed")
    compiler.cubin(workspace.SOURCE, 90)
    assert len(compilations) == 4


def test_damaged_cache_file_is_replaced(compilations, tmp_path):
    code = compiler.cubin(workspace.SOURCE, 90)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:500])
    assert compiler.cubin(workspace.SOURCE, 90) == compiler.cubin(workspace.SOURCE, 90) == code
    assert len(compilations) == 2


def test_cache_is_bounded(compilations, monkeypatch, tmp_path):
    monkeypatch.setattr(compiler, "_CACHE_FILES", 2)
    for size in (16, 32, 64):
        compiler.cubin(compiler.Source.of("common/workspace", {"BYTES": size}), 90)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("folder", ["/proc/sys", "/dev/null/cache"])  # Not even root can write.
def test_cache_that_cannot_be_written_is_skipped(monkeypatch, folder):
    monkeypatch.setenv("SYNCNORM_CACHE_DIR", folder)
    assert compiler.cubin(workspace.SOURCE, 90).startswith(b"\x7fELF")


@pytest.mark.slow
def test_eight_processes_compile_into_an_empty_cache(tmp_path):
    script = """
import hashlib, multiprocessing
from syncnorm._cuda import compiler, tickets

def digests(_):
    together.wait(100)
    return {hashlib.sha256(compiler.cubin(tickets.SOURCE, 90)).hexdigest() for _ in range(20)}

forking = multiprocessing.get_context("fork")
together = forking.Barrier(8)
with forking.Pool(8) as pool:
    print(*set.union(*pool.map(digests, range(8), chunksize=1)))
"""
    variables = torchrun.environment("cpu", SYNCNORM_CACHE_DIR=str(tmp_path))
    with torchrun.Process([sys.executable, "-W", "ignore", "-c", script], variables) as job:
        assert len(job.succeed().split()) == 1 and len(list(tmp_path.iterdir())) == 1
