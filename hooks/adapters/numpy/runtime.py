"""NumPy's process-wide state."""

from __future__ import annotations

from typing import Any

import numpy as np

from opscope.hooks.frameworks.runtime import Runtime


class NumpyRuntime(Runtime):
    def bind(self, device: str, threads: int) -> None:
        """NumPy's BLAS takes its thread count from the environment that the worker was started with."""

    def state(self) -> Any:
        return np.geterr()

    def restore(self, state: Any) -> None:
        np.seterr(**state)

    def synchronize(self, device: str) -> None:
        """NumPy queues nothing."""

    def poisoned(self, device: str) -> bool:
        return False

    def versions(self) -> dict[str, str]:
        return {"numpy": np.__version__}


ADAPTER = NumpyRuntime()
