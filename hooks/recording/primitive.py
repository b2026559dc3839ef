"""Records any callable as one op."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from opscope.hooks.ops.op import Op
from opscope.hooks.recording.recorder import running_recorder

P = ParamSpec("P")
R = TypeVar("R")


def wrap_primitive(
    fn: Callable[P, R], name: str | None = None, *, reference: Callable[..., Any] | None = None
) -> Callable[P, R]:
    """Gives a function that a capture records as the one op `name`, and that is otherwise just `fn`.

        fused = wrap_primitive(my_kernel, "Fused", reference=plain_version)

    The ops that `fn` calls are not recorded. `reference` takes the same arguments; an audit calls it in
    float64 to judge `fn`. `name` is `fn`'s own by default.
    """
    if not callable(fn):
        raise TypeError(f"wrap_primitive takes the function first and then its name, but got {fn!r} first")
    if reference is not None and not callable(reference):
        raise TypeError(f"the reference must be a function, not {reference!r}")
    own_name = getattr(fn, "__name__", type(fn).__name__)
    name = own_name if name is None else name
    if not isinstance(name, str) or not name:
        raise ValueError(f"an op's name must be a string that is not empty, not {name!r}")
    home = getattr(fn, "__module__", None) or type(fn).__module__
    op = Op(name, f"{home}.{getattr(fn, '__qualname__', own_name)}", None, "custom", reference=reference)

    @functools.wraps(fn, updated=())
    def primitive(*args: P.args, **kwargs: P.kwargs) -> R:
        return _call(op, fn, args, kwargs)  # type: ignore[no-any-return]

    return primitive


def _call(op: Op, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Apart from the wrapper, which is pickled by value, so that it finds the receiver's recorder."""
    recorder = running_recorder()
    return fn(*args, **kwargs) if recorder is None else recorder.call(op, fn, args, kwargs)
