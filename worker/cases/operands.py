"""A case's tensors. The host keeps them as they were made, and each run gets new ones on the device."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from opscope.hooks.frameworks.caller import Caller, NotInstalled
from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.frameworks.tensors import Tensors
from opscope.hooks.ops.arguments import TensorSlot
from opscope.hooks.ops.call import Array
from opscope.hooks.tensors.dtypes import name_of
from opscope.hooks.tensors.guards import contiguous_strides, view_of
from opscope.worker.cases.binding import Operand
from opscope.worker.cases.case import Case, TensorSpec
from opscope.worker.cases.values import make_storage, seed_of

_INPUTS, _GRADIENTS = range(2)


class Operands:
    def __init__(self, case: Case, framework: str, device: str) -> None:
        self._framework, self._device = framework, device
        self._tensors = adapter(framework, Tensors)
        self.seed = seed_of(case.name)
        self._made: list[tuple[TensorSpec, Array]] = []
        self.slots: list[Operand] = [self._make(entry) for entry in case.inputs]
        """The case's inputs, with a slot where each tensor goes."""
        self.arrays = [view_of(storage, s.shape, s.strides, s.offset) for s, storage in self._made]
        self.strides = [spec.strides for spec, _ in self._made]

    def fresh(self) -> list[Any]:
        # The view is made on the device, because moving one would close its gaps.
        view = adapter(self._framework, Caller).view
        return [view(self.placed(storage), s.shape, s.strides, s.offset) for s, storage in self._made]

    def gradient(self, position: int, shape: tuple[int, ...], dtype: str) -> Array:
        """What to send back through an output."""
        spec = TensorSpec(shape, dtype, contiguous_strides(shape), 0, math.prod(shape))
        return make_storage(spec, np.random.default_rng([self.seed, _GRADIENTS, position])).reshape(shape)

    def placed(self, array: Array) -> Any:
        """A copy on the device."""
        self.dtype(name_of(array.dtype))
        return self._tensors.place(self._tensors.from_numpy(array.copy()), self._device)

    def dtype(self, name: str) -> Any:
        """The framework's own. Raises `NotInstalled` if it has none."""
        try:
            return self._tensors.dtype_of(name)
        except ValueError as error:
            raise NotInstalled(str(error)) from None

    def _make(self, entry: Any) -> Any:
        if isinstance(entry, list):
            return [self._make(member) for member in entry]
        if entry is None:
            return None
        position = len(self._made)
        self._made.append((entry, make_storage(entry, np.random.default_rng([self.seed, _INPUTS, position]))))
        return TensorSlot(position, self._framework)
