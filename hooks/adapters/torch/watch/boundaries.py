"""Sees where a step's parts end: each backward pass, a gradient scaler's step and an optimizer's.

These hooks stay in place inside compiled code. Dynamo breaks its graph at all three places anyway.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from opscope.hooks.adapters.torch.capture.function_mode import drop_mode, put_lowest
from opscope.hooks.adapters.torch.compiled import internals
from opscope.hooks.adapters.torch.watch.calls import Calls
from opscope.hooks.adapters.torch.watch.contents import tensors_in
from opscope.hooks.adapters.torch.watch.scope import Scope
from opscope.hooks.adapters.torch.watch.steps import Steps
from opscope.hooks.frameworks.training import Listener
from opscope.hooks.import_watch import when_imported
from opscope.hooks.recording.forward import describe_error
from opscope.hooks.recording.patch import Patch
from opscope.hooks.recording.recorder import own_recorder

_STEP_IN_BACKWARD = (
    "an optimizer steps inside the backward pass, so its gradients are not checked",
    "Step after the backward pass while you look for a fault",
)
_OTHER_THREAD = "an optimizer stepped on another thread, which is not watched", "Enter the watch there"


class Boundaries:
    def __init__(self, listener: Listener, scope: Scope, calls: Calls, steps: Steps) -> None:
        self._listener, self._scope, self._calls, self._steps = listener, scope, calls, steps
        self._updating: list[bool] = []
        """For each optimizer's step that is running, the outermost first: whether it lifted the mode."""
        self._is_checked = False
        """Whether the next update has been checked, as a gradient scaler began its step."""

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(Patch(torch.autograd, "_engine_run_backward", self._watching_backward))
            backward = torch.autograd._engine_run_backward  # type: ignore[attr-defined]
            stack.callback(when_imported(internals.DYNAMO, lambda: internals.keep_from_dynamo(backward)))
            stack.enter_context(Patch(torch.amp.GradScaler, "step", self._watching_scaler))
            stack.callback(register_optimizer_step_pre_hook(_never_traced(self._before_step)).remove)
            stack.callback(register_optimizer_step_post_hook(_never_traced(self._after_step)).remove)
            yield

    def recover(self) -> None:
        """The program has gone on after an optimizer's step that raised, and left the mode lifted."""
        if any(self._updating):
            put_lowest(self._scope.mode)
        self._updating.clear()

    def _watching_backward(self, run_backward: Callable[..., Any]) -> Callable[..., Any]:
        def backward(roots: Any, gradients: Any, *options: Any, **named: Any) -> Any:
            if not (named.get("accumulate_grad") and self._scope.follows() and (losses := tensors_in(roots))):
                return run_backward(roots, gradients, *options, **named)
            self.recover()
            with self._scope:
                call = self._scope.hiding or self._calls.begin_backward(roots, gradients, *options)
                result = run_backward(roots, gradients, *options, **named)
                if call.passes is not None:
                    call.passes += 1
                self._is_checked = False
                site = self._calls.site() if self._scope.hiding else call.site
                self._attempt(self._steps.passed, call, losses, site)
            return result

        return backward

    def _watching_scaler(self, step: Callable[..., Any]) -> Callable[..., Any]:
        check = _never_traced(self._before_scaled_step)

        @functools.wraps(step)
        def scaled_step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            check(scaler, optimizer)
            return step(scaler, optimizer, *args, **kwargs)

        return scaled_step

    def _before_scaled_step(self, scaler: Any, optimizer: Any) -> None:
        """The scaler may never call the optimizer."""
        if scaler.is_enabled() and scaler._scale is not None and self._scope.follows():
            self._check(optimizer, scaler._scale)
            self._is_checked = True

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if not self._scope.follows():
            self._note_gap()
            return None
        closure = next(filter(callable, (*args[1:], kwargs.get("closure"))), None)
        is_outermost = not self._updating
        if is_outermost and not (closure or self._is_checked):
            self._check(optimizer)
        self._updating.append(drop_mode(self._scope.mode))
        if not (closure and is_outermost):
            return None
        checking = _never_traced(functools.partial(self._check_after, closure, optimizer))
        args = tuple(checking if each is closure else each for each in args)
        return args, {key: checking if each is closure else each for key, each in kwargs.items()}

    def _check_after(self, closure: Callable[[], Any], optimizer: Any) -> Any:
        """A closure makes the gradients inside the step, and perhaps many times."""
        updating = self._updating[:]
        self.recover()
        result = closure()
        self._check(optimizer)
        drop_mode(self._scope.mode)
        self._updating = updating
        return result

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._updating and self._scope.follows():
            had_mode, self._is_checked = self._updating.pop(), False
            if not self._updating:
                self._steps.updated(optimizer, self._calls.site())
            if had_mode:
                put_lowest(self._scope.mode)

    def _check(self, optimizer: Any, scale: torch.Tensor | None = None) -> None:
        with self._scope:
            self._attempt(self._steps.check, optimizer, self._calls.site(), scale)

    def _attempt(self, measure: Callable[..., None], *args: Any) -> None:
        """A tensor that can't be measured must not end a long run."""
        try:
            measure(*args)
        except Exception as error:
            cause = describe_error(error).partition("\n")[0]
            self._listener.unseen(f"a step could not be checked ({cause})", "")

    def _note_gap(self) -> None:
        if self._scope.is_aside or own_recorder():
            return
        if torch._C._current_graph_task_id() >= 0:
            self._listener.unseen(*_STEP_IN_BACKWARD)
        elif not self._scope.on_own_thread():
            self._listener.unseen(*_OTHER_THREAD)


def _never_traced(method: Callable[..., Any]) -> Callable[..., Any]:
    """It imports Dynamo on its first call, as making an optimizer has done by then."""
    return _disable_dynamo(lambda *args: method(*args))
