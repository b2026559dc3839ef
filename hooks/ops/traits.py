"""What is special about each of a framework's own ops. The audit and the comparison both read this table.

An op with no row, and any op of a user's, is a smooth function of several stages with one right answer.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, fields, replace
from typing import Literal, NamedTuple

from opscope.hooks.ops import families as ops

RANDOM = "random"
UNINITIALISED = "uninitialised memory"
GRADIENT_SCALING = "gradient scaling"
STORAGE_VIEW = "view of raw storage"
OUTSIDE_INPUTS = "reads memory outside its inputs"
NOT_UNIQUE = "more than one right answer"


class Rounding(enum.Enum):
    """A loss of precision that is harmless until something magnifies it."""

    ANGLE = "an angle is rounded coarsely"
    DIFFERENCE = "a difference cancels"
    NEAR_ONE = "small values vanish beside 1"
    RAMP = "evenly spaced values merge"
    FACTOR = "a factor of large values is rounded"
    UPDATE = "an update is lost, which its own repetition magnifies"


class Reduction(enum.Enum):
    SUM = enum.auto()
    MEAN = enum.auto()
    LOSS = enum.auto()


class Part(enum.Enum):
    """Of a function: its value, and so its slope too, or its slope alone."""

    VALUE = enum.auto()
    SLOPE = enum.auto()


class Setting(NamedTuple):
    """A parameter, with some of its values. None stands for its default."""

    position: int
    name: str
    values: tuple[object, ...]


@dataclass(frozen=True, slots=True)
class Traits:
    # How it is replayed.
    skip: str = ""
    """Why it never is."""
    random: bool = False
    """It draws random numbers, at least in training."""
    drops: bool = False
    """It has dropout inside, and is judged on a rerun without."""
    engine: Literal["", "matmul", "conv", "rnn"] = ""
    """The precision setting that may round its inputs, as TF32 does."""
    multiplies: bool = False
    """It is one matrix product, so replaying its backward needs no forward result."""

    # What it computes.
    moves: bool = False
    """It only moves or picks values, so a replay in their own dtype gives the same bits."""
    moves_if: Setting | None = None
    """When it does, if that depends on an argument."""
    gathers: bool = False
    """It may move one value to many places, so its backward is a sum."""
    casts: bool = False
    overwrites: bool = False
    """It writes to its first argument without reading it."""
    pointwise: bool = False
    """Each result comes from a few inputs, so large neighbours excuse no error."""
    elementary: bool = False
    """It is one function of a math library, with no intermediate value to round."""
    elementary_if: Setting | None = None
    """When it is, if an argument can add a second step."""
    multilinear: bool = False
    """Each result is a sum of products of its inputs' elements. Only a subtraction negates some."""
    chains: bool = False
    """With more than two inputs it is several products in a row."""
    rounds_products: bool = False
    """It may be a multiplication and then a sum, on any device."""
    scatters: bool = False
    """It adds each term straight into its result."""
    convolves: bool = False
    reduction: Reduction | None = None
    attends: bool = False
    layered: bool = False
    """It is a whole layer, or several."""
    resamples: bool = False
    """It computes coordinates, whose rounding grows with the size of the image."""
    per_channel: bool = False
    """Its statistics are sums over the axes other than the second."""

    # Where it is ill-conditioned.
    adds_one: bool = False
    """Its usual formula adds 1 to something, so a tiny result is only as accurate as 1 is."""
    cancels: bool = False
    """It is a sum of a few terms of either sign."""
    centres: bool = False
    """It subtracts its input's mean."""
    root_of_squares: bool = False
    """It sums squares, which underflow long before its result would."""
    logarithm: bool = False
    steep: bool = False
    """Its condition number grows with its input."""
    pole: Part | None = None
    """What is unbounded where its last input nears 0."""
    jump: Part | None = None
    """What is discontinuous."""

    # Which of its results are not unique.
    ignored: tuple[int, ...] = ()
    """Outputs that are workspace, with no right value."""
    ties: bool = False
    """It picks among elements, and any of several equal ones is right."""
    axis: int | None = None
    """With `ties`: the position of the argument that names the axis. None for pooling."""
    indices: int = 1
    """With `ties`: which output says what was picked."""
    flattens: bool = False
    """With `ties`: without an axis it picks from the whole tensor, not along the last axis."""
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

    # How it can lose precision.
    adds: bool = False
    """It adds to its first argument."""
    counts: bool = False
    """It is a way to compute positions, or other whole numbers."""
    subtracts: bool = False
    divides: bool = False
    scales: bool = False
    """It multiplies or divides, so a factor's relative error is its result's too."""
    promotes: bool = False
    """It casts an integer input to the dtype of the floats beside it."""
    magnifies: tuple[Rounding, ...] = ()
    """Which roundings of its last input ruin its result."""


