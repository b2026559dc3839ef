"""Takes a snapshot of each model's parameters once a step, and again when the model or the audit ends."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opscope.hooks.auditing.digests import Snapshot, digest_of
from opscope.hooks.frameworks.distributed import Parameter
from opscope.hooks.recording.sink import ModelCall

_WIDTH = 16  # Enough to tell a distance to within a fifth or so.


@dataclass(slots=True)
class _Model:
    name: str
    alive: weakref.ref[Any]
    latest: ModelCall
    """Without the model, which must be free to die."""
    parameters: list[Parameter]


class Snapshots:
    def __init__(self, take: Callable[[Snapshot], None]) -> None:
        self.splits_forward = False
        self._take = take
        self._models: dict[int, _Model] = {}
        self._names: Counter[str] = Counter()

    @property
    def is_one_of_several(self) -> bool:
        """Whether this process has run a model as one of several ranks."""
        return bool(self._names)

    def model_called(self, call: ModelCall) -> None:
        for key in [key for key, model in self._models.items() if model.alive() is None]:
            self._snap(self._models.pop(key), None)
        known = self._models.get(id(call.model))
        if (known and known.latest.step == call.step) or not (parameters := list(call.parameters)):
            return
        kind = f"{call.path} {call.type_name}"
        self._names[kind] += known is None
        name = known.name if known else f"{kind} {self._names[kind]}"
        model = _Model(name, weakref.ref(call.model), call._replace(model=None, parameters=()), parameters)
        self._models[id(call.model)] = model
        self._snap(model, call.step)

    def finish(self) -> None:
        while self._models:
            self._snap(self._models.popitem()[1], None)

    def _snap(self, model: _Model, step: int | None) -> None:
        call, digests, replicas = model.latest, {}, {}
        for name, tensor, shared in model.parameters:
            if (value := call.read(tensor).value) is not None:
                path = f"{call.path}.{name}" if call.path else name
                digests[path] = digest_of(value, _WIDTH)
                if shared:
                    replicas[path] = shared
        self._take(Snapshot(model.name, step, call.file, call.line, digests, replicas, self.splits_forward))
