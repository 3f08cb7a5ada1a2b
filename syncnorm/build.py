"""`python -m syncnorm.build` compiles the C++ interpreter ahead of time. It needs no GPU.

The binary goes to SYNCNORM_CACHE_DIR, and serves this version of torch and of Python.
"""

import argparse
import sys

from ._engine.native import loader

__all__: list[str] = []


def _main() -> None:
    argparse.ArgumentParser(prog="python -m syncnorm.build", description=__doc__).parse_args()
    if not loader.process.load(may_build=True):
        cause = loader.process.obstacle
        sys.exit(f"syncnorm cannot build its C++ interpreter: {cause}. {loader.CURE}")
    print(f"syncnorm's C++ interpreter is ready: {loader.path()}")


if __name__ == "__main__":
    _main()
