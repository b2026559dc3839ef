"""Fused ops as kernel authors write them, each with the mistakes that its backward can make.

A kernel is a generator: it yields its result, is sent that one's gradient, and yields the inputs' gradients.
`bug` names a mistake, or is None. Every step runs in the inputs' dtype, the noisiest way to be right.
"""

import math

import torch
import torch.nn.functional as F

KERNELS = {}


def kernel(*shapes, bugs=()):
    """A shape's letters are Rows and Features."""

    def register(function):
        KERNELS[function.__name__] = function, shapes, bugs
        return function

    return register


def step(name, bug=None, dtype=torch.float32, opaque=False, rows=8, features=64, seed=0):
    """One forward and backward pass of a kernel, as an autograd function with the kernel's name."""
    function, shapes, _ = KERNELS[name]
    torch.manual_seed(seed)
    sizes = {"R": rows, "F": features, "S": 16}
    inputs = [torch.randn([sizes[axis] for axis in shape]).to(dtype).requires_grad_() for shape in shapes]
    result = as_function(name, function, bug, opaque).apply(*inputs)
    result.backward(torch.randn(result.shape).to(result.dtype))


def as_function(name, function, bug, opaque):
    def forward(ctx, *inputs):
        ctx.run = function(bug, *inputs)
        return through_memory(next(ctx.run)) if opaque else next(ctx.run)

    def backward(ctx, gradient):
        return ctx.run.send(gradient)

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name, (torch.autograd.Function,), members)


def through_memory(result):
    """Writes it where PyTorch does not see, as a Triton or a C kernel does."""
    copy = torch.empty(result.shape, dtype=result.dtype)
    copy.view(-1).view(torch.uint8).numpy()[:] = result.contiguous().view(-1).view(torch.uint8).numpy()
    return copy


def mean(x):
    return x.mean(-1, keepdim=True)


@kernel("RF", "F", bugs=["constant_scale", "no_weight", "mean_of_rows", "last_row"])
def rms_norm(bug, x, weight):
    scale = (mean(x * x) + 1e-6).rsqrt()
    g = yield x * scale * weight
    weighted = g if bug == "no_weight" else g * weight
    along = 0 if bug == "constant_scale" else x * scale**3 * mean(weighted * x)
    terms = (g * x * scale)[: -1 if bug == "last_row" else None]
    yield weighted * scale - along, terms.mean(0) if bug == "mean_of_rows" else terms.sum(0)


