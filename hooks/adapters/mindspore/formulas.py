"""Common ops whose float64 kernel on the CPU is missing, or computes in float32, spelt in sound ones.

Each takes what the op takes, a primitive first. MindSpore derives the backward from the formula, so that a
gradient's reference owes nothing to the kernel that is being judged.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import ops

from opscope.hooks.adapters.mindspore.primitives import settings_of
from opscope.hooks.frameworks.replayer import NO_KERNEL, NoReference

Margins = Sequence[tuple[int, int]]
"""The padding before and after each spatial axis."""


def _log_softmax(logits: Any, axis: int = -1) -> Any:
    shifted = logits - ms.Tensor(logits.asnumpy().max(axis, keepdims=True))
    return shifted - shifted.exp().sum(axis, keepdims=True).log()


def _softplus(x: Any) -> Any:
    positive = x > 0
    return ops.select(positive, x, ops.zeros_like(x)) + ops.log1p(ops.select(positive, -x, x).exp())


def _tanh_gelu(x: Any) -> Any:
    return x * ops.sigmoid((x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))


def _relu6(x: Any) -> Any:
    return ops.select(x >= 6, ops.ones_like(x) * 6, ops.relu(x))


def _cross_entropy(_: Any, logits: Any, labels: Any) -> Any:
    logs = _log_softmax(logits)
    return -(logs * labels).sum(-1), logs.exp() - labels


def _sparse_cross_entropy(primitive: Any, logits: Any, labels: Any) -> Any:
    if primitive.is_grad:
        raise NoReference(NO_KERNEL)
    return -ops.gather_elements(_log_softmax(logits), 1, labels.reshape(-1, 1)).mean()


def _binary_cross_entropy(
    primitive: Any, logits: Any, target: Any, weight: Any = None, positive_weight: Any = None
) -> Any:
    positive = target if positive_weight is None else target * positive_weight
    losses = positive * _softplus(-logits) + (1 - target) * _softplus(logits)
    losses = losses if weight is None else losses * weight
    reduction = settings_of(primitive)["reduction"]
    return losses if reduction == "none" else getattr(losses, reduction)()


def _moments(x: Any, axes: tuple[int, ...]) -> tuple[Any, Any]:
    mean = x.mean(axes, keep_dims=True)
    return mean, ops.square(x - mean).mean(axes, keep_dims=True)


def _layer_norm(primitive: Any, x: Any, gamma: Any, beta: Any) -> Any:
    mean, variance = _moments(x, tuple(range(primitive.begin_norm_axis % x.ndim, x.ndim)))
    return (x - mean) / (variance + primitive.epsilon).sqrt() * gamma + beta, mean, variance


def _batch_norm(primitive: Any, x: Any, scale: Any, bias: Any, *running: Any) -> Any:
    channels = (1, -1, *[1] * (_channels_first(primitive, x).ndim - 2))
    if primitive.is_training:
        mean, variance = _moments(x, (0, *range(2, x.ndim)))
        count = x.size // x.shape[1]
        for kept, new in zip(running, (mean, variance * (count / max(count - 1, 1))), strict=True):
            values = kept.asnumpy()
            values += primitive.momentum * (new.asnumpy().ravel() - values)
    else:
        mean, variance = (ops.stop_gradient(kept).reshape(channels) for kept in running)
    y = (x - mean) / (variance + primitive.epsilon).sqrt() * scale.reshape(channels) + bias.reshape(channels)
    return y, mean.ravel(), variance.ravel(), mean.ravel(), variance.ravel()


def _convolution(primitive: Any, x: Any, weight: Any) -> Any:
    settings, kernel = settings_of(primitive), weight.shape[2:]
    strides, dilations = (_per_axis(settings[name], len(kernel)) for name in ("stride", "dilation"))
    reach = [(length - 1) * dilation + 1 for length, dilation in zip(kernel, dilations, strict=True)]
    margins = _margins(settings, _channels_first(primitive, x).shape[2:], reach, strides)
    index = _window_index(x.shape[2:], reach, strides, margins, dilations)
    columns = _gathered(x, index).reshape(len(x), settings["group"], weight[0].size, -1)
    rows = weight.reshape(1, settings["group"], -1, weight[0].size)
    return ops.matmul(rows, columns).reshape(len(x), len(weight), *index.shape[1:])


def _average_pool(primitive: Any, x: Any) -> Any:
    settings, lengths = settings_of(primitive), _channels_first(primitive, x).shape[2:]
    if settings.get("ceil_mode"):
        raise NoReference(NO_KERNEL)
    kernel, strides = (_per_axis(settings[name], len(lengths)) for name in ("kernel_size", "strides"))
    margins = _margins(settings, lengths, kernel, strides)
    index = _window_index(lengths, kernel, strides, margins, [1] * len(lengths))
    counts_padding = settings.get("count_include_pad")
    counts = len(index) if counts_padding else (index < math.prod(lengths)).sum(0)
    return _gathered(x, index).sum(2) / ms.Tensor(np.float64(settings.get("divisor_override") or counts))


def _channels_first(primitive: Any, x: Any) -> Any:
    if not settings_of(primitive)["data_format"].startswith("NC"):
        raise NoReference(NO_KERNEL)
    return x


def _per_axis(value: int | Sequence[int], axes: int) -> Sequence[int]:
    return [value] * axes if isinstance(value, int) else value[-axes:]


def _margins(
    settings: dict[str, Any], lengths: Sequence[int], reach: Sequence[int], strides: Sequence[int]
) -> Margins:
    if settings["pad_mode"].lower() != "same":
        pad = _per_axis(settings.get("pad", 0), 2 * len(lengths))
        return list(zip(pad[::2], pad[1::2], strict=True))
    totals = [max(r - (n - 1) % stride - 1, 0) for n, r, stride in zip(lengths, reach, strides, strict=True)]
    return [(total // 2, total - total // 2) for total in totals]


def _window_index(
    lengths: Sequence[int],
    reach: Sequence[int],
    strides: Sequence[int],
    margins: Margins,
    gaps: Sequence[int],
) -> Any:
    """Where each element of each window is, shaped (element, *windows). Padding is one past the end."""
    size = math.prod(lengths)
    positions = np.pad(np.arange(size).reshape(lengths), margins, constant_values=size)
    windows = np.lib.stride_tricks.sliding_window_view(positions, tuple(reach))
    windows = windows[tuple(slice(None, None, step) for step in (*strides, *gaps))]
    return np.moveaxis(windows.reshape(*windows.shape[: len(lengths)], -1), -1, 0)


def _gathered(x: Any, index: Any) -> Any:
    flat = ops.cat([x.reshape(*x.shape[:2], -1), ops.zeros((*x.shape[:2], 1), x.dtype)], axis=2)
    return ops.gather(flat, ms.Tensor(np.ascontiguousarray(index)), 2)


FORMULAS: dict[tuple[Any, str], Callable[..., Any]] = {
    (ops, "log_softmax"): _log_softmax,
    (ops.AvgPool, "__call__"): _average_pool,
    (ops.AvgPool3D, "__call__"): _average_pool,
    (ops.BCEWithLogitsLoss, "__call__"): _binary_cross_entropy,
    (ops.BatchNorm, "__call__"): _batch_norm,
    (ops.Conv2D, "__call__"): _convolution,
    (ops.Conv3D, "__call__"): _convolution,
    (ops.GeLU, "__call__"): lambda _, x: _tanh_gelu(x),
    (ops.LayerNorm, "__call__"): _layer_norm,
    (ops.LogSoftmax, "__call__"): lambda primitive, x: _log_softmax(x, primitive.axis),
    (ops.ReLU6, "__call__"): lambda _, x: _relu6(x),
    (ops.SoftmaxCrossEntropyWithLogits, "__call__"): _cross_entropy,
    (ops.Softplus, "__call__"): lambda _, x: _softplus(x),
    (ops.SparseSoftmaxCrossEntropyWithLogits, "__call__"): _sparse_cross_entropy,
}
