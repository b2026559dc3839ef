"""Every private name of PyTorch's compiler that opscope leans on. Importing this does not import it.

They are known for PyTorch 2.13 and 2.14. `missing()` says whether another version lacks any.
"""

from __future__ import annotations

import copy
import functools
import gc
import inspect
import os
import pkgutil
import random
import re
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from types import CellType, FrameType
from typing import Any, NamedTuple, NoReturn
from unittest import mock

import torch
from torch import fx

from opscope.hooks.recording.patch import AttributePatch, PatchSet

_C: Any = torch._C
DYNAMO = "torch._dynamo"
CONFIGS = ("torch._dynamo.config", "torch._functorch.config", "torch._inductor.config")
_SWITCH = "torch._dynamo.eval_frame:_maybe_set_eval_frame"
_STANCE = "torch._dynamo.eval_frame:_callback_from_stance"
_BACKEND_CALL = "torch._dynamo.output_graph:OutputGraph.call_user_compiler"
_FRAME_COMPILER = "torch._dynamo.convert_frame:_compile"
_NEEDED = (
    *(_SWITCH, _STANCE, _BACKEND_CALL, _FRAME_COMPILER),
    "torch._dynamo.eval_frame:innermost_backend",
    "torch._dynamo.eval_frame:set_code_exec_strategy",
    "torch._dynamo.types:FrameExecStrategy",
    "torch._guards:CompileContext.try_get",
    "torch._C._autograd:_enable_profiler_legacy",
    "torch._C._autograd:_enable_record_function",
)
_TRANSFORMS = ("torch._functorch", "torch._C._functorch", "torch.autograd")
_COMPILED_GLOBAL = re.compile("__compiled_fn_")
_LOCAL_OR_GLOBAL = re.compile(r"^[lg]_(\w+)_$")
_MEMBER = re.compile(r"_(?:modules|parameters|buffers)_")
_GRAPHS_MARK = "do not trace Dynamo-compiled graph"
_KERNEL = re.compile(r"^(\w+) = async_compile\.\w+\(", re.MULTILINE)
_FIXED_SIZES = {"assume_static_by_default": True, "automatic_dynamic_shapes": False, "specialize_float": True}
_NO_FRAME = torch._guards.CompileId(frame_id=-1, frame_compile_id=0)

NO_CACHES = {
    "torch._inductor.config.fx_graph_cache": False,
    "torch._functorch.config.enable_autograd_cache": False,
}
NO_REMOTE_CACHES = {
    "torch._inductor.config.fx_graph_remote_cache": False,
    "torch._functorch.config.enable_remote_autograd_cache": False,
}
REMEDIES: tuple[tuple[str, Any, tuple[str, ...]], ...] = (
    # A setting, its safer value, and the stages that it bears on.
    ("torch._functorch.config.enable_autograd_cache", False, ("cache",)),
    ("torch._inductor.config.fx_graph_cache", False, ("cache",)),
    ("torch._functorch.config.activation_memory_budget", 1.0, ("partitioner", "inductor")),
    ("torch._dynamo.config.specialize_float", True, ("aot_autograd", "decomposition", "inductor")),
    ("torch._functorch.config.view_replay_for_aliased_outputs", False, ("aot_autograd",)),
    ("torch._functorch.config.cse", False, ("partitioner", "inductor")),
    ("torch._inductor.config.pattern_matcher", False, ("inductor",)),
    ("torch._inductor.config.joint_graph_constant_folding", False, ("inductor",)),
    ("torch._inductor.config.emulate_precision_casts", True, ("inductor",)),
    ("torch._inductor.config.layout_optimization", False, ("inductor",)),
    ("torch._inductor.config.max_fusion_size", 1, ("inductor",)),
    ("torch._inductor.config.cpp.simdlen", 1, ("inductor",)),
)


class Backend(NamedTuple):
    """What the user gave `torch.compile`."""

    name: str
    function: Any
    """A name that PyTorch knows, or the user's callable."""
    options: Mapping[str, Any]


@functools.cache
def missing(names: tuple[str, ...] = _NEEDED) -> list[str]:
    return [name.replace(":", ".") for name in names if not _exists(name)]


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


# Where Dynamo is entered.


def _patch(name: str, replace: Callable[[Any], Any]) -> AttributePatch:
    module, _, path = name.partition(":")
    owner, _, attribute = path.rpartition(".")
    return AttributePatch(pkgutil.resolve_name(f"{module}:{owner}"), attribute, replace)


