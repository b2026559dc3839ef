"""How a capture reads a framework's tensors.

The class works as it is, through `Tensors`. An adapter overrides a method only to read faster, or to read a
device's tensors without making the host wait.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from numpy.typing import NDArray

from opscope.hooks.frameworks.tensors import Tensors
from opscope.hooks.ops.record import Sharding
from opscope.hooks.tensors.layout import Layout

Location = tuple[Layout, int, str, bool]
"""A tensor's layout, address, device and `requires_grad`. Not a named tuple, which is slow to make."""


class Unreadable(Exception):
    """A tensor has no elements to read. The message is its sort, such as `sparse`."""


class TensorReader:
    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors
        self.framework = tensors.framework

    def host_array(self, tensor: Any) -> NDArray[Any]:
        """The tensor's elements in their own layout, aliased if that is cheaper. Raises `Unreadable`."""
        try:
            return self.tensors.to_numpy(tensor)
        except ValueError:
            raise Unreadable(type(tensor).__name__) from None

    def locate(self, tensor: Any) -> Location | None:
        """Where its elements are, if they simply lie in memory. They are then read with no array made."""
        return None

    def local_part(self, tensor: Any) -> tuple[Any, Sharding | None] | None:
        """For a tensor that stands for one on several ranks, this rank's part. It must not communicate."""
        return None

    def storage(self, tensor: Any) -> Any:
        """An object that all views of the tensor's memory have in common, and that lives as long as it."""
        return tensor

    def bypass(self) -> AbstractContextManager[object]:
        """Inside it, this thread's ops skip the interceptor, which would only pass them by."""
        return nullcontext()

    def write_count(self, tensor: Any) -> int | None:
        """The framework's count of writes to the tensor, used where hashing it would stall its device."""
        return None

    def summarize_on_device(self, tensor: Any, layout: Layout | None) -> Callable[[], bytes | None] | None:
        """Starts summarising a tensor of an accelerator without waiting. None leaves it to `host_array`.

        The function waits for the packed summary, and gives None if the device has failed.
        """
        return None

    def copy_from_device(self, tensor: Any) -> Callable[[], NDArray[Any]] | None:
        """Starts copying a tensor of an accelerator without waiting. None leaves it to `host_array`.

        The function waits for the elements, flat and in memory order. It raises RuntimeError if the device
        has failed.
        """
        return None
