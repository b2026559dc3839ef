"""The part of an adapter that calls a recorded op again."""

from __future__ import annotations

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

from opscope.hooks.frameworks.registry import Part
from opscope.hooks.ops.blocks import Axes
from opscope.hooks.ops.call import OpCall, Results
from opscope.hooks.ops.traits import RANDOM, Traits, traits_of

__all__ = [
    "NOT_REPEATABLE",
    "NO_KERNEL",
    "OPAQUE",
    "RANDOM",
    "REFERENCE_FAILED",
    "NoReference",
    "Replayer",
    "named",
]

NOT_REPEATABLE = "its forward cannot be run again"
NO_KERNEL = "no float64 kernel"
OPAQUE = "custom op with no reference"
REFERENCE_FAILED = "the reference failed"


class NoReference(Exception):
    """An op can't be judged. `reason` is a short phrase that records are counted by."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail


class Replayer(Part, ABC):
    module: ClassVar[str] = "replayer"

    def traits(self, call: OpCall) -> Traits:
        """What is special about this call. It has no values yet when the worker asks."""
        return traits_of(call.op) if call.builtin else Traits()

    @abstractmethod
    def resolve(self, call: OpCall) -> Callable[..., Any]:
        """The framework's own function that `call` names. Raises `NoReference(OPAQUE)` for any other."""

    @abstractmethod
    def replay(self, function: Callable[..., Any], call: OpCall, *, wide: bool, noise: float = 0) -> Results:
        """Calls `function` on the CPU with the arguments of `call`, whose arrays it may keep and change.

        With `wide`, the arrays are already float64, and floating dtypes among the other arguments become
        float64 too. Without, all is as it was on the device. With `noise`, values that the op computes on its
        way, or saves for its backward, are each scaled by up to 1 ± `noise`, where the framework shows them.
        Raises `NoReference(RANDOM)` if the call drew random numbers. Any other exception makes the op
        unchecked as well.
        """

    def on_one_thread(self) -> AbstractContextManager[None]:
        """Inside it, a replay's rounding does not depend on how many cores the host has."""
        return nullcontext()

    def with_float32_products(self) -> AbstractContextManager[object]:
        """Inside it, a wide replay may make its matrix products in float32, and takes float32 factors too."""
        return nullcontext()

    def axes(self, call: OpCall) -> Axes | None:
        """How the axes of a built-in op's call run together. None if it cannot be cut into blocks."""
        return None

    def without_dropout(self, call: OpCall) -> OpCall | None:
        """For an op with the trait `drops`: the call with its dropout off, or None if that is off already."""
        return None

    def rerun(self, call: OpCall, device: str) -> Results:
        """Runs a call from `without_dropout` on the worker's device, leaving the random state as it was."""
        raise NoReference(RANDOM)


def named(call: OpCall) -> Any:
    """What `call.function` names, if that is part of the call's framework. Imports nothing else."""
    if call.function.partition(".")[0] != call.framework:
        raise NoReference(OPAQUE)
    try:
        return pkgutil.resolve_name(call.function)
    except (ImportError, AttributeError, ValueError):
        raise NoReference(OPAQUE, f"plain {call.framework} has no {call.function}") from None
