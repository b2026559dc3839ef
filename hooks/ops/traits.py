"""What is special about an op. An op with no row is a smooth function with one right answer."""

from __future__ import annotations

from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

RANDOM = "random"
UNINITIALISED = "uninitialised memory"
NOT_UNIQUE = "more than one right answer"
ANGLE = "angle"
DIFFERENCE = "difference"
NEAR_ONE = "near one"
RAMP = "ramp"
FACTOR = "factor"


@dataclass(frozen=True, slots=True)
class Traits:
    # How it is replayed.
    skip: str = ""
    """Why it never is."""
    drops: bool = False
    """It has dropout inside, and is judged on a rerun without."""
    engine: str = ""
    """The precision setting that may round its inputs, as TF32 does: `matmul` or `conv`."""
    multiplies: bool = False
    """It is one matrix product, so replaying its backward needs no forward result."""

    # How much error it is allowed.
    moves: bool = False
    """It only moves or picks values, so a replay in their own dtype gives the same bits."""
    gathers: bool = False
    """It may move one value to many places, so its backward is a sum."""
    casts: bool = False
    pointwise: bool = False
    """Each result is rounded once from a few inputs, so large neighbours excuse no error."""
    cancels: bool = False
    """Its usual formula adds 1 to something, so a tiny result is only as good as 1 is."""
    resamples: bool = False
    """It computes coordinates, whose rounding grows with the size of the image."""
    sums_channels: bool = False
    """Its statistics are sums over every axis but the second."""
    transforms: bool = False
    """A kernel may use Winograd's transforms, which spread each result's rounding over its neighbours."""
    decays: bool = False
    """It takes a factor just below 1 from 1, which magnifies the factor's rounding to float32."""
    sums_narrowly: bool = False
    """PyTorch's CPU kernel sums its parameters' gradients in 16 bits. That passes while sums are short."""

    # Which of its results are not unique.
    ignored: tuple[int, ...] = ()
    """Outputs that are workspace, with no right value."""
    ties: bool = False
    """It picks among elements, and any of several equal ones is right."""
    axis: int | None = None
    """With `ties`: the position of the argument that names the axis. None for pooling."""
    ranks: bool = False
    """With `ties`: it picks no element twice."""
    signs: bool = False
    """Its vectors are right with either sign."""
    loose: tuple[int, ...] = ()
    """Outputs that may differ from the replay's and be right too, as may the gradients then."""

    # What becomes of a NaN or Inf that goes in.
    selects: bool = False
    """One that does not come out was left behind on purpose."""
    clips: bool = False
    """It can put the dtype's largest value in an Inf's place, which only hides an overflow."""
    saturates: bool = False
    """It gives the same for an infinite input as for a very large one."""
    explodes: bool = False
    """It overflows on ordinary inputs, and formulas divide by it knowing that."""
    inspects: bool = False
    """It looks at a tensor without using it up."""
    unscales: bool = False
    """It is a gradient scaler's check for overflows."""

    # How it can lose information.
    adds: bool = False
    """It adds to its first argument."""
    counts: bool = False
    """It is a way to compute positions, or other whole numbers."""
    subtracts: bool = False
    scales: bool = False
    """It multiplies, so a factor's relative error is its result's too."""
    promotes: bool = False
    """It casts an integer input to the dtype of the floats beside it."""
    magnifies: tuple[str, ...] = ()
    """Which roundings of its last input ruin its result. `risk.py` has a rule for each."""


_VIEWS = """
    view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze expand_dims transpose permute
    t T mT H mH adjoint swapaxes swapdims movedim moveaxis narrow select split split_with_sizes tensor_split
    chunk hsplit vsplit dsplit unbind contiguous clone detach data cpu cuda npu mlu xpu pin_memory real
    imag conj resolve_* view_as_* atleast_?d cat concat concatenate stack hstack vstack dstack column_stack
    flip fliplr flipud roll rot90 tril triu diag diagonal diag_embed pixel_shuffle pixel_unshuffle
    channel_shuffle zero zeros zeros_like new_zeros ones ones_like new_ones eye neg negative abs absolute
    sign floor ceil trunc relu nextafter
"""
_GATHERS = """
    getitem index_select gather take take_along_* embedding expand expand_as broadcast_* repeat
    repeat_interleave tile pad unfold meshgrid masked_select masked_fill masked_scatter index_fill index_copy
    where fill full full_like new_full clamp clamp_m?? clip maximum minimum fmax fmin nan_to_num
"""
_CASTS = "to type type_as astype cast half bfloat16 float double int long short char byte copy setitem"
_CONSTRUCTORS = "tensor as_tensor asarray new_tensor scalar_tensor"
_ARITHMETIC = "add sub subtract rsub mul multiply div divide true_divide pow square addcmul addcdiv lerp"
_FUNCTIONS = """
    sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh asin acos atan atan2
    asinh acosh atanh arc* erf erfc erfinv logit xlogy hypot round frac fmod remainder floor_divide
    leaky_relu relu6 hardtanh threshold softsign hardshrink softshrink eq ne lt le gt ge
"""
_ACTIVATIONS = """
    gelu silu mish elu selu celu softplus sigmoid tanh logsigmoid log_sigmoid tanhshrink hardswish
    hardsigmoid *ndtr logaddexp logaddexp2
"""
_LOSSES = "*cross_entropy* *log_softmax *logsumexp logcumsumexp *soft_margin_loss ctc_loss cosine_*"
_PRODUCTS = """
    linear bilinear matmul mm bmm mv addmm addmv addbmm baddbmm einsum tensordot inner dot *multi_dot
    *matrix_power grouped_mm cdist *attention* *transformer*
"""
_RECURRENT = "lstm gru rnn_tanh rnn_relu"
_EXTREMES = "max min amax amin aminmax argmax argmin median nanmedian mode cummax cummin sort argsort"

