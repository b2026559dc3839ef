"""Which of MindSpore's callables are ops, and what each is called."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from types import FunctionType, MethodDescriptorType
from typing import Any

import mindspore as ms
from mindspore import mint, ops
from mindspore.ops.auto_generate import pyboost_inner_prim

from opscope.hooks.ops.op import Op

# The last holds what `mint.nn`'s layers call, some of it under no public name.
_NAMESPACES = (
    *(mint.nn.functional, mint, mint.linalg, mint.special, mint.distributed),
    *(ops, ops.functional_overload),
)


def _any_of(words: str) -> Callable[[str], object]:
    return functools.cache(re.compile("|".join(words.split())).fullmatch)


# Decorators, questions about a tensor, and whatever runs the user's code, whose own ops are the ones to see.
_is_other_function = _any_of(r"""
    _.* .*_register constexpr add_flags (ms_)?kernel jit_.* get_.* is_(?!nonzero).* .*_group set_comm.*
    grad value_and_grad jac(fwd|rev) jet jvp vjp vmap linearize derivative
    shape rank size numel item print_ tensordump depend partial .*_object(_list)?
""")
_is_other_method = _any_of(r"""
    _.* .*hooks? is_.* set_.+ .*storage.* .*_cache .*_cpp offload.* requires_grad_ wait_pipeline
    (as)?numpy tolist item value get_bytes data_(ptr|sync) init_data assign_value to_dlpack
    dim ndimension numel nelement stride
""")
_is_other_primitive = _any_of(r"""
    Shape TensorShape Rank Size DType Is(Constant|Parameter|DimUnKnown|ShapeUnKnown)
    .*Enum TensorTo.* .*IndexInfo
    Depend Load UpdateState identity Generator Partial WhileLoop Scan ForiLoop Morph
    .*Hook.* InsertGradientOf .*Summary TensorDump DumpGradient Print Assert
""")
_is_scalar_module = _any_of(r".*\._(scalar|sequence)_ops .*\.arg_dtype_cast mindspore\.ops\.primitive")
_is_collective_module = _any_of(r".*\.comm_(ops|func) .*\.distributed")
_may_write = _any_of(r"""
    .*_ setitem itemset (.*_)?(assign|inplace|apply|adam|cache).* scatter_.* index_add embedding
    .*(batch|instance)_norm.*
""")

_SCAFFOLDING = ("mindspore.nn.wrap.", "mindspore.train.", "mindspore.common.recompute")
_OPERATORS = {
    **{name: name for name in ("add", "sub", "mul", "pow", "matmul")},
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
}
_DUNDERS = {
    **{f"__{side}{dunder}__": name for dunder, name in _OPERATORS.items() for side in ("", "r")},
    **{f"__i{dunder}__": f"{name}_" for dunder, name in _OPERATORS.items()},
    **{f"__{name}__": name for name in "eq ne lt le gt ge neg abs round getitem setitem".split()},  # noqa: SIM905
    "__invert__": "bitwise_not",
}


def functions() -> Iterator[tuple[Any, str, Op]]:
    """Each function and method that is an op, once, with an owner and the name that it has there.

    What stands under a public name is the op, even if a back end has put it there.
    """
    places: dict[FunctionType, list[tuple[Any, str]]] = {}
    for namespace in _NAMESPACES:
        for name, value in vars(namespace).items():
            if isinstance(value, FunctionType) and not _is_other_function(name):
                places.setdefault(value, []).append((namespace, name))
    for function, found in places.items():
        own_name = function.__name__.removesuffix("_view").removesuffix("_ext")
        namespace, name = min(found, key=lambda place: place[1] != own_name)
        yield namespace, name, _op(name, f"{namespace.__name__}.{name}", function.__module__)

    seen: set[Any] = set(places)
    for name in sorted(dir(ms.Tensor), key=lambda name: name in _DUNDERS):
        method = inspect.getattr_static(ms.Tensor, name)
        is_op = name in _DUNDERS or not _is_other_method(name)
        if is_op and isinstance(method, FunctionType | MethodDescriptorType) and method not in seen:
            seen.add(method)
            yield ms.Tensor, name, _op(_DUNDERS.get(name, name), f"mindspore.Tensor.{name}", "")


def primitive_classes() -> set[type]:
    """Classes whose `__call__` may run an op: `Primitive`, those that override it, and their twins in C."""
    classes = {cls for name, cls in vars(pyboost_inner_prim).items() if name.startswith("_Pyboost")}
    waiting = [ops.Primitive]
    while waiting:
        cls = waiting.pop()
        waiting += type.__subclasses__(cls)
        if isinstance(vars(cls).get("__call__"), FunctionType) and (
            cls is ops.Primitive or primitive_op(cls)
        ):
            classes.add(cls)
    return classes


@functools.lru_cache(maxsize=4096)
def primitive_op(cls: type) -> Op | None:
    """The op of a primitive's class, named as the function is that does the same. None if it is no op."""
    if _is_scalar_module(cls.__module__) or _is_other_primitive(cls.__name__):
        return None
    if not is_mindspores(cls):
        return custom_op(cls)
    name = re.sub(r"^_Pyboost|(Ext)?(View)?(Prim)?$", "", cls.__name__)
    name = (
        _function_names().get(name.lower())
        or re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", name).lower()
    )
    return _op(name, f"{cls.__module__}.{cls.__qualname__}", cls.__module__)


def custom_op(cls: type, name: str | None = None, *, shows_inside: bool = False) -> Op:
    function = f"{cls.__module__}.{cls.__qualname__}"
    return Op(name or cls.__name__, function, "mindspore", "custom", shows_inside=shows_inside)


def is_scaffolding(cell: Any) -> bool:
    """Whether `cell` only trains or recomputes a network. Paths begin inside it, as parameters' names do."""
    return type(cell).__module__.startswith(_SCAFFOLDING)


def is_mindspores(cls: type) -> bool:
    return cls.__module__.startswith("mindspore.")


@functools.cache
def _op(name: str, function: str, module: str) -> Op:
    if _is_collective_module(module or ""):
        return Op(name, function, "mindspore", "collective", may_write=True)
    return Op(name, function, "mindspore", may_write=bool(_may_write(name)))


@functools.cache
def _function_names() -> dict[str, str]:
    """By their spelling without underscores. Where `ops` has both `mat_mul` and `matmul`, the shorter."""
    names = (name for space in _NAMESPACES for name in vars(space) if name.islower())
    return {name.replace("_", ""): name for name in sorted(names, key=len, reverse=True)}
