"""What is special about each PyTorch function: its name, what it writes to, and whether it is an op at all.

Nothing here is an allow-list: a function with no row is an op that goes by its own name.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any, NamedTuple

import torch

from opscope.hooks.ops.op import Op

Arguments = tuple[tuple[int, str], ...]
"""Some of a function's parameters, each by position and by name."""


class Role(enum.Enum):
    PASSIVE = "makes and changes no tensor, or only keeps books"
    COMPOSITE = "is written in Python, and its own ops are recorded instead"
    BACKWARD = "runs a backward pass"
    GRADIENT = "reads `.grad`"


class Ops(NamedTuple):
    plain: Op
    in_place: Op
    """For a call with `out=` or `inplace=True`."""
    transfers: bool
    """Whether it may return while a device is still writing its result to the host."""


_PASSIVE = frozenset(
    """__array__ __array_wrap__ __bool__ __complex__ __contains__ __deepcopy__ __delete__ __dir__
    __dlpack__ __dlpack_device__ __float__ __format__ __hash__ __index__ __int__ __len__
    __reduce_ex__ __repr__ __set__ __setstate__ _has_compatible_shallow_copy_type _is_view
    _set_grad_enabled _typed_storage allclose data_ptr detach_ device dim dim_order element_size
    equal get_device has_names is_complex is_conj is_contiguous is_floating_point is_inference
    is_neg is_nonzero is_pinned is_same_size is_shared is_signed item ndimension nelement numel
    numpy record_stream register_hook register_post_accumulate_grad_hook requires_grad_ result_type
    retain_grad share_memory_ size storage storage_offset storage_type stride tolist untyped_storage
    """.split()  # noqa: SIM905
)
_COMPOSITE = frozenset(
    """gaussian_nll_loss gumbel_softmax lobpcg local_response_norm lp_pool1d lp_pool2d lp_pool3d
    multi_head_attention_forward normalize pca_lowrank softmin softsign svd_lowrank tanhshrink
    triplet_margin_with_distance_loss""".split()  # noqa: SIM905
)
_VIEWS = frozenset(
    """bfloat16 contiguous detach expand expand_as flatten float getitem half permute reshape reshape_as
    squeeze t to transpose type_as unflatten unsqueeze view view_as""".split()  # noqa: SIM905
)
_TRANSFERS = frozenset({"to", "type", "copy_", "_to_copy", "_foreach_copy_"})
_VIEW_PROPERTIES = frozenset({"T", "H", "mT", "mH", "real", "imag"})
_OPERATORS = {
    **{name: name for name in ("add", "sub", "mul", "div", "pow", "matmul")},
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
_DUNDERS = {
    **{f"__{side}{operator}__": name for operator, name in _OPERATORS.items() for side in ("", "r")},
    **{f"__i{operator}__": f"{name}_" for operator, name in _OPERATORS.items()},
    "__invert__": "bitwise_not",
    "__pos__": "positive",
    "__reversed__": "flip",
}

_STATISTICS = ("running_mean", "running_var")
_UNDECLARED: dict[str, tuple[tuple[str, ...], int, int, tuple[int, str] | None]] = {
    # Writes that no schema admits: the parameters, the first one's position in `torch.nn.functional` and
    # elsewhere, and the argument that switches the writes on.
    "batch_norm": (_STATISTICS, 1, 3, (5, "training")),
    "native_batch_norm": (_STATISTICS, 3, 3, (5, "training")),
    "instance_norm": (_STATISTICS, 1, 3, (5, "use_input_stats")),
    "batch_norm_update_stats": (_STATISTICS, 1, 1, None),
    "batch_norm_gather_stats": (_STATISTICS, 3, 3, None),
    "batch_norm_gather_stats_with_counts": (_STATISTICS, 3, 3, None),
    "embedding": (("weight",), 1, -1, (3, "max_norm")),
    "embedding_bag": (("weight",), 1, -1, (3, "max_norm")),
}
_DEFAULTS = {"use_input_stats": True}
_NAMESPACES = ("nn.functional", "linalg", "special", "fft", "nn.init", "", "sparse", "nested", "_C._nn")
_FUNCTIONS = (FunctionType, BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)
_OWN_LIBRARIES = ("aten", "prims", "quantized")
_PASSIVE_LIBRARIES = ("profiler", "prim")


def classify(function: Any) -> Role | Ops:
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return _classify_registered(function)
    if isinstance(wrapped := getattr(function, "__wrapped__", None), MethodDescriptorType):
        function = wrapped  # A porting module wraps methods such as `Tensor.to`, to change their device.
    own_name = getattr(function, "__name__", type(function).__name__)
    if own_name == "__get__":
        name = getattr(function.__self__, "__name__", "")
        if name in _VIEW_PROPERTIES:
            return _ops(Op(name, f"torch.Tensor.{name}", "torch", views=True))
        return Role.GRADIENT if name == "grad" else Role.PASSIVE
    if function in (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad):
        return Role.BACKWARD
    home = getattr(function, "__module__", None) or "torch"
    if vars(torch.nn.init).get(own_name) is function:  # Transformers swaps these for guards round them.
        home = "torch.nn.init"
    if own_name in _PASSIVE or own_name.startswith("sym_"):
        return Role.PASSIVE
    if home == "torch.distributed.distributed_c10d":
        # The others are recorded in the dispatcher, which does not know that this one will be waited for.
        receive = Op(own_name, "torch.distributed.recv", "torch", "collective", _picking(((0, "tensor"),)))
        return _ops(receive) if own_name == "recv" else Role.PASSIVE
    if home.partition(".")[0] != "torch":
        return _ops(Op(own_name, f"{home}.{own_name}", "torch", "custom"))
    if own_name in _COMPOSITE and hasattr(function, "__code__"):
        return Role.COMPOSITE
    if isinstance(function, MethodDescriptorType):
        home = "torch.Tensor"
    paths = _public_paths().get(function) or [f"{home}.{own_name}"]
    path = min(paths, key=lambda each: each.rpartition(".")[2] != own_name.lstrip("_"))
    name = path.rpartition(".")[2]
    name = _DUNDERS.get(name) or (name.strip("_") if name.startswith("__") else name)
    return _ops(Op(name, path, "torch", writes=_writes(name, path), views=name in _VIEWS))


def _classify_registered(function: Any) -> Role | Ops:
    packet = getattr(function, "overloadpacket", function)
    library, _, name = packet._qualified_op_name.partition("::")
    if library in _PASSIVE_LIBRARIES or "c10d" in library:
        return Role.PASSIVE
    kind = "builtin" if library in _OWN_LIBRARIES else "custom"
    overloads = (
        [function] if packet is not function else [getattr(packet, each) for each in packet.overloads()]
    )
    written = _written_by_schema(overloads, keywords=True)
    writes = _picking(written) if written else _writes(name, "") if library == "aten" else None
    return _ops(Op(name, f"torch.ops.{function}", "torch", kind, writes))


def _ops(op: Op) -> Ops:
    def writes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
        yield from op.writes(args, kwargs) if op.writes else ()
        yield from _tensors(args[0] if kwargs.get("inplace") and args else kwargs.get("out"))

    return Ops(op, dataclasses.replace(op, writes=writes, views=False), op.name in _TRANSFERS)


def _writes(name: str, path: str) -> Callable[[tuple[Any, ...], dict[str, Any]], Iterator[Any]] | None:
    if name in _UNDECLARED:
        names, functional_start, start, switch = _UNDECLARED[name]
        start = functional_start if path.startswith("torch.nn.functional") else start
        return _picking(tuple(enumerate(names, start)), switch) if start >= 0 else None
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if hasattr(packet, "overloads") else []  # type: ignore[union-attr]
    written = _written_by_schema(overloads, keywords=False)
    if name.endswith("_") or name == "setitem":
        written += ((0, "input"), (0, "tensor"))
    return _picking(written) if written else None


def _written_by_schema(overloads: list[Any], keywords: bool) -> Arguments:
    written = {
        (position, parameter.name): None
        for overload in overloads
        for position, parameter in enumerate(overload._schema.arguments)
        if parameter.alias_info is not None and parameter.alias_info.is_write
        if "Tensor" in str(parameter.type) and (keywords or not parameter.kwarg_only)
        # The packets also hold TorchScript's operations on lists, such as a `sort` in place.
        if torch._C._dispatch_has_kernel(overload.name())
    }
    return tuple(written)


def _picking(
    parameters: Arguments, switch: tuple[int, str] | None = None
) -> Callable[[tuple[Any, ...], dict[str, Any]], Iterator[Any]]:
    def pick(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
        def given(position: int, name: str) -> Any:
            return args[position] if position < len(args) else kwargs.get(name, _DEFAULTS.get(name))

        if switch is None or given(*switch):
            for parameter in parameters:
                yield from _tensors(given(*parameter))

    return pick


def _tensors(argument: Any) -> Iterator[Any]:
    items = argument if isinstance(argument, tuple | list) else (argument,)
    return (item for item in items if isinstance(item, torch.Tensor))


@functools.cache
def _public_paths() -> dict[Any, list[str]]:
    """A function's own `__name__` may be `linalg_norm`, or that of the function that it wraps."""
    paths: dict[Any, list[str]] = {}
    members = {"torch.Tensor": {name: getattr(torch.Tensor, name) for name in dir(torch.Tensor)}}
    for namespace in _NAMESPACES:
        module = functools.reduce(getattr, filter(None, namespace.split(".")), torch)
        members[f"torch.{namespace}".rstrip(".")] = vars(module)
    for prefix, named in members.items():
        for name, member in list(named.items()):
            if isinstance(member, _FUNCTIONS) and not (prefix == "torch._C._nn" and member in paths):
                paths.setdefault(member, []).append(f"{prefix}.{name}")
    return paths
