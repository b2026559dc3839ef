"""Takes a snapshot of each model's parameters once a step, and again when the model or the audit ends."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from xxhash import xxh3_128_hexdigest

from opscope.hooks.auditing.digests import Snapshot, digest_of, hash_of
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
    gradients: str = ""


class Snapshots:
    def __init__(self, take: Callable[[Snapshot], None]) -> None:
        self.splits_forward = self.passes_on = False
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
        model.gradients = known.gradients if known else ""
        self._models[id(call.model)] = model
        self._snap(model, call.step)

    def updating(self, gradients: Iterable[tuple[Any, Any]]) -> None:
        """The first gradients that are not all zero tell whether the ranks reduce them."""
        waiting = [model for model in self._models.values() if not model.gradients]
        given = {id(parameter): gradient for parameter, gradient in gradients} if waiting else {}
        for model in waiting:
            own = (given[id(p.tensor)] for p in model.parameters if not p.replicas and id(p.tensor) in given)
            values = (model.latest.read(gradient).value for gradient in own)
            hashes = "".join(hash_of(value) for value in values if value is not None and value.any())
            model.gradients = hashes and xxh3_128_hexdigest(hashes.encode())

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
        signs = self.splits_forward, self.passes_on, model.gradients
        self._take(Snapshot(model.name, step, call.file, call.line, digests, replicas, *signs))
