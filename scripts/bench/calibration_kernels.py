"""Correct kernels that round differently from PyTorch's CPU kernels, as another device's might."""

import contextlib
import math
import warnings

import torch

_LOG2_E = math.log2(math.e)


def _split_k(real, a, b):
    """Four partial products, each rounded to the dtype and then added in float32."""
    parts = zip(a.chunk(4, -1), b.chunk(4, -2), strict=True)
    return sum(real(left, right).float() for left, right in parts).to(a.dtype)


def _softmax(real, x, dim, to_float):
    powers = (x - x.amax(dim, True)).exp()
    return powers / powers.sum(dim, True)


def _log_softmax(real, x, dim, to_float):
    shifted = x.float() - x.amax(dim, True)
    return (shifted - (shifted * _LOG2_E).exp2().sum(dim, True).log()).to(x.dtype)


def _layer_norm(real, x, shape, weight, bias, eps):
    normed = real(x, shape, None, None, eps)[0]
    normed = normed if weight is None else normed * weight
    statistics = real(x, shape, weight, bias, eps)[1:]
    return (normed if bias is None else normed + bias).to(x.dtype), *statistics


def _gelu(real, x, approximate="none"):
    return 0.5 * x * (1 + torch.erf(x * 0.5**0.5)) if approximate == "none" else real(x, approximate="tanh")


def _convolution(real, x, weight, bias, *rest):
    result = real(x, weight, None, *rest)
    return result if bias is None else result + bias.view(-1, *[1] * (x.ndim - 2))


def _cumsum(real, x, dim, dtype=None):
    """Term by term in float32, where PyTorch's CPU kernel adds in float64."""
    if dtype or not x.is_floating_point() or not x.ndim:
        return real(x, dim, dtype=dtype)
    return torch.from_numpy(x.detach().float().numpy().cumsum(dim)).to(x.dtype)


def _one_ulp_off(real, *args, **kwargs):
    result = real(*args, **kwargs)
    chosen = torch.arange(result.numel()).view(result.shape) % 3 == 0
    return torch.where(chosen, result.nextafter(result * 2), result)


KERNELS = {
    "mm": _split_k,
    "bmm": lambda real, a, b: real(a.flip(-1), b.flip(-2)),
    "addmm": lambda real, bias, a, b, beta=1, alpha=1: a.mm(b) * alpha + bias * beta,
    "convolution": _convolution,
    "cumsum": _cumsum,
    "_softmax": _softmax,
    "_softmax_backward_data": lambda _, g, y, dim, dtype: y * (g - (g * y).sum(dim, True)),
    "_log_softmax": _log_softmax,
    "native_layer_norm": _layer_norm,
    "gelu": _gelu,
    "silu": lambda _, x: x * torch.sigmoid(x),
    "tanh": lambda _, x: (2 * torch.sigmoid(2 * x.float()) - 1).to(x.dtype),
    "tanh_backward": lambda _, g, y: g * (1 - y * y),
    "exp": lambda _, x: (x.float() * _LOG2_E).exp2().to(x.dtype),
    "rsqrt": lambda _, x: x.sqrt().reciprocal(),
    "sigmoid": _one_ulp_off,
    "gelu_backward": _one_ulp_off,
    "silu_backward": _one_ulp_off,
}


@contextlib.contextmanager
def other_kernels():
    library = torch.library.Library("aten", "IMPL")
    try:
        for op, kernel in KERNELS.items():
            _replace(library, op, kernel)
        with torch.backends.mkldnn.flags(enabled=False):
            yield
    finally:
        library._destroy()


def _replace(library, op, kernel):
    previous = torch.library.get_kernel(f"aten::{op}", "CPU")

    def boxed(keys, *args, **kwargs):
        with torch.autocast("cpu", enabled=False):
            return kernel(lambda *a, **k: previous.call_boxed(keys, *a, **k), *args, **kwargs)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl(op, boxed, "CPU", with_keyset=True, allow_override=True)