def patch_switch(observe: Callable[[FrameType, Any], None]) -> PatchSet | None:
    """Calls `observe(frame, compiler)` as a compiled or a disabled function starts, and again as it ends.

    `frame` is its wrapper, and `compiler` what that switches to, or None. The compiler is off meanwhile.
    """
    if missing((_SWITCH, _STANCE)):
        return None
    disabled = torch.compiler.disable(lambda: None).__code__
    # From 2.14, a disabled function does not switch to None: neither at its start, nor back at its end.
    skips_none = "callback" in disabled.co_varnames

    def has_no_end(frame: FrameType) -> bool:
        return skips_none and frame.f_code is disabled and frame.f_locals["prior"] is None

    def switch(original: Callable[[Any], Any], compiler: Any) -> Any:
        if not has_no_end(frame := sys._getframe(1)):
            observe(frame, compiler)
        return original(compiler)

    def choose(original: Callable[[Any], Any], compiler: Any) -> Any:
        chosen, frame = original(compiler), sys._getframe(1)
        if skips_none and chosen is None and frame.f_code is disabled and not has_no_end(frame):
            observe(frame, None)
        return chosen

    return PatchSet(
        lambda: [
            _patch(_SWITCH, lambda original: functools.partial(switch, original)),
            _patch(_STANCE, lambda original: functools.partial(choose, original)),
        ]
    )


def patch_backend_call(replace: Callable[[Any], Any]) -> PatchSet:
    """Of the method that hands a traced graph to the backend: `(self, graph, example_inputs)`."""
    return PatchSet(lambda: [_patch(_BACKEND_CALL, replace)])


def patch_frame_compiler(replace: Callable[[Any], Any]) -> PatchSet:
    return PatchSet(lambda: [_patch(_FRAME_COMPILER, replace)])


def never_compile(function: Callable[..., Any]) -> None:
    """Keeps Dynamo from a function and its callees. Autograd may call it inside a compiled one."""
    types = sys.modules["torch._dynamo.types"]
    strategy = types.FrameExecStrategy(types.FrameAction.SKIP, types.FrameAction.SKIP)
    sys.modules["torch._dynamo.eval_frame"].set_code_exec_strategy(function.__code__, strategy)


def keep_from_dynamo(function: Callable[..., Any]) -> None:
    """As `never_compile`, and nothing if Dynamo has not been imported or is of an unknown version."""
    if DYNAMO in sys.modules and not missing():
        never_compile(function)


class CompiledFunction(functools.partial[Any]):
    """Its `args` are what `torch.compile` wraps a function with, and the function."""


def compiled_call_in(frame: FrameType) -> tuple[str, Callable[..., Any], Any, Any] | None:
    """If `frame` is a compiled function's wrapper: its name, a callable like it, its args and its kwargs."""
    names = frame.f_locals
    if not {"self", "fn", "args", "kwargs"} <= names.keys():
        return None
    function = names["fn"]
    name = getattr(function, "__name__", type(function).__name__)
    if name == "_call_impl":  # After `Module.compile`.
        return type(function.__self__).__name__, function.__self__, names["args"], names["kwargs"]
    return name, CompiledFunction(_call_compiled, names["self"], function), names["args"], names["kwargs"]


def compiled_result_in(frame: FrameType) -> Any:
    """What that wrapper is about to return. None if it raised, or keeps no name for it."""
    return frame.f_locals.get("result")


