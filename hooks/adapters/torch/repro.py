"""PyTorch's words for a standalone script."""

from opscope.hooks.frameworks.repro import Repro

ADAPTER = Repro(
    imports="import torch",
    safetensors="torch",
    functions="""\
def find(name):
    found = pkgutil.resolve_name(name)
    return found if callable(found) else found.__get__  # A property, such as Tensor.T.


def switch(name, value):
    owner, _, attribute = name.rpartition(".")
    owner = pkgutil.resolve_name(owner)
    setter = getattr(owner, attribute)
    setter(value) if callable(setter) else setattr(owner, attribute, value)


def stored(values, dtype):
    return torch.tensor(np.asarray(values)).to(getattr(torch, dtype))


def on_host(value):
    return value.cpu()


def tensor(stored, dtype, shape, strides):
    dtype = getattr(torch, dtype)
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device=DEVICE)
    distinct = [length if stride else 1 for length, stride in zip(shape, strides)]
    memory = torch.zeros(1 + sum((n - 1) * stride for n, stride in zip(shape, strides)), dtype=dtype)
    memory.as_strided(distinct, strides).copy_(stored.reshape(-1).view(dtype).reshape(distinct))
    return memory.to(DEVICE).as_strided(shape, strides)


def view(memory, shape, strides, offset):
    return memory.as_strided(shape, strides, offset)


def as_numpy(value):
    value = value.detach().cpu().resolve_conj().resolve_neg()
    if value.is_complex():
        return value.to(torch.complex128).numpy()
    return (value.double() if value.is_floating_point() else value).numpy()


def tensors_in(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (tuple, list)):
        return [found for item in value for found in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def forward(op, inputs, precision):
    torch.backends.cuda.matmul.allow_tf32 = bool(precision.get("tf32_matmul"))
    torch.backends.cudnn.allow_tf32 = bool(precision.get("tf32_conv"))
    if not precision.get("autocast"):
        return tensors_in(op(inputs))
    with torch.autocast(torch.device(DEVICE).type, getattr(torch, precision["autocast"])):
        return tensors_in(op(inputs))


def writable(leaf):
    if 0 in leaf.stride() or leaf.storage_offset():
        return leaf
    return leaf.new_empty_strided(leaf.shape, leaf.stride()).copy_(leaf)


def backward(op, inputs, precision, wanted, grad_outputs):
    leaves = [value.requires_grad_(flag) for value, flag in zip(inputs, wanted)]
    handed = [writable(leaf) for leaf in leaves]
    outputs = forward(op, handed, precision) or handed[:1]
    used = [(out, grad) for out, grad in zip(outputs, grad_outputs) if grad is not None and out.requires_grad]
    sources = [leaf for leaf in leaves if leaf.requires_grad]
    outputs, grad_outputs = zip(*used)
    found = iter(torch.autograd.grad(outputs, sources, grad_outputs, allow_unused=True))
    return [next(found) if leaf.requires_grad else None for leaf in leaves]
""",
    constants={"dtype": "torch.{}", "layout": "torch.{}", "memory_format": "torch.{}", "device": "DEVICE"},
)
