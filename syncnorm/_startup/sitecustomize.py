"""Patches each Python process of a job that `python -m syncnorm` has started.

Python runs this file at start-up, as the launcher has put its folder in PYTHONPATH. Nothing is
imported until the script itself imports torch, since it may set variables first.
"""

import atexit
import importlib.machinery
import importlib.util
import json
import os
import sys
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_JOB = json.loads(os.environ.get("SYNCNORM_LAUNCHED", "{}"))


class _AfterImport:
    """Calls `patch` once torch has been imported, or syncnorm if that is what imports torch."""

    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(self, name: str, *_: Any) -> Any:
        if name not in ("torch", "syncnorm") or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is None and name == "syncnorm":  # The launcher found it in its working folder.
            spec = importlib.machinery.PathFinder.find_spec(name, [_JOB["home"]])
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_patch(module: Any) -> None:
                load(module)
                if name == "syncnorm":
                    sys.meta_path.remove(self)
                    patch = sys.modules["syncnorm._convert.patch"]
                    options = (name in _JOB["options"] for name in ("--fuse", "--convert"))
                    patch.patch_for_launcher(_JOB["mark"], *options)
                else:
                    importlib.import_module("syncnorm")

            spec.loader.exec_module = load_and_patch  # type: ignore[method-assign]
        return spec


def _warn_if_unused() -> None:
    """Any process of the job that runs a layer removes the mark."""
    if os.getpid() == _JOB["pid"] and os.path.exists(_JOB["mark"]):
        os.remove(_JOB["mark"])
        if _JOB["speaks"] and "--convert" in _JOB["options"]:
            sys.stderr.write(
                "syncnorm: warning: neither DDP nor FSDP has wrapped a model with a batch norm, so "
                "syncnorm was not used. With another wrapper, call convert_sync_batchnorm.\n"
            )
        elif _JOB["speaks"]:
            sys.stderr.write(
                "syncnorm: warning: no nn.SyncBatchNorm has run, so syncnorm was not used. Pass "
                "--convert, or turn on the script's own switch, such as --sync-bn.\n"
            )


def _run_the_hidden_sitecustomize() -> None:
    spec = importlib.machinery.PathFinder.find_spec(__name__)
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _HERE]
if _JOB.get("prefix") == sys.prefix:  # Another environment's Python is not ours to change.
    sys.meta_path.insert(0, _AfterImport())
    atexit.register(_warn_if_unused)
_run_the_hidden_sitecustomize()
