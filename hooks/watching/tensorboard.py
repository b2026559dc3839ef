"""Writes a watch's norms for TensorBoard, in the steps whose weights were measured too."""

from __future__ import annotations

import math

from opscope.hooks.frameworks.training import Step
from opscope.hooks.watching.history import History


class TensorBoard:
    def __init__(self, folder: str, history: History) -> None:
        from tensorboardX import SummaryWriter

        self._writer, self._history = SummaryWriter(folder), history

    def add(self, step: Step) -> None:
        holders, gradients, weights = step.norms
        if weights is None:
            return
        scalars = {} if step.loss is None else {"loss": step.loss, "gradient_norm": step.gradient_norm}
        for group, norms in (("gradient_norm", gradients), ("weight_norm", weights)):
            named = self._history.by_module(norms, holders)
            scalars |= {f"{group}/{name}": norm for name, norm in named.items()}
        for tag, value in scalars.items():
            if math.isfinite(value):
                self._writer.add_scalar(tag, value, step.number)

    def close(self) -> None:
        self._writer.close()
