"""A call in one line, such as `torch.cumsum(float32[2, 129] strides [1, 2], 1)`."""

from __future__ import annotations

from opscope.hooks.ops.arguments import fill
from opscope.hooks.ops.call import OpCall
from opscope.hooks.tensors.dtypes import name_of
from opscope.hooks.tensors.guards import contiguous_strides

_LONGEST = 600


class _Text(str):
    def __repr__(self) -> str:
        return str(self)


def written_out(call: OpCall) -> str:
    tensors = [_tensor(call, position) for position in range(len(call.inputs))]
    args, kwargs = fill(
        call.template, tensors, lambda constant: _Text("DEVICE") if constant.kind == "device" else constant
    )
    words = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    return f"{call.function}({', '.join(words)[:_LONGEST]})"


def _tensor(call: OpCall, position: int) -> _Text:
    array, strides = call.inputs[position], tuple(call.strides[position])
    text = f"{name_of(array.dtype)}{list(array.shape)}"
    if array.size == 1:
        text += f" of {array.reshape(-1)[0]!s}"
    if strides != contiguous_strides(array.shape):
        text += f" strides {list(strides)}"
    if offset := call.offsets.get(position):
        text += f" offset {offset}"
    return _Text(text)