_ROWS: list[tuple[str, dict[str, Any]]] = [
    (
        "rand rand_like randn* randint* randperm bernoulli multinomial normal uniform *_normal",
        {"skip": RANDOM},
    ),
    ("*_uniform random poisson exponential geometric cauchy gumbel_softmax orthogonal", {"skip": RANDOM}),
    ("empty empty_* new_empty* resize resize_as", {"skip": UNINITIALISED}),
    ("as_strided* set", {"skip": "reads memory outside its inputs"}),
    ("amp_*", {"skip": "gradient scaling"}),
    ("amp_foreach_non_finite_check_and_unscale", {"unscales": True}),
    (f"scaled_dot_product_attention {_RECURRENT}", {"drops": True}),
    ("linear matmul mm bmm addmm baddbmm", {"multiplies": True}),
    (_PRODUCTS, {"engine": "matmul"}),
    (f"conv?d conv_transpose?d convolution {_RECURRENT} *_cell", {"engine": "conv"}),
    (f"{_VIEWS} {_GATHERS} {_CASTS} {_CONSTRUCTORS}", {"moves": True, "pointwise": True, "selects": True}),
    (f"{_GATHERS} {_CASTS}", {"gathers": True}),
    (f"{_CASTS} {_CONSTRUCTORS}", {"casts": True}),
    (f"{_ARITHMETIC} {_FUNCTIONS} {_ACTIVATIONS}", {"pointwise": True}),
    (f"{_ACTIVATIONS} {_LOSSES}", {"cancels": True, "saturates": True}),
    ("interpolate upsample* grid_sample*", {"resamples": True}),
    ("layer_norm native_layer_norm embedding", {"sums_narrowly": True}),
    ("conv2d conv_transpose2d convolution", {"transforms": True}),
    ("*batch_norm* instance_norm fused_*", {"decays": True}),
    ("*batch_norm*", {"sums_channels": True}),
    ("native_batch_norm* cudnn_batch_norm", {"ignored": (1, 2, 3)}),
    (f"{_EXTREMES} topk kthvalue *max_pool*", {"ties": True, "selects": True}),
    (_EXTREMES, {"axis": 1}),
    ("topk kthvalue", {"axis": 2}),
    ("sort argsort topk", {"ranks": True}),
    ("svd linalg_svd", {"signs": True, "loose": (0, 2)}),
    ("eigh linalg_eigh", {"signs": True, "loose": (1,)}),
    ("qr linalg_qr", {"signs": True, "loose": (0,)}),
    ("*eig *eigvals *lu_factor* lu linalg_lu *ldl_factor* geqrf *lstsq lobpcg", {"loose": (0, 1, 2, 3)}),
    ("nansum nanmean nll_loss index_put scatter relu6 hardtanh threshold", {"selects": True}),
    ("clamp clamp_m?? clip nan_to_num maximum minimum max min", {"clips": True}),
    ("*softmax softmin exp exp2 expm1 erf erfc atan *attention*", {"saturates": True}),
    ("exp exp2 expm1 cosh", {"explodes": True}),
    (
        "isnan isinf isfinite isneginf isposinf isclose eq ne lt le gt ge any all *_like new_*",
        {"inspects": True},
    ),
    ("sub subtract rsub", {"subtracts": True}),
    ("mul multiply div divide true_divide outer ger matmul mm bmm einsum", {"scales": True}),
    ("add sub subtract mul multiply outer cat concat concatenate *stack", {"promotes": True}),
    ("sin cos tan polar", {"magnifies": (ANGLE, RAMP, FACTOR)}),
    ("*softmax *attention* cumprod grid_sample*", {"magnifies": (RAMP,)}),
    ("sqrt rsqrt reciprocal div divide true_divide", {"magnifies": (DIFFERENCE,)}),
    ("log log2 log10", {"magnifies": (DIFFERENCE, NEAR_ONE)}),
    ("add sub subtract addcmul addcdiv lerp fused_*", {"adds": True}),
    (
        "arange linspace cumsum add sub subtract rsub mul multiply pow square sum matmul mm bmm",
        {"counts": True},
    ),
]


@cache
def traits_of(op: str) -> Traits:
    """The traits of `op`, which its in-place and foreach forms share."""
    name = plain_name(op).removeprefix("foreach_")
    traits = Traits()
    for patterns, special in _ROWS:
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            traits = replace(traits, **special)
    return traits


def plain_name(op: str) -> str:
    """The name that an op shares with its in-place form."""
    return op.strip("_")
