"""NumPy's process-wide state."""

from __future__ import annotations

from typing import Any

import numpy as np

from opscope.hooks.frameworks.runtime import Runtime


class NumpyRuntime(Runtime):
    def state(self) -> Any:
        return np.geterr()

    def restore(self, state: Any) -> None:
        np.seterr(**state)

    def versions(self) -> dict[str, str]:
        return {"numpy": np.__version__}


ADAPTER = NumpyRuntime()
