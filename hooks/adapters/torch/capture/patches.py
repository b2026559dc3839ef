"""Brings what no function mode sees to the recorder: modules, autograd functions, scripts and graphs."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch._C import _is_tracing
from torch.autograd.function import BackwardCFunction, Function, _SingleLevelFunction
from torch.utils.checkpoint import CheckpointFunction

from opscope.hooks.adapters.torch.capture.function_mode import sees
from opscope.hooks.adapters.torch.capture.graph_lines import map_lines, traced_site
from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.libraries import OWN_FOLDERS
from opscope.hooks.ops.op import TRACED_FUNCTION, Op
from opscope.hooks.recording.patch import Patch
from opscope.hooks.recording.recorder import Interceptor, running_recorder

_FAST_PATH = (
    "capture turns off the fused inference path of nn.MultiheadAttention and nn.TransformerEncoder, "
    "so their results may differ from a plain run's, most at padded positions"
)
_SCRIPTED = "ops inside TorchScript are not seen", "Run the Python module or function that it was made from"
_REPLAYED = "ops inside the replay of a CUDA graph are not seen", "Run the same code without the graph"
_ESCAPED = (
    "{0} is not seen as an op, nor is its backward: it was called by a name that was bound to {0}.apply "
    "before the capture. Call {0}.apply itself, or give the name to wrap_primitive"
)

_HAS_FAST_PATH = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer, torch.nn.TransformerEncoder)
_PLUMBING = (
    "torch.utils.checkpoint",
    "torch.nn.modules._functions.BackwardHook",
    "torch.nn.parallel.distributed",
)
_TRACED = "torch._functorch.autograd_function.AutogradFunctionApply"


@contextmanager
def applied() -> Iterator[None]:
    with _MODULE_CALL, _FUNCTION_APPLY, _NEW_CONTEXT, _SCRIPT_CALL, _GRAPH_REPLAY, _NODE_RUN:
        yield


def _watching_modules(call: Callable[..., Any]) -> Callable[..., Any]:
    interceptor = adapter("torch", Interceptor)

    @functools.wraps(call)
    def call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        recorder = None if torch.compiler.is_compiling() else running_recorder()
        if recorder is None or _is_tracing():
            return call(module, *args, **kwargs)
        if isinstance(module, _NOTEWORTHY) and recorder.sees_ops():
            if isinstance(module, torch.jit.ScriptModule):
                recorder.unseen(*_SCRIPTED)
            elif isinstance(module, torch.fx.GraphModule):
                map_lines(recorder, module)
            elif not module.training and torch.backends.mha.get_fastpath_enabled() and _needs_no_grad(module):
                recorder.note(_FAST_PATH)
        return recorder.call_module(interceptor, module, types.MethodType(call, module), args, kwargs)

    return call_module


def _needs_no_grad(module: torch.nn.Module) -> bool:
    return not (torch.is_grad_enabled() and any(each.requires_grad for each in module.parameters()))


def _watching_functions(apply: Any) -> Any:
    def call_function(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        function = apply.__get__(None, cls)
        recorder = running_recorder()
        path = f"{cls.__module__}.{cls.__qualname__}"
        if recorder is not None and cls is CheckpointFunction:
            args = (recorder.modules.pinned(args[0]), *args[1:])
        if recorder is None or path.startswith(_PLUMBING) or not sees(recorder):
            return function(*args, **kwargs)
        name = TRACED_FUNCTION if path.startswith(_TRACED) else cls.__name__
        op = Op(name, f"{path}.apply", "torch", "custom", shows_inside=True)
        return recorder.record(op, function, args, kwargs)

    return classmethod(call_function)


def _noting_escapes(start: Callable[..., None]) -> Callable[..., None]:
    def start_context(context: Any, /, *args: Any) -> None:
        start(context, *args)
        recorder, cls = running_recorder(), getattr(context, "_forward_cls", Function)
        came_through_us = sys._getframe(1).f_code.co_filename.startswith(OWN_FOLDERS)
        if recorder and not came_through_us and not cls.__module__.startswith("torch.") and sees(recorder):
            recorder.unseen(_ESCAPED.format(cls.__name__))

    return start_context


def _placing_nodes(run_node: Callable[..., Any]) -> Callable[..., Any]:
    """An exported program that was unflattened runs its graphs in an interpreter."""

    def run_at_its_line(interpreter: torch.fx.Interpreter, node: torch.fx.Node) -> Any:
        recorder = running_recorder()
        if recorder is None or not recorder.sees_ops() or "stack_trace" not in node.meta:
            return run_node(interpreter, node)
        with recorder.node(traced_site(node)):
            return run_node(interpreter, node)

    return run_at_its_line


def _noting(gap: tuple[str, str], call: Any) -> Callable[..., Any]:
    def call_unseen(program: Any, /, *args: Any, **kwargs: Any) -> Any:
        recorder = running_recorder()
        if recorder is not None and recorder.sees_ops():
            recorder.unseen(*gap)
        return call(program, *args, **kwargs)

    return call_unseen


_NOTEWORTHY = (*_HAS_FAST_PATH, torch.jit.ScriptModule, torch.fx.GraphModule)
_MODULE_CALL = Patch(torch.nn.Module, "_call_impl", _watching_modules)
_NEW_CONTEXT: AbstractContextManager[None] = nullcontext()
if isinstance(vars(Function)["apply"], classmethod):
    # `Function.apply` calls this one, so it also serves a name that was bound to that before the capture.
    FUNCTION_OWNER: type = _SingleLevelFunction
else:  # From PyTorch 2.14 on it is compiled, and such a name leads straight there.
    FUNCTION_OWNER = Function
    _NEW_CONTEXT = Patch(BackwardCFunction, "__init__", _noting_escapes)
_FUNCTION_APPLY = Patch(FUNCTION_OWNER, "apply", _watching_functions)
_SCRIPT_CALL = Patch(torch._C.ScriptFunction, "__call__", functools.partial(_noting, _SCRIPTED))
_GRAPH_REPLAY = Patch(torch.cuda.CUDAGraph, "replay", functools.partial(_noting, _REPLAYED))
_NODE_RUN = Patch(torch.fx.Interpreter, "run_node", _placing_nodes)
