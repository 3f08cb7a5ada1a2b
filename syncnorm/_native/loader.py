"""Decides which interpreter runs, by `SYNCNORM_NATIVE`, and builds the C++ one meanwhile."""

import logging
import threading
from typing import Any

from .. import _settings

CURE = (
    "It needs g++ 11 or later or a like compiler, Python's headers, and a writable "
    "SYNCNORM_CACHE_DIR. `python -m syncnorm.build` tries again, and SYNCNORM_NATIVE=0 does without"
)


class Loader:
    def __init__(self) -> None:
        self.mode = _settings.choice("SYNCNORM_NATIVE", ("auto", "1", "0"))
        self.module: Any = None
        self.obstacle = "SYNCNORM_NATIVE is 0" if self.mode == "0" else ""
        self.has_started, self._lock = self.mode == "0", threading.Lock()

    def get(self) -> Any:
        """The C++ interpreter, or None while Python's must do."""
        if not self.has_started:
            with self._lock:
                if not self.has_started:
                    self._start()
                    self.has_started = True
        return self.module

    def _start(self) -> None:
        if self.mode == "1":
            self.load(may_build=True)
            if self.module is None:
                problem = "SYNCNORM_NATIVE is 1, but there is no C++ interpreter"
                raise RuntimeError(f"{problem}: {self.obstacle}. {CURE}")
        elif not self.load(may_build=False):
            threading.Thread(target=self._build, name=__name__, daemon=True).start()

    def _build(self) -> None:
        if not self.load(may_build=True):
            logging.getLogger("syncnorm").warning(
                "syncnorm runs on its Python interpreter, which is slower than the C++ one: %s. %s",
                self.obstacle,
                CURE,
            )

    def load(self, may_build: bool) -> bool:
        """If it fails, `obstacle` says why."""
        try:
            from . import binary, compile

            target = binary.path()
            if not compile.is_whole(target):
                if not may_build:
                    raise RuntimeError("it has not been built yet")
                binary.build(target)
            self.module, self.obstacle = binary.load(target), ""
        except (RuntimeError, OSError, ImportError) as error:
            self.obstacle = str(error)
        return self.module is not None


process = Loader()  # A library is loaded for a whole process.


def interpreter() -> Any:
    return process.module if process.has_started else process.get()
