"""Private names of torch stay in `_torch/` and may change, and the imports have no cycle."""

import ast
import graphlib
import importlib.util
import subprocess
import sys

import pytest
from torchrun import ROOT, environment

SOURCES = {path: ast.parse(path.read_text()) for path in (ROOT / "syncnorm").rglob("*.py")}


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


def test_imports_have_no_cycle():
    def module_of(path):
        return ".".join(path.relative_to(ROOT).with_suffix("").parts)

    modules = {module_of(path).removesuffix(".__init__"): path for path in SOURCES}
    imports = {name: set() for name in modules}
    for name, path in modules.items():
        for node in ast.walk(SOURCES[path]):
            if isinstance(node, ast.ImportFrom) and node.level:
                package = module_of(path).rpartition(".")[0]
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                targets = (f"{base}.{alias.name}" for alias in node.names)
                imports[name] |= {target if target in modules else base for target in targets}
    order = [*graphlib.TopologicalSorter(imports).static_order()]
    assert order.index("syncnorm._batch_norm.module") < order.index("syncnorm._models.convert")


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
from syncnorm._torch import private

assert private._TensorGuards is private._PlainGuard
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
