"""Each private name of torch that we use is tried before use, or is looked for here.

CI runs this on the oldest and the newest torch, beside the tests of what the names are used for.
"""

import ast
import importlib
import re
import subprocess
import sys
from operator import attrgetter

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchrun import ROOT, environment

from syncnorm._torch import private

pytestmark = pytest.mark.core

SOURCES = {path: ast.parse(path.read_text()) for path in (ROOT / "syncnorm").rglob("*.py")}
FILES = {path.stem: tree for path, tree in SOURCES.items() if path.parent.name == "_torch"}


def module(name):
    return lambda: importlib.import_module(f"torch{name}")


def ddp():
    return nn.parallel.DistributedDataParallel(nn.Linear(1, 1))


def joined():
    with (model := ddp()).join():
        return model


def gloo():
    return dist.group.WORLD._get_backend(torch.device("cpu"))


# For each owner, the names that are used without a trial.
OWNERS = [
    (module(""), "_C _assert _disable_dynamo _dynamo _inductor _subclasses _weight_norm"),
    (
        module("._C"),
        "_VariableFunctionsClass _get_tracing_state _log_api_usage_once _nn",
    ),
    (module("._dynamo.config"), "_unsafe_skip_fsdp_module_guards"),
    (module("._dynamo.eval_frame"), "_stance"),
    (module("._dynamo.variables.builder"), "_dataclasses_fields_lambda"),
    (lambda: module("._dynamo.side_effects")().SideEffects, "_get_modified_vars"),
    (
        lambda: module("._dynamo.comptime")().ComptimeContext,
        "_i_will_not_complain_if_bc_breaks_InstructionTranslator",
    ),
    (
        lambda: module("._dynamo.comptime")().ComptimeVar,
        "_i_will_not_complain_if_bc_breaks_VariableTracker",
    ),
    (lambda: torch.compiler.assume_constant_result(lambda: 0), "_dynamo_marked_constant"),
    (lambda: torch.compile(nn.Identity()), "_orig_mod"),
    (module(".utils"), "_device _pytree"),
    (module("._C"), "_distributed_c10d _functorch _DisableFuncTorch"),
    (module(".autograd.profiler"), "_is_profiler_enabled"),
    (lambda: module(".distributed.device_mesh")().DeviceMesh, "_flatten"),
    (module("._C._distributed_c10d"), "_create_work_from_future"),
    (module(".distributed._composable_state"), "_module_state_mapping"),
    (module(".autograd.forward_ad"), "_current_level"),
    (lambda: torch.autograd.Variable, "_execution_engine"),
    (lambda: torch.ones(1, requires_grad=True).sin().grad_fn, "_sequence_nr _set_sequence_nr"),
    (lambda: type("Function", (torch.autograd.Function,), {}), "_backward_cls"),
    (lambda: torch.ones(1), "_base _version"),
    (lambda: torch.ops.aten.relu.default, "_schema _op"),
    (
        nn.Module,
        "_call_impl _compiled_call_impl _parameters _buffers _modules _non_persistent_buffers_set "
        "_forward_hooks _forward_pre_hooks _backward_hooks _backward_pre_hooks "
        "_forward_hooks_always_called _load_state_dict_pre_hooks",
    ),
    (module(".distributed"), "_functional_collectives _composable_state"),
    (
        module(".distributed.distributed_c10d"),
        "_resolve_process_group _process_group_name _world "
        "_register_process_group _unregister_process_group _set_pg_timeout _pg_names "
        "_hash_ranks_to_str",
    ),
    (lambda: dist.group.WORLD, "_get_backend"),
    (lambda: gloo().options, "_timeout"),
    (
        ddp,
        "_join_config _passing_sync_batchnorm_handle _pre_forward _post_forward _active_ddp_module "
        "_use_python_reducer _distributed_broadcast_coalesced",
    ),
    (
        lambda: module(".distributed.fsdp")().FullyShardedDataParallel(
            nn.Linear(1, 1), device_id=torch.device("cpu")
        ),
        "_fsdp_wrapped_module",
    ),
    (lambda: module(".distributed.fsdp")().FSDPModule, "_get_fsdp_state"),
    (joined, "_authoritative_rank"),
    (lambda: ddp().join(), "_set_joinable_configs"),
    (module(".utils.checkpoint"), "_CheckpointFrame"),
]
# What TorchScript takes with it; a prefix
# of the tables of global hooks; namespaces of ops, which `torch.ops` makes up when asked,
# and which the tests of compiled ranks use; methods that a build without NCCL lacks; and what
# only hybrid sharding, or FSDP2 in some versions, has.
OTHERS = {
    "_is_tracing",
    "_inter_node_pg",
    "_fsdp_param_group",
    "_fsdp_param_groups",
    "_global",
    "_c10d_functional",
    "_dtensor",
    "_comm_ptr",
    "_add_ephemeral_timeout",
}


def tried_paths():
    for node in (node for tree in FILES.values() for node in ast.walk(tree)):
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("private", "getter"):
            yield from (each.value for each in node.args[:1] if isinstance(each, ast.Constant))


