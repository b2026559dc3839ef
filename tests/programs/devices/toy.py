"""An init file that registers a PyTorch device with nothing but kernels, which are the CPU's.

It has no events, streams, pinned memory or memory statistics. TOY_KIND names it.
"""

import os

import torch
from torch.utils._pytree import tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

KIND = os.environ.get("TOY_KIND", "toy")
back_end = _DummyBackendModule()
_setup_privateuseone_for_python_backend(KIND, back_end)
aten = torch.ops.aten
_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_fallback, _kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")


def _host_view(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not isinstance(value, torch.Tensor) or value.device.type != KIND:
        return value
    place = value.storage_offset(), value.shape, value.stride()
    return torch.empty(0, dtype=value.dtype).set_(value.untyped_storage().host, *place)


def _point_at(host, tensor):
    memory = host.untyped_storage()
    device = torch.device(KIND, 0)
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), device, memory.nbytes())
    storage.host = memory
    place = host.storage_offset(), host.shape, host.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_ON_CPU, tensor, storage, *place)


def on_host(kernel, *args, **kwargs):
    """Calls `kernel` with host views of the device's tensors, and gives its results to the device."""
    owners = {}

    def lend(value):
        view = _host_view(value)
        if view is not value and isinstance(view, torch.Tensor):
            owners[id(view)] = value, view
        return view

    def take(host):
        if not isinstance(host, torch.Tensor):
            return host
        if id(host) not in owners:
            return _point_at(host, torch._C._acc.create_empty_tensor((0,), host.dtype))
        owner, _ = owners[id(host)]
        is_same = (owner.shape, owner.data_ptr()) == (host.shape, host.data_ptr())
        return owner if is_same else _point_at(host, owner)

    with torch._C.DisableTorchFunction():
        args, kwargs = tree_map(lend, (args, kwargs))
        return tree_map(take, kernel(*args, **kwargs))


def install(op, kernel):
    _kernels.impl(op, lambda *args, **kwargs: on_host(kernel, *args, **kwargs), "PrivateUse1")


def _copy(source, target, non_blocking=False):
    with torch._C.DisableTorchFunction():
        _host_view(target).copy_(_host_view(source))
    return target


def _missing(*_):
    raise NotImplementedError("this kernel is not written yet")


_fallback.fallback(on_host, "PrivateUse1")
_kernels.impl("_copy_from", _copy, "PrivateUse1")
for _op in (aten.as_strided.default, aten.view.default, aten._reshape_alias.default):
    _kernels.impl(_op, lambda *args, op=_op: op.redispatch(_ON_CPU, *args), "PrivateUse1")
for _op in (aten.native_layer_norm.default, aten.native_layer_norm_backward.default):
    install(_op, _op)

# Its faults. A summary on the device would need the last two.
install(aten.gelu.default, lambda x, **_: x * torch.sigmoid(1.702 * x))
install(aten.silu_backward.default, lambda gradient, x: gradient * torch.sigmoid(x))
install(aten.nan_to_num.default, _missing)
install(aten.amax.default, lambda x, *args: torch.amax(x, *args) / 2)
