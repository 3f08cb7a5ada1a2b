"""Runs in each of the tests' many processes."""

import gc
import importlib
import os

gc.set_threshold(500_000)  # Collections take a quarter of an import of torch.

for name in os.environ.pop("IMPORT_AHEAD", "").split():  # By a torchrun that will fork its ranks.
    importlib.import_module(name)
    gc.freeze()  # Or each rank's first collection would copy all these pages.