def used_names():
    names, ours = set(), {"_syncnorm_capture", "_fusion"}
    for name, tree in FILES.items():
        for node in ast.walk(tree) if name != "cuda" else ():  # That one tries all of its own.
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") != "self":
                names.add(node.attr)
            elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):
                names |= {*str(node.value).split(".")}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names |= {*node.module.split("."), *(alias.name for alias in node.names)}
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                ours |= {node.id} if re.fullmatch("_[A-Z][a-z]+", node.id) else set()
    return {name for name in names - ours if name[:1] == "_" and not name.endswith("__")}


def test_private_names_are_all_accounted_for():
    tried = {name for path in tried_paths() for name in path.split(".")}
    listed = {name for _, names in OWNERS for name in names.split()}
    assert used_names() - tried - listed == OTHERS


@pytest.mark.parametrize("device", ["cpu"])
def test_private_names_exist(device, one_rank_group):
    importlib.import_module("torch.distributed._functional_collectives")
    importlib.import_module("torch.utils._device"), importlib.import_module("torch._inductor")
    importlib.import_module("torch._dynamo"), importlib.import_module("torch.distributed.fsdp")
    missing = [n for owner, names in OWNERS for n in names.split() if not hasattr(owner(), n)]
    assert not missing
    assert torch.ops._c10d_functional.all_reduce and torch.ops._c10d_functional.wait_tensor
    assert not dist.is_nccl_available() or dist.ProcessGroupNCCL._comm_ptr
    extended = getattr(dist, "ProcessGroupNCCL", None), dist.ProcessGroup
    assert not dist.is_nccl_available() or any(
        hasattr(c, "_add_ephemeral_timeout") for c in extended
    )
    assert not torch.nn.modules.module._global_forward_hooks


def test_private_names_pass_their_trials(monkeypatch):
    """A stand-in is right, but slower."""
    tried, failed, real = set(), [], private.private

    def recording(path, stand_in, works):
        tried.add(path)
        if real(path, stand_in, works) is not attrgetter(path)(torch):
            failed.append(path)
        return attrgetter(path)(torch)

    for name in ("autograd", "tensors", "tracing", "calls", "dynamo_capture"):
        names = dict(vars(importlib.import_module(f"syncnorm._torch.{name}")))
        names |= {"private": recording}
        monkeypatch.setattr(private, "private", recording)
        for node in ast.walk(FILES[name]):
            is_trial = getattr(getattr(node, "func", None), "id", "") in ("private", "getter")
            if is_trial and isinstance(node.args[0], ast.Constant):
                eval(compile(ast.Expression(node), name, "eval"), names)
    assert tried == {*tried_paths()} and not failed


def test_no_callers_frame_is_read():
    pattern = r"_getframe|currentframe|inspect\.stack|walk_stack|extract_stack|f_back"
    assert not [p for p in (ROOT / "syncnorm").rglob("*.py") if re.search(pattern, p.read_text())]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_private_names_of_other_packages_stay_in_one_folder():
    ours = {"_replace", "_asdict", "_fields", "_make"}  # NamedTuple's, which are public.
    for node in (node for tree in SOURCES.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef):
            ours.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            ours.add(getattr(node, "attr", None) or getattr(node, "id", None))
    found = []
    for path, tree in SOURCES.items():
        for node in ast.walk(tree) if path.parent.name != "_torch" else ():
            names = [node.attr] if isinstance(node, ast.Attribute) and node.attr not in ours else []
            if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                dotted = [getattr(node, "module", ""), *(alias.name for alias in node.names)]
                names = ".".join(dotted).split(".")
            found += [f"{path.name}: {name}" for name in names if is_private(name)]
    assert not found


WITHOUT_PRIVATE_CALLS = """
import operator, sys, torch, torch._dynamo

def changed(_):
    def function(*, a_new_argument): ...
    return function

def gone(_):
    raise AttributeError

real = operator.attrgetter
operator.attrgetter = lambda *names: {change} if "._" in "." + names[0] else real(*names)
import syncnorm
operator.attrgetter = real

import batch_norm_case, layer_norm_case, oracle
from torch.utils.checkpoint import checkpoint

assert syncnorm._torch.tensors._TensorGuards is bool
layer = batch_norm_case.make_layer(4, "{device}")
for layout in (torch.clone, oracle.channels_last) * 2:
    call = lambda x, residual: checkpoint(layer, x, use_reentrant=False)
    batch_norm_case.check(layer, [layout(oracle.random(3, 4, 5, device="{device}"))], call=call)
    layer_norm_case.check(layer_norm_case.make((3, 8), "{device}"), p=0.1)
assert layer.num_batches_tracked == 4
assert "{device}" == "cpu" or syncnorm._torch.cuda.empty is syncnorm._torch.cuda._empty
"""


@pytest.mark.parametrize("change", ["changed", "gone"])
def test_layers_work_when_torchs_private_functions_change(device, change):
    script = WITHOUT_PRIVATE_CALLS.format(change=change, device=device)
    subprocess.run([sys.executable, "-c", script], env=environment(device), check=True)
