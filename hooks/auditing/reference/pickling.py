"""Carries a user's reference function to the reference process.

The user's modules go by value. Importing one there would run its top level, which may install the very
kernels that are being judged.
"""

from __future__ import annotations

import os
import pickle
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from opscope.hooks.libraries import SHIPPED, is_own


def dumps(function: object) -> bytes:
    import cloudpickle

    registered = cloudpickle.list_registry_pickle_by_value()
    own = [
        each
        for name, each in list(sys.modules.items())
        if _goes_by_value(name, each) and name not in registered
    ]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        return pickle.dumps(_WithImportPath(cloudpickle.dumps(function)))
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)


@dataclass(frozen=True, slots=True)
class _WithImportPath:
    function: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, (self.function, [os.path.abspath(folder) for folder in sys.path])


def _load(function: bytes, folders: list[str]) -> Any:
    # For what cannot go by value: a compiled module, or one that the function imports as it runs.
    sys.path += [folder for folder in folders if folder not in sys.path]
    return pickle.loads(function)


def _goes_by_value(name: str, module: object) -> bool:
    if type(module) is not ModuleType:  # A lazy module would import all that it stands for.
        return False
    names = vars(module)
    return names.get("__name__") == name and (SHIPPED in names or is_own(str(names.get("__file__"))))