def _call_compiled(context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return context(function)(*args, **kwargs)


def is_compiling() -> bool:
    return torch._guards.CompileContext.try_get() is not None


def compiles_autograd() -> bool:
    return bool(torch._dynamo.config.compiled_autograd)


def compiled_graph_in(frame: FrameType) -> tuple[str, CellType] | None:
    """If `frame` is about to call a compiled graph: the graph's id, and the cell that holds its code."""
    if getattr(frame.f_locals.get("self"), "msg", None) != _GRAPHS_MARK:
        return None
    caller = compiled_frame_above(frame)
    for name in filter(_COMPILED_GLOBAL.match, caller.f_code.co_names):
        wrapper = getattr(caller.f_globals[name], "forward", caller.f_globals[name])  # It may be a module.
        cell = wrapper.__closure__[frame.f_code.co_freevars.index("fn")]
        if cell.cell_contents is frame.f_locals["fn"]:
            return name, cell
    return None


def compiled_frame_above(frame: FrameType) -> FrameType:
    """The innermost frame whose code Dynamo has rewritten to call a graph, or else the outermost."""
    while frame.f_back and not any(map(_COMPILED_GLOBAL.match, frame.f_code.co_names)):
        frame = frame.f_back
    return frame


def graph_id(module: fx.GraphModule) -> str | None:
    name: str | None = vars(module).get("meta", {}).get("backend_id")
    return name


def find_graph(name: str) -> fx.GraphModule | None:
    """A graph that was compiled earlier, as its backend has left it."""
    graphs = (each for each in gc.get_objects() if issubclass(type(each), fx.GraphModule))
    return next((graph for graph in graphs if graph_id(graph) == name), None)


def backend_of(compiler: Any) -> Backend:
    """From the argument of the switch, or from what a graph is handed to."""
    wrapper = sys.modules["torch._dynamo.eval_frame"].innermost_backend(compiler)
    if isinstance(wrapper, torch._TorchCompileInductorWrapper):
        return Backend("inductor", "inductor", {"options": wrapper.config} if wrapper.config else {})
    if not isinstance(wrapper, torch._TorchCompileWrapper):
        return Backend(getattr(wrapper, "__name__", type(wrapper).__name__), wrapper, {})
    is_own = wrapper.compiler_name in torch._dynamo.list_backends(exclude_tags=())
    is_own = is_own and getattr(wrapper.compiler_fn, "__module__", "").startswith(("torch.", "functools"))
    function = wrapper.compiler_name if is_own else wrapper.compiler_fn
    return Backend(wrapper.compiler_name, function, wrapper.kwargs)


def source_name(node: fx.Node) -> str:
    """As the program calls it: `self.fc.weight` for Dynamo's `l_self_modules_fc_parameters_weight_`."""
    return _MEMBER.sub(".", _LOCAL_OR_GLOBAL.sub(r"\1", node.name))


def is_float_argument(node: fx.Node) -> bool:
    """Whether a placeholder is a Python float, which Dynamo passes as a tensor."""
    example = node.meta.get("example_value")
    passed_as_tensor = getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", None)
    if passed_as_tensor is None:  # Dynamo drops that mark once the graph is compiled.
        passed_as_tensor = bool(node.users) and all(user.target == "item" for user in node.users)
    return bool(passed_as_tensor) and getattr(example, "dtype", None) is torch.float64


def is_transform(node: fx.Node) -> bool:
    """Whether it is a step of `torch.func` or of autograd, which must be given the very tensors."""
    return (getattr(node.target, "__module__", None) or "").startswith(_TRANSFORMS)


@contextmanager
def leaving_transforms() -> Iterator[None]:
    """A graph that raises does not reach the nodes that end its `torch.func` transforms."""
    depth = _C._functorch.get_dynamic_layer_stack_depth()
    allows_hooks = _C._autograd._saved_tensors_hooks_is_enabled()
    try:
        yield
    finally:
        _C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)
        if allows_hooks:
            _C._autograd._saved_tensors_hooks_enable()


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor inside the wrappers of `torch.func`, which have no memory."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


@contextmanager
def elements_of(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """For changing a tensor behind the back of autograd and of `torch.func`."""
    with _C._DisableFuncTorch():
        yield unwrapped(tensor).data


# Compiling again.


def changed_settings() -> dict[str, Any]:
    """The compiler's settings that are not at their defaults, by their full names."""
    changed = {}
    for module in filter(None, map(sys.modules.get, CONFIGS)):
        touched = module._get_dict(getattr(module, "_save_config_ignore", []), skip_default=True)
        for name, value in touched.items():
            if value != module._config[name].default:
                changed[f"{module.__name__}.{name}"] = value
    return changed


def setting(name: str) -> Any:
    """Raises AttributeError if this version has none of that name."""
    return pkgutil.resolve_name(name)


@contextmanager
def compiling_apart(settings: Mapping[str, Any]) -> Iterator[list[str]]:
    """Inside it, graphs compile with `settings`, and with caches that start empty. Gives their kernels."""
    from torch._inductor.graph import GraphLowering
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    kernels: list[str] = []
    folder = os.path.join(default_cache_dir(), "opscope")
    with ExitStack() as stack:
        for module in map(pkgutil.resolve_name, CONFIGS):
            prefix = f"{module.__name__}."
            chosen = {**settings, **NO_REMOTE_CACHES}.items()
            own = {name.removeprefix(prefix): value for name, value in chosen if name.startswith(prefix)}
            stack.enter_context(module.patch(own))
        stack.enter_context(setting("torch.compiler.config").patch(cache_key_tag=uuid.uuid4().hex))
        stack.enter_context(mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=folder))
        stack.enter_context(
            mock.patch.object(
                GraphLowering, "save_output_code", lambda code: kernels.extend(_KERNEL.findall(code))
            )
        )
        stack.enter_context(torch.compiler.set_stance("default"))
        stack.enter_context(_unremembered())
        yield kernels


@contextmanager
def _unremembered() -> Iterator[None]:
    """Dynamo counts its compilations, and carries over from one to the next which floats to specialise."""
    from torch._dynamo.symbolic_convert import TensorifyState

    counters = torch._dynamo.utils.counters
    with (
        mock.patch.dict(counters, copy.deepcopy(counters)),
        mock.patch.object(TensorifyState, "force_specializations", set()),
    ):
        yield


