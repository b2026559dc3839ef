"""Where a back end is known to be less accurate than the judge allows, by design.

A row applies only to the calls that it describes, and a call that needs one gets a note. A vendor's plug-in
adds its own with `register`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from opscope.hooks.auditing.accuracy.pair import Pair
from opscope.hooks.ops import families
from opscope.hooks.ops.arguments import leaves
from opscope.hooks.ops.call import OpCall
from opscope.hooks.ops.record import BACKWARD, FORWARD
from opscope.hooks.ops.traits import plain_name


@dataclass(frozen=True, slots=True, kw_only=True)
class Deviation:
    device: str
    """A kind of device, such as `cuda`."""
    framework: str = "torch"
    ops: str
    """Their names in a trace, with spaces between."""
    phases: tuple[str, ...] = (FORWARD, BACKWARD)
    dtypes: tuple[str, ...]
    """Those of the result."""
    bound: float
    """The further error, in eps of the result's dtype, relative to the result's scale."""
    cause: str
    """What the kernel does, to follow the op's name in a note."""
    source: str
    """Where the bound was measured or is documented."""
    inputs: tuple[int, ...] = ()
    """It applies only to the gradients or the new values of the inputs at these positions. Empty for all."""
    filters: tuple[tuple[int, ...], ...] = ()
    """For a convolution: the sizes of filter that it applies to. Empty for all."""
    factor_above: float | None = None
    """It applies only to calls with an argument between this and 1."""
    terms: tuple[float, float] = (0, math.inf)
    """It applies only to sums of so many terms, from the first number to the second."""

    def describes(self, call: OpCall) -> bool:
        return (
            (self.device, self.framework) == (call.device, call.framework)
            and (BACKWARD if call.backward else FORWARD) in self.phases
            and call.builtin
            and plain_name(call.op) in self.ops.split()
            and (not self.filters or any(array.shape[2:] in self.filters for array in call.inputs[1:2]))
            and (self.factor_above is None or _has_factor(call, self.factor_above))
        )

    def covers(self, pair: Pair, terms: float) -> bool:
        """Whether it applies to this result of a call that it describes."""
        is_meant = not self.inputs or (pair.role != "output" and pair.position in self.inputs)
        return is_meant and pair.dtype.name in self.dtypes and self.terms[0] <= terms <= self.terms[1]

    def note(self, call: OpCall) -> str:
        return (
            f"On {self.device}, {call.op} {self.cause}. That is a known deviation, so it was allowed "
            f"{self.bound:g} eps more ({self.source})."
        )


_16_BITS = ("float16", "bfloat16")
_MOMENTUM = 2500  # Half an ulp of 0.9999, relative to 0.0001.
_RUNNING_TOTAL = 10  # Enough for a few hundred terms of random sign. Longer sums are far off, and reported.
_KEEPS_A_TOTAL = "may keep a running total in 16 bits"
_ATOMIC = "PyTorch's kernel adds atomically in the result's dtype; not measured"
_WINDOWED = f"{families.AVERAGE_POOLS} {families.CONVOLUTIONS}"
_H200 = "measured with PyTorch 2.11 on an H200"
_CPU = "measured with PyTorch 2.13"
_MINDSPORE = "measured with MindSpore 2.10"

_known = [
    Deviation(
        device="cuda",
        ops="conv2d conv_transpose2d convolution",
        filters=((3, 3), (5, 5)),
        dtypes=("float32",),
        bound=400,  # Weight gradients were up to 240 off.
        cause="may use Winograd's transforms, which spread each result's rounding over its neighbours",
        source=_H200,
    ),
    *(
        Deviation(
            device=device,
            ops=f"{families.BATCH_NORMS} instance_norm",
            phases=(FORWARD,),
            inputs=(1, 2, 3, 4),
            dtypes=("float32",),
            bound=_MOMENTUM,
            factor_above=0.9,
            cause="rounds its momentum to float32 before it takes it from 1",
            source=source,
        )
        for device, source in (("cuda", _H200), ("cpu", _CPU))
    ),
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
        phases=(FORWARD,),
        dtypes=_16_BITS,
        bound=_RUNNING_TOTAL,
        cause=_KEEPS_A_TOTAL,
        source=_ATOMIC,
    ),
    Deviation(
        device="cuda",
        ops="gather index_select take_along_dim repeat_interleave pad",
        phases=(BACKWARD,),
        dtypes=_16_BITS,
        bound=_RUNNING_TOTAL,
        cause=_KEEPS_A_TOTAL,
        source=_ATOMIC,
    ),
    Deviation(
        device="cpu",
        ops=f"index_put put fold addbmm {families.in_any_rank('conv_transpose{}d')}",
        phases=(FORWARD,),
        dtypes=_16_BITS,
        bound=_RUNNING_TOTAL,
        cause=_KEEPS_A_TOTAL,
        source=_CPU,
    ),
    Deviation(
        device="cpu",
        ops=f"embedding embedding_bag getitem take unfold pad {_WINDOWED}",
        phases=(BACKWARD,),
        dtypes=_16_BITS,
        bound=_RUNNING_TOTAL,
        cause=_KEEPS_A_TOTAL,
        source=_CPU,
    ),
    *(
        Deviation(
            device="cpu",
            ops=families.LAYER_NORMS,
            phases=(BACKWARD,),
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
]


def _has_factor(call: OpCall, above: float) -> bool:
    return any(type(leaf) is float and above < leaf < 1 for leaf in leaves(call.template))


def register(deviations: Iterable[Deviation]) -> None:
    """Adds rows to the table of this process, which sends those that describe a call to the judge with it."""
    _known.extend(deviation for deviation in deviations if deviation not in _known)


def deviations_for(call: OpCall) -> list[Deviation]:
    return [deviation for deviation in _known if deviation.describes(call)]
