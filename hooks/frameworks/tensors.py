"""The part of an adapter that describes a framework's tensors, converts them, and moves them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, ClassVar, final

from numpy.typing import NDArray

from opscope.hooks.frameworks.registry import Part, adapter, provides
from opscope.hooks.ops.arguments import Constant
from opscope.hooks.ops.record import TensorEntry
from opscope.hooks.tensors.dtypes import numpy_dtype

__all__ = ["Tensors", "numpy_dtype", "tensors_of", "tensors_owning"]


class Tensors(Part, ABC):
    module = "tensors"
    framework: ClassVar[str]
    types: ClassVar[tuple[type, ...]]
    """The classes of its tensors."""

    @abstractmethod
    def describe(self, tensor: Any) -> TensorEntry:
        """A new entry with the tensor's shape, strides, dtype, device and `requires_grad`."""

    @abstractmethod
    def to_numpy(self, tensor: Any) -> NDArray[Any]:
        """The same bits on the host, in the same layout. The array may share the tensor's memory.

        Raises ValueError for a tensor that has no such form, such as a sparse one.
        """

    @abstractmethod
    def from_numpy(self, array: NDArray[Any]) -> Any:
        """The reverse of `to_numpy`. The tensor may share the array's memory."""

    @abstractmethod
    def dtype_name(self, dtype: object) -> str | None:
        """A name such as `bfloat16`, or None if `dtype` is not one of this framework's dtypes."""

    @abstractmethod
    def dtype_of(self, name: str) -> Any:
        """The reverse of `dtype_name`. Raises ValueError for a dtype that the framework lacks."""

    @abstractmethod
    def place(self, value: Any, device: str) -> Any:
        """A tensor or a module of this framework on `device`; any other value as it is."""

    @final
    def is_tensor(self, value: object) -> bool:
        return issubclass(type(value), self.types)

    def offset_of(self, tensor: Any) -> int:
        """How many elements of its storage come before its first."""
        return 0

    def is_plain(self, tensor: Any) -> bool:
        """Whether `from_numpy(to_numpy(tensor))` loses nothing but the device."""
        return True

    def reduce(self, tensor: Any) -> tuple[Any, ...] | None:
        """How to pickle a tensor that is not plain, or another of the framework's objects.

        The answer is as `__reduce__` gives it. None leaves it to the object.
        """
        return None

    def custom_ops(self, names: Collection[str]) -> list[Any]:
        """Those that code with these names finds in a registry, and that must be pickled with it."""
        return []

    def constant(self, value: object) -> Constant | None:
        """`value` as a constant, if it is one of the framework's dtypes, devices or the like."""
        name = self.dtype_name(value)
        return None if name is None else Constant("dtype", name)


_MOST_TYPES = 4096  # Classes that are made at run time would otherwise be kept for ever.
_by_type: dict[type, Tensors | None] = {}


def tensors_of(value: object) -> Tensors | None:
    """The adapter of the framework that `value` is a tensor of, if it is one."""
    try:
        return _by_type[type(value)]
    except KeyError:
        if len(_by_type) > _MOST_TYPES:
            _by_type.clear()
        owner = tensors_owning(value)
        found = _by_type[type(value)] = owner if owner and owner.is_tensor(value) else None
        return found


def tensors_owning(value: object) -> Tensors | None:
    """The adapter of the framework that defines `value`'s class or a base of it, as for a module."""
    for base in type(value).__mro__:
        framework = str(base.__module__).partition(".")[0]
        if provides(framework, Tensors):
            return adapter(framework, Tensors)
    return None
