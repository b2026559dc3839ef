"""Which fused op has which reference. A vendor's plug-in adds its own rows to `REFERENCES`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from opscope.hooks.adapters.torch.opinions.fused import flash_attn, torch_npu
from opscope.hooks.frameworks.opinions import ShippedReference
from opscope.hooks.ops.record import Record

REFERENCES: dict[str, ShippedReference] = {
    "torch.ops.npu.npu_rms_norm": ShippedReference(torch_npu.rms_norm),
    "torch.ops.npu.npu_gemma_rms_norm": ShippedReference(torch_npu.gemma_rms_norm),
    "torch.ops.npu.npu_add_rms_norm": ShippedReference(torch_npu.add_rms_norm),
    "torch.ops.npu.npu_rotary_mul": ShippedReference(torch_npu.rotary_mul),
    "torch.ops.npu.npu_swiglu": ShippedReference(torch_npu.swiglu),
    "torch.ops.npu.npu_fusion_attention": ShippedReference(torch_npu.fusion_attention, outputs=1),
    **{
        f"flash_attn.flash_attn_interface.FlashAttn{lengths}{packing}Func.apply": ShippedReference(
            flash_attn.attention, outputs=1
        )
        for lengths in ("", "Varlen")
        for packing in ("", "KVPacked", "QKVPacked")
    },
    "flash_attn.layers.rotary.ApplyRotaryEmb.apply": ShippedReference(flash_attn.rotary),
    "flash_attn.ops.triton.layer_norm.LayerNormFn.apply": ShippedReference(flash_attn.norm),
    "flash_attn.ops.activations.SwiGLUFunction.apply": ShippedReference(flash_attn.swiglu),
}
"""By a record's `function`. That of an autograd function gets its arguments under its `forward`'s names."""


def reference_for(record: Record, live: Any) -> ShippedReference | None:
    reference = REFERENCES.get(record.function.removesuffix(".default"))
    if reference is None or not record.function.endswith(".apply"):
        return reference
    _, *names = inspect.signature(live.function.__self__.forward).parameters
    return replace(reference, function=_ByName(reference.function, names))


@dataclass(frozen=True, slots=True)
class _ByName:
    function: Callable[..., Any]
    names: list[str]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(**dict(zip(self.names, args, strict=False)), **kwargs)
