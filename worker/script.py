"""Runs a script that a client has sent as `python script.py ARGS` would."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

from opscope.worker.user_modules import current_modules

SCRIPT = "__opscope_script__"
"""What the script is called among the modules that were sent."""


@dataclass(frozen=True)
class Main:
    argv: Sequence[str]

    def __call__(self) -> None:
        modules = current_modules.get()
        modules.unload()
        main = ModuleType("__main__")
        outer = sys.modules["__main__"], sys.argv
        sys.modules["__main__"], sys.argv = main, list(self.argv)
        try:
            modules.execute(SCRIPT, main)
        except SystemExit as exit:
            if exit.code not in (0, None):
                raise
        finally:
            sys.modules["__main__"], sys.argv = outer
            modules.unload()
        # As at an interpreter's exit, which closes the files that the script left open.
        vars(main).clear()
