"""Which fused op has which reference: by a vendor's plug-in, or for flash-attn by a table."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opscope.hooks.adapters.torch.opinions.fused import flash_attn, torch_npu
from opscope.hooks.frameworks.opinions import ShippedReference
from opscope.hooks.frameworks.replayer import REFERENCE_FAILED, NoReference
from opscope.hooks.ops.record import Record
from opscope.hooks.vendors.registry import vendor_references

_FLASH_ATTN: dict[str, Callable[..., Any]] = {
    **{
        f"flash_attn_interface.FlashAttn{lengths}{packing}Func": flash_attn.attention
        for lengths in ("", "Varlen")
        for packing in ("", "KVPacked", "QKVPacked")
    },
    "layers.rotary.ApplyRotaryEmb": flash_attn.rotary,
    "ops.triton.layer_norm.LayerNormFn": flash_attn.norm,
    "ops.activations.SwiGLUFunction": flash_attn.swiglu,
}
_FUNCTIONS = {f"flash_attn.{name}.apply": reference for name, reference in _FLASH_ATTN.items()}
"""By a record's `function`. Each reference gets its arguments under the names that `forward` has for them."""

_ONE_OUTPUT = (flash_attn.attention, torch_npu.fusion_attention)
"""The further outputs of those ops are workspace for their backward."""


def reference_for(record: Record, live: Any) -> ShippedReference | None:
    if function := _FUNCTIONS.get(record.function):
        _, *names = inspect.signature(live.function.__self__.forward).parameters
        return ShippedReference(_ByName(function, names), 1 if function in _ONE_OUTPUT else None)
    op = "::".join(record.function.removeprefix("torch.ops.").removesuffix(".default").split("."))
    if not (name := vendor_references().get(op)):
        return None
    try:
        function = pkgutil.resolve_name(name)
    except Exception as error:  # A broken plug-in must not end the program.
        raise NoReference(REFERENCE_FAILED, f"the plug-in's {name} does not load: {error}") from None
    return ShippedReference(function, 1 if function in _ONE_OUTPUT else None)


@dataclass(frozen=True, slots=True)
class _ByName:
    function: Callable[..., Any]
    names: list[str]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(**dict(zip(self.names, args, strict=False)), **kwargs)
