"""MindSpore's words for a standalone script."""

from opscope.hooks.frameworks.repro import Repro

ADAPTER = Repro(
    imports="""\
import ml_dtypes  # Teaches NumPy and safetensors the name bfloat16.
import mindspore as ms
""",
    safetensors="numpy",
    functions="""\
ms.set_device({"cpu": "CPU", "cuda": "GPU", "npu": "Ascend"}.get(DEVICE, DEVICE))


def find(name):
    found = pkgutil.resolve_name(name)
    if isinstance(found, type) and issubclass(found, ms._Function):
        return found.apply
    if isinstance(found, type):  # A primitive, whose constructor's arguments are those given by name.
        return lambda *args, **settings: found(**settings)(*args)
    return found


def stored(values, dtype):
    return np.asarray(values).astype(dtype)


def tensor(stored, dtype, shape, strides):
    dtype = np.dtype(getattr(ml_dtypes, dtype, dtype))
    if 0 in shape:
        return ms.Tensor(np.zeros(shape, dtype))
    distinct = [length if stride else 1 for length, stride in zip(shape, strides)]
    values = stored.reshape(-1).view(dtype).reshape(distinct)
    if tuple(strides) == tuple(ms.Tensor(values).stride()):
        return ms.Tensor(values)
    memory = np.zeros(1 + sum((n - 1) * stride for n, stride in zip(shape, strides)), dtype)
    in_bytes = [stride * dtype.itemsize for stride in strides]
    np.lib.stride_tricks.as_strided(memory, distinct, in_bytes)[...] = values
    return ms.ops.auto_generate.as_strided_op(ms.Tensor(memory), tuple(shape), tuple(strides), 0)


def view(memory, shape, strides, offset):
    return ms.ops.auto_generate.as_strided_op(memory, tuple(shape), tuple(strides), offset)


def as_numpy(value):
    array = value.asnumpy()
    if value.dtype == ms.bfloat16:
        array = array.view(ml_dtypes.bfloat16)
    return array.astype(np.float64) if value.is_floating_point() else array


def tensors_in(value):
    if isinstance(value, (tuple, list)):
        return [found for item in value for found in tensors_in(item)]
    return [value] if isinstance(value, ms.Tensor) else []


class Op(ms.nn.Cell):
    def construct(self, op, inputs):
        return op(inputs)


def forward(op, inputs, precision):
    cell = Op()
    if precision.get("autocast"):
        cell.to_float(getattr(ms, precision["autocast"]))
    return tensors_in(cell(op, inputs))


def backward(op, inputs, precision, wanted, grad_outputs):
    def used(*leaves):
        leaves = iter(leaves)
        handed = [next(leaves) if flag else value for value, flag in zip(inputs, wanted)]
        outputs = forward(op, handed, precision)
        outputs = tuple(output for output, grad in zip(outputs, grad_outputs) if grad is not None)
        return outputs[0] if len(outputs) == 1 else outputs

    _, gradients_for = ms.vjp(used, *(value for value, flag in zip(inputs, wanted) if flag))
    found = iter(gradients_for(*(grad for grad in grad_outputs if grad is not None)))
    return [next(found) if flag else None for flag in wanted]
""",
    constants={"dtype": "ms.{}"},
)
