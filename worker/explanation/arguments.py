"""Changes to what a call passes: each argument given a plainer value, or left out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from opscope.hooks.frameworks.caller import Caller
from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.ops.arguments import TensorSlot, leaves
from opscope.hooks.ops.call import OpCall
from opscope.worker.explanation.changes import Change, first_of

_LEFT_OUT: Any = object()


def arguments(call: OpCall, function: Callable[..., Any]) -> Iterator[Change]:
    args, kwargs = call.template
    names = _positional_names(call, function)
    for key, value in (*enumerate(args), *kwargs.items()):
        name = key if isinstance(key, str) else names.get(key, f"argument {key}")
        if value is not None and key != "out" and not name.startswith("_"):
            yield from first_of(_changes_to(call, key, name, value))


def returning(call: OpCall) -> Iterator[Change]:
    """For a built-in op that writes its results to an input."""
    if call.template[1].get("out") is not None:
        yield Change("out is left out", replace(_with(call, "out", _LEFT_OUT), changes=()))
    elif call.function.endswith("_") and not call.function.endswith("__"):
        plain = replace(call, op=call.op.removesuffix("_"), function=call.function[:-1], changes=())
        yield Change(f"it is not in place ({plain.op})", plain)


def _changes_to(call: OpCall, key: int | str, name: str, value: Any) -> Iterator[Change]:
    if isinstance(value, TensorSlot):
        if key != 0:
            yield Change(f"input {value.index} is left out", _with(call, key, None))
        return
    for other in _plainer(value):
        if other != value:
            yield Change(f"{name} is {other!r} instead of {value!r}", _with(call, key, other))
    has_tensors = any(isinstance(leaf, TensorSlot) for leaf in leaves(value))
    is_last = isinstance(key, str) or key == len(call.template[0]) - 1
    if is_last and not has_tensors and not isinstance(value, bool):
        yield Change(f"{name} is left out", _with(call, key, _LEFT_OUT))


def _plainer(value: Any) -> list[Any]:
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [1, 0]
    if isinstance(value, float):
        return [1.0]
    if isinstance(value, tuple | list) and {*map(type, value)} == {int}:
        return [type(value)([each] * len(value)) for each in (1, 0)]
    return []


def _with(call: OpCall, key: int | str, value: Any) -> OpCall:
    args, kwargs = call.template
    given = {
        k: each
        for k, each in {**dict(enumerate(args)), **kwargs, key: value}.items()
        if each is not _LEFT_OUT
    }
    positional = tuple(each for k, each in given.items() if isinstance(k, int))
    return replace(call, template=(positional, {k: each for k, each in given.items() if isinstance(k, str)}))


def _positional_names(call: OpCall, function: Callable[..., Any]) -> dict[int, str]:
    """Those on which all the overloads agree that could take this call."""
    args = call.template[0]
    names: dict[int, set[str]] = {position: set() for position in range(len(args))}
    for signature in adapter(call.framework, Caller).signatures(call.function, function):
        positional = [each for each in signature if each.passed in ("either", "by position")]
        fits = len(positional) >= len(args) and all(
            parameter.takes in ("unknown", "tensor") or not isinstance(value, TensorSlot)
            for parameter, value in zip(positional, args, strict=False)
        )
        for position in names if fits else ():
            names[position].add(positional[position].name)
    return {position: min(found) for position, found in names.items() if len(found) == 1}
