"""How a watch follows a PyTorch training run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from opscope.hooks.adapters.torch.watch.interception import Interception
from opscope.hooks.frameworks.training import Listener, Training


class TorchTraining(Training):
    @contextmanager
    def follow(self, listener: Listener) -> Iterator[None]:
        with Interception(listener).applied():
            yield


ADAPTER = TorchTraining()
