"""The laws that PyTorch documents for its random ops."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from opscope.hooks.frameworks.opinions import Draw, Dropout
from opscope.hooks.ops.arguments import TensorSlot
from opscope.hooks.ops.call import OpCall
from opscope.hooks.ops.traits import plain_name

_SELU_SATURATION = -1.7580993408473766  # The least value of SELU, which alpha dropout drops to.


def draw_of(call: OpCall) -> Draw | None:
    law = _LAWS.get(plain_name(call.op))
    return law(call) if law else None


def dropout_of(call: OpCall) -> Dropout | None:
    name = plain_name(call.op)
    if "dropout" not in name or not call.inputs:
        return None
    probability = call.argument(1, "p")
    training = call.argument(2, "training", call.template[1].get("train"))
    if not training or not isinstance(probability, float) or not 0 < probability < 1:
        return None
    if name in ("dropout", "native_dropout", "alpha_dropout"):
        shared = 0
    elif name in ("dropout1d", "dropout3d"):
        shared = int(name[-2])
    elif name in ("dropout2d", "feature_dropout", "feature_alpha_dropout"):
        shared = max(call.inputs[0].ndim - 2, 0)
    else:
        return None
    if "alpha" not in name:
        return Dropout(probability, 1 / (1 - probability), shared_axes=shared)
    scale = ((1 - probability) * (1 + probability * _SELU_SATURATION**2)) ** -0.5
    shift = -scale * _SELU_SATURATION * probability
    return Dropout(probability, scale, shift, scale * _SELU_SATURATION + shift, shared)


def _given(call: OpCall, position: int, name: str, default: Any = None) -> Any:
    value = call.argument(position, name, default)
    return call.inputs[value.index].astype(np.float64) if isinstance(value, TensorSlot) else value


def _with(law: str, **defaults: float | None) -> Callable[[OpCall], Draw]:
    """For a method whose arguments, after the tensor that it fills, are the law's parameters."""
    return lambda call: Draw(
        law, tuple(_given(call, n, *parameter) for n, parameter in enumerate(defaults.items(), 1))
    )


def _uniform(call: OpCall) -> Draw:
    low, high = ("a", "b") if ".init." in call.function else ("from", "to")
    return Draw("uniform", (_given(call, 1, low, 0.0), _given(call, 2, high, 1.0)))


def _normal(call: OpCall) -> Draw:
    first = 1 if call.op.endswith("_") else 0
    return Draw("normal", (_given(call, first, "mean", 0.0), _given(call, first + 1, "std", 1.0)))


def _integers(call: OpCall) -> Draw | None:
    args, kwargs = call.template
    bounds = [given for given in args if isinstance(given, int)]
    bounds += [kwargs[name] for name in ("low", "from", "high", "to") if isinstance(kwargs.get(name), int)]
    if len(bounds) == 2 or (len(bounds) == 1 and None not in args and "from" not in kwargs):
        return Draw("integers", (0, *bounds)[-2:])
    return None


def _bernoulli(call: OpCall) -> Draw:
    default = 0.5 if call.op.endswith("_") else _given(call, 0, "input")
    return Draw("bernoulli", (_given(call, 1, "p", default),))


def _multinomial(call: OpCall) -> Draw:
    law = "categorical" if call.argument(2, "replacement") else "without_replacement"
    return Draw(law, (_given(call, 0, "input"),))


def _kaiming_uniform(call: OpCall) -> Draw:
    shape = call.inputs[0].shape
    fan = shape[1 if call.argument(2, "mode", "fan_in").lower() == "fan_in" else 0] * math.prod(shape[2:])
    gain = torch.nn.init.calculate_gain(
        call.argument(3, "nonlinearity", "leaky_relu"), call.argument(1, "a", 0)
    )
    bound = gain * math.sqrt(3 / fan)
    return Draw("uniform", (-bound, bound))


_LAWS: dict[str, Callable[[OpCall], Draw | None]] = {
    **dict.fromkeys(("rand", "rand_like"), lambda _: Draw("uniform", (0.0, 1.0))),
    **dict.fromkeys(("randn", "randn_like"), lambda _: Draw("normal", (0.0, 1.0))),
    **dict.fromkeys(("randint", "randint_like", "random"), _integers),
    "uniform": _uniform,
    "kaiming_uniform": _kaiming_uniform,
    "normal": _normal,
    "bernoulli": _bernoulli,
    "multinomial": _multinomial,
    "randperm": lambda _: Draw("permutation", ()),
    "poisson": lambda call: Draw("poisson", (_given(call, 0, "input"),)),
    "exponential": _with("exponential", lambd=1.0),
    "geometric": _with("geometric", p=None),
    "cauchy": _with("cauchy", median=0.0, sigma=1.0),
    "log_normal": _with("log_normal", mean=1.0, std=2.0),
}