_COPIES = f"{ops.VIEWS} {ops.REARRANGEMENTS} {ops.GATHERS} {ops.CASTS} {ops.CONSTRUCTORS}"
_LAYERS = f"{ops.ATTENTIONS} {ops.RECURRENT} {ops.CELLS} transformer_encoder_layer_fwd"
_PICKS = f"{ops.EXTREMES} topk kthvalue {ops.MAX_POOLS}"
_WHOLE = Setting(1, "decimals", (None, 0))

_ROWS: list[tuple[str, Traits]] = [
    # How it is replayed.
    (ops.DRAWS, Traits(skip=RANDOM, random=True, overwrites=True)),
    (ops.DROPOUTS, Traits(random=True)),
    (ops.ALLOCATIONS, Traits(skip=UNINITIALISED)),
    ("as_strided set", Traits(skip=STORAGE_VIEW)),
    ("as_strided_copy as_strided_scatter", Traits(skip=OUTSIDE_INPUTS)),
    ("amp_update_scale", Traits(skip=GRADIENT_SCALING)),
    ("amp_foreach_non_finite_check_and_unscale", Traits(skip=GRADIENT_SCALING, unscales=True)),
    (f"scaled_dot_product_attention {ops.RECURRENT}", Traits(drops=True)),
    (ops.MATMULS, Traits(multiplies=True)),
    (f"{ops.PRODUCTS} bilinear multi_dot chain_matmul matrix_power cdist", Traits(engine="matmul")),
    (f"{ops.ATTENTIONS} transformer_encoder_layer_fwd", Traits(engine="matmul")),
    (ops.CONVOLUTIONS, Traits(engine="conv")),
    (ops.RECURRENT, Traits(engine="rnn")),
    (ops.CELLS, Traits(engine="matmul")),
    # What it computes.
    (_COPIES, Traits(moves=True, pointwise=True, selects=True)),
    (ops.NEAREST, Traits(moves=True, selects=True)),
    (f"{ops.GATHERS} {ops.CASTS} {ops.NEAREST}", Traits(gathers=True)),
    ("interpolate upsample", Traits(moves_if=Setting(3, "mode", (None, "nearest", "nearest-exact")))),
    ("index_put put", Traits(moves_if=Setting(3, "accumulate", (None, False)))),
    ("scatter", Traits(moves_if=Setting(4, "reduce", (None,)))),
    (f"{ops.CASTS} {ops.CONSTRUCTORS}", Traits(casts=True)),
    ("copy fill zero", Traits(overwrites=True)),
    (f"{ops.FUNCTIONS} {ops.SPECIAL_FUNCTIONS}", Traits(pointwise=True, elementary=True)),
    (f"add {ops.SUBTRACTIONS}", Traits(elementary_if=Setting(2, "alpha", (None, 1)))),
    (ops.DIVISIONS, Traits(elementary_if=Setting(2, "rounding_mode", (None,)))),
    ("round", Traits(elementary_if=_WHOLE, moves_if=_WHOLE)),
    (ops.FORMULAS, Traits(pointwise=True)),
    (f"{ops.SUMS} {ops.MEANS} {ops.PRODUCTS} outer ger kron addr", Traits(multilinear=True)),
    (f"add {ops.SUBTRACTIONS} mul multiply", Traits(multilinear=True)),
    (ops.SCATTERED_SUMS, Traits(multilinear=True, scatters=True)),
    ("einsum", Traits(chains=True)),
    ("einsum tensordot inner vecdot", Traits(rounds_products=True)),
    (ops.CONVOLUTIONS, Traits(multilinear=True, convolves=True)),
    (ops.SUMS, Traits(reduction=Reduction.SUM)),
    (f"{ops.MEANS} std_mean var_mean", Traits(reduction=Reduction.MEAN)),
    (ops.LOSSES, Traits(reduction=Reduction.LOSS)),
    (ops.ATTENTIONS, Traits(attends=True)),
    (_LAYERS, Traits(layered=True)),
    (f"{ops.INTERPOLATIONS} {ops.GRID_SAMPLES}", Traits(resamples=True)),
    (f"{ops.BATCH_NORMS} instance_norm", Traits(per_channel=True, centres=True)),
    # Where it is ill-conditioned.
    (f"{ops.ACTIVATIONS} {ops.LOG_LOSSES}", Traits(adds_one=True, saturates=True)),
    ("erf log_softmax logsumexp logcumsumexp", Traits(adds_one=True, saturates=True)),
    ("cosine_similarity cosine_embedding_loss", Traits(adds_one=True, saturates=True)),
    (f"add {ops.SUBTRACTIONS} {ops.UPDATES} diff cross", Traits(cancels=True)),
    (f"{ops.LAYER_NORMS} group_norm native_group_norm var var_mean std std_mean", Traits(centres=True)),
    (ops.NORMS, Traits(root_of_squares=True)),
    (ops.LOGARITHMS, Traits(logarithm=True)),
    ("exp exp2 expm1 sin cos tan sinh cosh polar sigmoid tanh", Traits(steep=True)),
    (f"{ops.SOFTMAXES} {ops.CROSS_ENTROPIES}", Traits(steep=True)),
    (f"{ops.DIVISIONS} {ops.LOGARITHMS} reciprocal rsqrt addcdiv atan2", Traits(pole=Part.VALUE)),
    ("sqrt", Traits(pole=Part.SLOPE)),
    ("round floor ceil trunc sign sgn frac fmod remainder floor_divide heaviside", Traits(jump=Part.VALUE)),
    ("fake_quantize_per_tensor_affine fake_quantize_per_channel_affine", Traits(jump=Part.VALUE)),
    ("quantize_per_tensor quantize_per_channel", Traits(jump=Part.VALUE)),
    (f"unique unique_consecutive histc histogram histogramdd {ops.SOLVERS}", Traits(jump=Part.VALUE)),
    ("relu relu6 leaky_relu prelu rrelu rnn_relu rnn_relu_cell threshold abs", Traits(jump=Part.SLOPE)),
    ("hardtanh hardswish hardsigmoid hardshrink softshrink l1_loss msort", Traits(jump=Part.SLOPE)),
    (f"{ops.CLAMPS} {_PICKS} {ops.GRID_SAMPLES}", Traits(jump=Part.SLOPE)),
    # Which of its results are not unique.
    (ops.NATIVE_BATCH_NORMS, Traits(ignored=(1, 2, 3))),
    (_PICKS, Traits(ties=True, selects=True)),
    (ops.EXTREMES, Traits(axis=1)),
    ("topk kthvalue", Traits(axis=2)),
    ("argmax argmin", Traits(indices=0, flattens=True)),
    ("argsort", Traits(indices=0)),
    ("sort argsort topk", Traits(ranks=True)),
    ("svd linalg_svd", Traits(signs=True, loose=(0, 2))),
    ("eigh linalg_eigh", Traits(signs=True, loose=(1,))),
    ("qr linalg_qr", Traits(signs=True, loose=(0,))),
    ("eig eigvals linalg_eig linalg_eigvals geqrf lstsq linalg_lstsq lobpcg", Traits(loose=(0, 1, 2, 3))),
    ("lu linalg_lu lu_factor lu_factor_ex ldl_factor ldl_factor_ex", Traits(loose=(0, 1, 2, 3))),
    # What becomes of a NaN or Inf.
    ("nansum nanmean nll_loss index_put scatter relu6 hardtanh threshold", Traits(selects=True)),
    (f"{ops.CLAMPS} max min", Traits(clips=True)),
    (f"{ops.SOFTMAXES} softmin exp exp2 expm1 erfc atan {ops.ATTENTIONS}", Traits(saturates=True)),
    ("exp exp2 expm1 cosh", Traits(explodes=True)),
    (f"isnan isinf isfinite isneginf isposinf isclose {ops.COMPARISONS} any all", Traits(inspects=True)),
    ("empty_like zeros_like ones_like full_like rand_like randn_like randint_like", Traits(inspects=True)),
    ("new_empty new_empty_strided new_zeros new_ones new_full new_tensor", Traits(inspects=True)),
    # How it can lose precision.
    (f"add sub subtract {ops.UPDATES} {ops.FUSED_OPTIMIZERS}", Traits(adds=True)),
    (f"arange linspace cumsum add {ops.SUBTRACTIONS} mul multiply pow square", Traits(counts=True)),
    ("sum matmul mm bmm", Traits(counts=True)),
    (ops.SUBTRACTIONS, Traits(subtracts=True)),
    (ops.DIVISIONS, Traits(divides=True)),
    (f"mul multiply {ops.DIVISIONS} outer ger matmul mm bmm einsum", Traits(scales=True)),
    (f"add sub subtract mul multiply outer {ops.JOINS}", Traits(promotes=True)),
    ("sin cos tan polar", Traits(magnifies=(Rounding.ANGLE, Rounding.RAMP, Rounding.FACTOR))),
    (f"{ops.SOFTMAXES} {ops.ATTENTIONS} cumprod {ops.GRID_SAMPLES}", Traits(magnifies=(Rounding.RAMP,))),
    (f"sqrt rsqrt reciprocal {ops.DIVISIONS}", Traits(magnifies=(Rounding.DIFFERENCE,))),
    (ops.LOGARITHMS, Traits(magnifies=(Rounding.DIFFERENCE, Rounding.NEAR_ONE))),
]


def _by_name(rows: list[tuple[str, Traits]]) -> dict[str, Traits]:
    """Each op has what every row that names it sets."""
    table: dict[str, Traits] = {}
    for names, row in rows:
        special = {f.name: value for f in fields(row) if (value := getattr(row, f.name)) != f.default}
        for name in names.split():
            table[name] = replace(table[name], **special) if name in table else row
    return table


TABLE = _by_name(_ROWS)
_ORDINARY = Traits()


def traits_of(op: str) -> Traits:
    """The traits of a framework's own `op`, which its in-place and foreach forms share."""
    return TABLE.get(plain_name(op).removeprefix("foreach_"), _ORDINARY)


def plain_name(op: str) -> str:
    """The name that an op shares with its in-place form."""
    return op.strip("_")
