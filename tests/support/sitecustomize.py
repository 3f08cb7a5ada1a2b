"""Runs in each of the tests' many processes."""

import gc
import warnings

gc.set_threshold(500_000)  # Collections take a quarter of an import of torch.

# RankMismatchWarning, by its text, as nothing is imported yet. A false alarm fails any test.
warnings.filterwarnings("error", ".* was synchronised with a different layer")
