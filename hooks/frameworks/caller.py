"""The part of an adapter that knows what a function takes, and calls one that is known only by its name."""

from __future__ import annotations

import inspect
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal

from opscope.hooks.frameworks.registry import Part
from opscope.hooks.ops.arguments import Constant

Takes = Literal["tensor", "tensors", "dtype", "number", "unknown", "other"]


class NotInstalled(Exception):
    """A library, op or dtype is missing from this process. The message says which."""


class NoBackward(Exception):
    """The function has no derivative. The message says why."""


@dataclass(frozen=True, slots=True)
class Parameter:
    name: str
    takes: Takes = "unknown"
    required: bool = True
    passed: Literal["either", "by position", "by name", "spread"] = "either"
    """`spread` is `*args`."""
    aliases: tuple[str, ...] = ()
    """Other names under which the framework's manual knows it."""
    differentiable: bool = True


Signature = tuple[Parameter, ...]


class Caller(Part, ABC):
    module = "caller"

    def load(self, name: str) -> None:
        """Loads what a dotted name needs besides its own modules, or raises `NotInstalled`."""

    def op_name(self, name: str) -> str:
        """What a trace calls the function with this dotted name."""
        return name.rpartition(".")[2]

    def is_builtin(self, name: str) -> bool:
        """Whether a dotted name under the framework's own is of an op that every installation has."""
        return True

    def lacks_kernel(self, error: Exception) -> bool:
        """Whether a call raised `error` because its op has no kernel at all for the device."""
        return False

    def signatures(self, name: str, function: Callable[..., Any]) -> Sequence[Signature]:
        """The ways to call `function`, the likeliest first. With none, tensors go first, by position."""
        try:
            parameters = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):
            return []
        return [tuple(_parameter(parameter) for parameter in parameters if parameter.kind in _PASSED)]

    def parameter_names(self, name: str, function: Callable[..., Any]) -> tuple[str, ...]:
        """What a tensor is called at each position of a call of `function`. "" where that is not certain."""
        return agreed_names(self.signatures(name, function))

    def meaning(self, text: str, parameter: Parameter) -> Any:
        """What a table means by a word other than a dtype, such as the `Constant` of a memory format."""
        return text

    def resolve(self, constant: Constant) -> Any:
        """The framework's object for a constant that `meaning` gave."""
        raise LookupError(constant)

    def seed(self, seed: int) -> None:
        """Seeds the generator that the framework's random ops draw from."""

    @abstractmethod
    def view(self, storage: Any, shape: Sequence[int], strides: Sequence[int], offset: int) -> Any:
        """A view of a one-dimensional tensor. Strides and offset count elements."""

    def gradients(
        self,
        forward: Callable[[list[Any]], list[Any]],
        tensors: list[Any],
        wanted: Sequence[bool],
        weigh: Callable[[int, Any], Any],
    ) -> list[Any]:
        """Runs `forward(tensors)`, which may change them in place and gives the outputs, and its backward.

        `weigh(position, output)` gives the gradient to send back through an output that takes one. The
        result is each tensor's gradient: None unless it is `wanted` and one came.
        """
        raise NoBackward("its framework has no gradients")


def agreed_names(signatures: Sequence[Signature]) -> tuple[str, ...]:
    """For each position, the one name under which all `signatures` that take a tensor there take it."""
    names: dict[int, set[str]] = defaultdict(set)
    for signature in signatures:
        positional = takewhile(lambda parameter: parameter.passed in ("either", "by position"), signature)
        for position, parameter in enumerate(positional):
            if len(signatures) == 1 or parameter.takes in ("tensor", "tensors", "unknown"):
                names[position].add("input" if parameter.name == "self" else parameter.name)
    return tuple(min(names[n]) if len(names[n]) == 1 else "" for n in range(max(names, default=-1) + 1))


_PASSED: dict[Any, Any] = {
    inspect.Parameter.POSITIONAL_ONLY: "by position",
    inspect.Parameter.POSITIONAL_OR_KEYWORD: "either",
    inspect.Parameter.KEYWORD_ONLY: "by name",
    inspect.Parameter.VAR_POSITIONAL: "spread",
}


def _parameter(parameter: inspect.Parameter) -> Parameter:
    required = parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL
    return Parameter(parameter.name, _takes(parameter), required, _PASSED[parameter.kind])


def _takes(parameter: inspect.Parameter) -> Takes:
    annotation = "" if parameter.annotation is parameter.empty else str(parameter.annotation)
    if re.search("tensor|array", annotation, re.IGNORECASE):
        # A union such as `Tensor | list[Tensor]` takes what the table gives it.
        return "unknown" if re.search("list|sequence|tuple", annotation, re.IGNORECASE) else "tensor"
    if "dtype" in f"{parameter.name} {annotation}".lower():
        return "dtype"
    if "float" in annotation or isinstance(parameter.default, float):
        return "number"
    has_telling_default = parameter.default is not parameter.empty and parameter.default is not None
    return "other" if has_telling_default or re.search(r"\b(int|bool|str)\b", annotation) else "unknown"