class _Traced(BaseException):
    """Ends a trace as soon as it has its graph. Dynamo would wrap an `Exception`."""


def traced_again(frame: FrameType) -> tuple[fx.GraphModule, list[Any]] | None:
    """The graph and its inputs, with fixed sizes, that Dynamo makes now of a frame that it has rewritten.

    None if there is no graph, or if it takes numbers from Python's `random`, which would be other ones.
    """
    from torch._dynamo import convert_frame, exc, utils
    from torch._dynamo.symbolic_convert import InstructionTranslator

    def take(graph: fx.GraphModule, inputs: list[Any]) -> NoReturn:
        raise _Traced(None if InstructionTranslator.current_tx().output.random_calls else (graph, inputs))

    code = utils.orig_code_map[frame.f_code].replace()
    named, *starred = inspect.getargs(code)
    values = {name: frame.f_locals[name] for name in (*named, *filter(None, starred), *code.co_freevars)}
    closure: Any = tuple(CellType(values[name]) for name in code.co_freevars)
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.enter_context(convert_frame.compile_lock)
        stack.enter_context(_unremembered())
        stack.enter_context(torch._dynamo.config.patch(_FIXED_SIZES))
        stack.enter_context(utils.get_metrics_context())
        stack.enter_context(torch._guards.compile_context(torch._guards.CompileContext(_NO_FRAME)))
        stack.enter_context(suppress(exc.SkipFrame))
        try:
            scopes = dict(frame.f_globals), values, frame.f_builtins
            convert_frame.compile_frame(code, *scopes, closure, take, False, set(), frame_state={})
        except _Traced as done:
            traced: tuple[fx.GraphModule, list[Any]] | None = done.args[0]
            return traced
    return None


def break_of(graph: fx.GraphModule) -> tuple[tuple[str, int | None], ...]:
    """The stack at the graph break that ended a graph. Empty if its function returned."""
    reason = vars(graph).get("compile_subgraph_reason")
    stack = reason.user_stack if reason and reason.graph_break else ()
    return tuple((each.filename, each.lineno) for each in stack)


def has_function_modes() -> bool:
    return bool(_C._len_torch_function_stack())


@contextmanager
def outside_modes() -> Iterator[None]:
    """Leaves the recorder's own state, in which a search starts: no function mode, and subclasses work."""
    modes = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    state = _C._get_torch_function_state()
    _C._set_torch_function_state(_C._TorchFunctionState.ENABLED)
    try:
        with torch.autograd.set_multithreading_enabled(
            False
        ):  # A device's own thread may be the one waiting.
            yield
    finally:
        _C._set_torch_function_state(state)
        for mode in reversed(modes):
            _C._push_on_torch_function_stack(mode)


def stage_backend(stage: str) -> Any:
    """A backend that takes a graph through Inductor's pipeline up to `stage`, and runs what it has then."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._dynamo.backends.debugging import boxed_nop
    from torch._functorch.partitioners import min_cut_rematerialization_partition
    from torch._inductor.decomposition import select_decomp_table

    if stage == "dynamo":
        return "eager"
    parts: dict[str, Any] = {"fw_compiler": boxed_nop, "keep_inference_input_mutations": True}
    if stage != "aot_autograd":
        parts["decompositions"] = select_decomp_table()
    if stage == "partitioner":
        parts["partition_fn"] = min_cut_rematerialization_partition
    return aot_autograd(**parts)


# Ops that run eagerly inside a compiled function.


def start_op_log() -> bool:
    """Starts logging this thread's ops, which changes nothing of how they run. False under a profiler."""
    if _C._autograd._profiler_enabled():
        return False
    profiler = _C._profiler
    off = (False,) * 5
    config = profiler.ProfilerConfig(profiler.ProfilerState.CPU, *off, profiler._ExperimentalConfig())
    _C._autograd._enable_profiler_legacy(config)
    return True


def set_op_log(on: bool) -> None:
    _C._autograd._enable_record_function(on)


def finish_op_log() -> Iterator[str]:
    """The ATen ops that were logged, without those that ran inside another or in the autograd engine."""
    set_op_log(True)
    return _outermost_ops(_C._autograd._disable_profiler_legacy())


def _outermost_ops(threads: list[list[Any]]) -> Iterator[str]:
    for events in threads:
        running: dict[int, bool] = {}
        for event in events:
            if event.kind() == "pop":
                running.pop(event.handle(), None)
            elif event.kind() == "push":
                name = event.name()
                if name.startswith("aten::") and not any(running.values()):
                    yield name.removeprefix("aten::")
                running[event.handle()] = name.startswith(("aten::", "autograd::engine"))
