"""Runs in each of the tests' many processes."""

import gc
import importlib
import os
import warnings

gc.set_threshold(500_000)  # Collections take a quarter of an import of torch.

# RankMismatchWarning, by its text, as nothing is imported yet. A false alarm fails any test.
warnings.filterwarnings("error", ".* was synchronised with a different layer")

for name in os.environ.pop("IMPORT_AHEAD", "").split():  # By a torchrun that will fork its ranks.
    importlib.import_module(name)
