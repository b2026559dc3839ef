"""The deviations of the back ends that opscope knows. docs/judging.md lists them."""

from __future__ import annotations

import math

from opscope.hooks.ops import families
from opscope.hooks.vendors.deviation import Deviation

_16_BITS = ("float16", "bfloat16")
_MOMENTUM = 2500  # Half an ulp of 0.9999, relative to 0.0001.
_RUNNING_TOTAL = 10  # Enough for a few hundred terms of random sign. Longer sums are far off, and reported.
_KEEPS_A_TOTAL = "may keep a running total in 16 bits"
_ATOMIC = "PyTorch's kernel adds atomically in the result's dtype; not measured"
_WINDOWED = f"{families.AVERAGE_POOLS} {families.CONVOLUTIONS}"
_H200 = "measured with PyTorch 2.11 on an H200"
_CPU = "measured with PyTorch 2.13"
_MINDSPORE = "measured with MindSpore 2.10"


def _momentum(device: str, source: str) -> Deviation:
    return Deviation(
        device=device,
        ops=f"{families.BATCH_NORMS} instance_norm",
        phases=("forward",),
        inputs=(1, 2, 3, 4),
        dtypes=("float32",),
        bound=_MOMENTUM,
        factor_above=0.9,
        cause="rounds its momentum to float32 before it takes it from 1",
        source=source,
    )


CUDA = (
    Deviation(
        device="cuda",
        ops="conv2d conv_transpose2d convolution",
        filters=((3, 3), (5, 5)),
        dtypes=("float32",),
        bound=400,  # Weight gradients were up to 240 off.
        spreads=True,
        cause="may use Winograd's transforms, which spread each result's rounding over its neighbours",
        source=_H200,
    ),
    _momentum("cuda", _H200),
    Deviation(
        device="cuda",
        ops=families.FUSED_OPTIMIZERS,
        dtypes=("float32",),
        bound=_MOMENTUM,
        factor_above=0.9,
        cause="rounds its betas to float32 before it takes them from 1",
        source=_H200,
    ),
    Deviation(
        device="cuda",
        ops=families.PRODUCTS,
        dtypes=_16_BITS,
        bound=4,
        terms=(256, math.inf),
        cause="may add up the parts of a long sum in 16 bits",
        source="PyTorch's notes on numerical accuracy: allow_fp16_reduced_precision_reduction",
    ),
    Deviation(
        device="cuda",
        ops="index_add scatter_add",
        phases=("forward",),
        dtypes=_16_BITS,
        bound=_RUNNING_TOTAL,
        cause=_KEEPS_A_TOTAL,
        source=_ATOMIC,
    ),
    Deviation(
        device="cuda",
        ops="gather index_select take_along_dim repeat_interleave pad",
        phases=("backward",),
        dtypes=_16_BITS,
        bound=_RUNNING_TOTAL,
        cause=_KEEPS_A_TOTAL,
        source=_ATOMIC,
    ),
)
CPU = (
    _momentum("cpu", _CPU),
    Deviation(
        device="cpu",
        ops=f"index_put put fold addbmm {families.in_any_rank('conv_transpose{}d')}",
        phases=("forward",),
        dtypes=_16_BITS,
        bound=_RUNNING_TOTAL,
        cause=_KEEPS_A_TOTAL,
        source=_CPU,
    ),
    Deviation(
        device="cpu",
        ops=f"embedding embedding_bag getitem take unfold pad {_WINDOWED}",
        phases=("backward",),
        dtypes=_16_BITS,
        bound=_RUNNING_TOTAL,
        cause=_KEEPS_A_TOTAL,
        source=_CPU,
    ),
    *(
        Deviation(
            device="cpu",
            ops=families.LAYER_NORMS,
            phases=("backward",),
            inputs=(1, 2),
            terms=terms,
            dtypes=_16_BITS,
            bound=bound,
            cause="sums its parameters' gradients in 16 bits",
            source=_CPU,
        )
        # Equal terms round alike, and may lose a quarter of an ulp each. At 256, a bfloat16 total stalls.
        for terms, bound in (((0, 256), 256 / 4), ((257, math.inf), _RUNNING_TOTAL))
    ),
    Deviation(
        device="cpu",
        framework="mindspore",
        ops="exp elu selu softmax log_softmax logsumexp cross_entropy",
        dtypes=("float32",),
        bound=32,  # It was up to 3e-6 off.
        cause="takes exp from a short polynomial",
        source=_MINDSPORE,
    ),
    Deviation(
        device="cpu",
        framework="mindspore",
        ops="tanh",
        dtypes=("float32",),
        bound=1000,  # It was up to 1e-4 off.
        cause="is a short polynomial",
        source=_MINDSPORE,
    ),
)
