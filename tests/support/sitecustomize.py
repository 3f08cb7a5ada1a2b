"""Runs in each of the tests' many processes. Collections take a quarter of an import of torch."""

import gc

gc.set_threshold(500_000)
