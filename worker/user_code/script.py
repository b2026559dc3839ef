"""Runs a script that a client has sent as `python script.py ARGS` or `python -m package ARGS` would."""

from __future__ import annotations

import runpy
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

from opscope.hooks.libraries import is_library
from opscope.worker.user_code.importer import current_modules

SCRIPT = "__opscope_script__"
"""What the script is called among the modules that were sent."""


@dataclass(frozen=True)
class Main:
    argv: Sequence[str]
    module: bool

    def __call__(self) -> None:
        modules = current_modules.get()
        modules.unload()
        main = ModuleType("__main__")
        earlier = set(threading.enumerate())
        outer = sys.modules["__main__"], sys.argv
        sys.modules["__main__"], sys.argv = main, list(self.argv)
        try:
            try:
                if self.module:
                    runpy.run_module(self.argv[0], run_name="__main__", alter_sys=True)
                else:
                    modules.execute(SCRIPT, main)
            except SystemExit as exit:
                if exit.code not in (0, None):
                    raise
            while awaited := [t for t in threading.enumerate() if t not in earlier and _is_awaited(t)]:
                awaited[0].join()
        finally:
            sys.modules["__main__"], sys.argv = outer
            modules.unload()
        # As at an interpreter's exit, which closes the files that the script left open.
        vars(main).clear()


def _is_awaited(thread: threading.Thread) -> bool:
    """Python waits for a library's threads too, but those of a pool end only when the interpreter does."""
    code = getattr(getattr(thread, "_target", None) or thread.run, "__code__", None)
    return thread.is_alive() and not thread.daemon and code is not None and not is_library(code.co_filename)