@kernel("RF", "F", "F", bugs=["no_mean", "no_variance", "swapped"])
def layer_norm(bug, x, weight, bias):
    scale = (x.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt()
    normal = (x - mean(x)) * scale
    g = yield normal * weight + bias
    h = g * weight
    dx = scale * (h - (bug != "no_mean") * mean(h) - (bug != "no_variance") * normal * mean(h * normal))
    parameters = (g * normal).sum(0), g.sum(0)
    yield dx, *(parameters[::-1] if bug == "swapped" else parameters)


@kernel("RF", bugs=["diagonal", "no_temperature", "wrong_axis"])
def softmax(bug, x):
    y = (x / 0.8).softmax(-1)
    g = yield y
    shared = y * g if bug == "diagonal" else (y * g).sum(0 if bug == "wrong_axis" else -1, keepdim=True)
    yield y * (g - shared) / (1 if bug == "no_temperature" else 0.8)


@kernel("RF", bugs=["counts_ignored", "ignores_gradient", "no_smoothing"])
def cross_entropy(bug, logits):
    targets = torch.arange(len(logits)) % logits.shape[1]
    valid = (targets % 4 != 0)[:, None]
    wanted = F.one_hot(targets, logits.shape[1]).to(logits.dtype)
    smoothed = 0.8 * wanted + 0.2 / logits.shape[1]
    total = logits.float().logsumexp(-1, keepdim=True)
    g = yield ((total - logits) * smoothed * valid).sum() / valid.sum()
    count = len(logits) if bug == "counts_ignored" else valid.sum()
    dx = ((logits - total).exp() - (wanted if bug == "no_smoothing" else smoothed)) * valid / count
    yield (dx if bug == "ignores_gradient" else dx * g).to(logits.dtype)


@kernel("RF", bugs=["no_density", "tail", "constant"])
def gelu(bug, x):
    g = yield F.gelu(x)
    density = (-x * x / 2).exp() / math.sqrt(math.pi if bug == "constant" else 2 * math.pi)
    dx = g * ((1 + (x / math.sqrt(2)).erf()) / 2 + (bug != "no_density") * x * density)
    if bug == "tail":
        dx.view(-1)[-3:] = 0
    yield dx


@kernel("RF", bugs=["exact_derivative"])
def tanh_gelu(bug, x):
    inner = (0.79788456 * (x + 0.044715 * x**3)).tanh()
    g = yield 0.5 * x * (1 + inner)
    slope = 0.5 * (1 + inner) + 0.5 * x * (1 - inner * inner) * (0.79788456 + 0.1070322243 * x * x)
    yield torch.ops.aten.gelu_backward(g, x) if bug else g * slope


@kernel("RF", "RF", bugs=["sigmoid_only", "stale_gate"])
def swiglu(bug, a, b):
    gate = a.sigmoid()
    g = yield a * gate * b
    slope = gate if bug == "sigmoid_only" else gate * (1 + a * (1 - gate))
    yield g * b * slope, g * (gate if bug == "stale_gate" else a * gate)


@kernel("RF", bugs=["same_turn"])
def rotary(bug, x):
    angles = torch.outer(torch.arange(len(x)), 0.9 ** torch.arange(x.shape[1] // 2))
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)

    def turn(value, sin):
        a, b = value.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    g = yield turn(x, sin)
    yield turn(g, sin if bug else -sin)


@kernel("RS", "RS", "RS", bugs=["no_scale", "no_mask", "no_delta"])
def attention(bug, q, k, v):
    scores, later = q @ k.T / 4, torch.ones(len(q), len(q), dtype=torch.bool).triu(1)
    p = scores.masked_fill(later, -math.inf).softmax(-1)
    out = p @ v
    g = yield out
    p = scores.softmax(-1) if bug == "no_mask" else p
    ds = p * (g @ v.T - (bug != "no_delta") * (g * out).sum(-1, keepdim=True))
    yield ds @ k / 4, ds.T @ q / (1 if bug == "no_scale" else 4), p.T @ g


@kernel("RF", "FF", "F", bugs=["transposed", "unmasked_bias", "no_bias"])
def linear_relu(bug, x, weight, bias):
    y = torch.addmm(bias, x, weight.T).relu_()
    g = yield y
    h = g * (y > 0)
    db = None if bug == "no_bias" else (g if bug == "unmasked_bias" else h).sum(0)
    yield h @ (weight.T if bug == "transposed" else weight), h.T @ x, db


@kernel("RF", bugs=["no_scale", "new_mask"])
def dropout(bug, x):
    keep = torch.rand(x.shape) > 0.25
    g = yield x * keep / 0.75
    keep = torch.rand(x.shape) > 0.25 if bug == "new_mask" else keep
    yield g * keep / (1 if bug == "no_scale" else 0.75)


@kernel("RF", bugs=["overwrites"])
def gather_rows(bug, table):
    rows = torch.arange(2 * len(table)) ** 2 % len(table)
    g = yield table[rows]
    yield torch.zeros_like(table).index_put_((rows,), g, accumulate=not bug)


@kernel("RF", bugs=["not_reversed"])
def scan(bug, x):
    g = yield x.cumsum(-1)
    yield g.cumsum(-1) if bug else g.flip(-1).cumsum(-1).flip(-1)


@kernel("RF", bugs=["no_mask", "mask_of_gradient"])
def relu(bug, x):
    g = yield x.clamp(min=0)
    yield g.clone() if bug == "no_mask" else g * ((g if bug else x) >= 0)


@kernel("RF", bugs=["one_side"])
def clamp(bug, x):
    g = yield x.clamp(-1, 1)
    yield g * (x < 1 if bug else x.abs() < 1)


@kernel("RF", bugs=["first"])
def max_pool(bug, x):
    values, picked = x.unflatten(-1, (-1, 4)).max(-1)
    g = yield values
    yield (F.one_hot(picked * (not bug), 4) * g[..., None]).flatten(-2)


@kernel("RF", bugs=["constant_peak"])
def peak_norm(bug, x):
    peak = x.abs().max().item()
    g = yield x / peak
    first = F.one_hot(x.abs().argmax(), x.numel()).view(x.shape)
    yield g / peak - (not bug) * first * x.sign() * (g.float() * x).sum().to(x.dtype) / peak**2


@kernel("RF", bugs=["from_output"])
def in_place_tanh(bug, x):
    y = x.mul(2).exp_().add_(1).reciprocal_().mul_(-2).add_(1)
    g = yield y
    yield g * (1 - (y.tanh() if bug else y) ** 2)


@kernel("RF", "RF", bugs=["no_two", "same_sign"])
def squared_error(bug, a, b):
    g = yield (a - b).square().mean()
    da = g * (a - b) * (1 if bug == "no_two" else 2) / a.numel()
    yield da, da if bug == "same_sign" else -da


@kernel("RF")
def safe_root(bug, x):
    y = torch.where(x > 0, x.sqrt(), 0)
    g = yield y
    yield torch.where(x > 0, g / (2 * y + 1e-12), 0)


@kernel("RF")
def steep_wave(bug, x):
    g = yield (32 * x).sin()
    yield g * 32 * (32 * x).cos()


ON_PURPOSE = {}


def on_purpose(*shapes):
    def register(function):
        ON_PURPOSE[function.__name__] = function
        return kernel(*shapes)(function)

    return register


@on_purpose("RF")
def straight_through(bug, x):
    yield (yield (x * 16).round() / 16)


@on_purpose("RF")
def clamped_straight_through(bug, x):
    yield (yield x.clamp(0, 1))


@on_purpose("RF")
def binarize(bug, x):
    g = yield x.sign() * mean(x.abs())
    yield g * (x.abs() <= 1)


@on_purpose("RF")
def spike(bug, x):
    g = yield (x > 0).to(x.dtype)
    yield g / (1 + 4 * x.abs()) ** 2


@on_purpose("RF", "F")
def learned_step(bug, x, size):
    scaled = x / (size.abs() / 8 + 0.25)
    g = yield scaled.round() * (size.abs() / 8 + 0.25)
    yield g, (g * (scaled.round() - scaled)).sum(0) * size.sign() / 80


@on_purpose("RF", "FF")
def quantized_linear(bug, x, weight):
    size = weight.abs().amax(-1, keepdim=True) / 7
    rounded = (weight / size).round() * size
    g = yield x @ rounded.T
    yield g @ rounded, g.T @ x


@on_purpose("RF")
def hard_choice(bug, x):
    g = yield F.one_hot(x.argmax(-1), x.shape[-1]).to(x.dtype)
    yield x.softmax(-1) * (g - (g * x.softmax(-1)).sum(-1, keepdim=True))


@on_purpose("RF")
def reversal(bug, x):
    yield -0.3 * (yield x.view_as(x))


@on_purpose("RF")
def clipped_gradient(bug, x):
    yield (yield x.clone()).clamp(-0.5, 0.5)


@on_purpose("RF", "F")
def auxiliary_loss(bug, x, loss):
    yield (yield x.clone()), torch.ones_like(loss)
