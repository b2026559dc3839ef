"""NumPy's process-wide state."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from opscope.hooks.frameworks.client_state import ClientState, Setting
from opscope.hooks.frameworks.runtime import Runtime


class NumpyClientState(ClientState):
    def settings(self) -> Mapping[str, Setting]:
        return {
            "NumPy's print options": Setting(np.get_printoptions, lambda old: np.set_printoptions(**old)),
            "NumPy's error callback": Setting(np.geterrcall, np.seterrcall),
            "NumPy's buffer size": Setting(np.getbufsize, np.setbufsize),
        }

    def random_state(self) -> Any:
        return np.random.get_state(legacy=False) if "numpy.random" in sys.modules else None

    def set_random_state(self, state: Any) -> None:
        if state is not None:
            np.random.set_state(state)
        elif "numpy.random" in sys.modules:
            np.random.seed()


class NumpyRuntime(Runtime):
    def state(self) -> Any:
        return np.geterr()

    def restore(self, state: Any) -> None:
        np.seterr(**state)

    def client_state(self, device: str) -> ClientState:
        return NumpyClientState()

    def versions(self) -> dict[str, str]:
        return {"numpy": np.__version__}


ADAPTER = NumpyRuntime()
