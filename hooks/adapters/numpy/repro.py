"""NumPy's words for a standalone script."""

from opscope.hooks.frameworks.repro import Repro

ADAPTER = Repro(
    imports="""\
try:
    import ml_dtypes  # Teaches NumPy the names bfloat16 and float8.
except ImportError:
    pass
""",
    safetensors="numpy",
    functions="""\
find = pkgutil.resolve_name


def stored(values, dtype):
    return np.asarray(values).astype(dtype)


def tensor(stored, dtype, shape, strides):
    dtype = np.dtype(dtype)
    if 0 in shape:
        return np.empty(shape, dtype)
    reach = [(length - 1) * stride for length, stride in zip(shape, strides)]
    memory = np.zeros(1 + sum(map(abs, reach)), dtype)
    start = -sum(step for step in reach if step < 0) * dtype.itemsize
    array = np.ndarray(shape, dtype, memory, start, [stride * dtype.itemsize for stride in strides])
    array[...] = stored.reshape(-1).view(dtype).reshape([n if s else 1 for n, s in zip(shape, strides)])
    return array


def view(memory, shape, strides, offset):
    size = memory.itemsize
    return np.ndarray(shape, memory.dtype, memory.view(np.uint8), offset * size, [n * size for n in strides])


def as_numpy(value):
    return value if value.dtype.kind in "biuc" else value.astype(np.float64)


def forward(op, inputs, precision):
    result = op(inputs)
    return [np.asarray(item) for item in (result if isinstance(result, (tuple, list)) else [result])]
""",
    constants={"dtype": 'np.dtype("{}")', "device": "DEVICE"},
)
