"""Second opinions on a framework's own op, whose float64 replay may share the device's bug.

A backward formula is set against finite differences. A forward is set against its definition, computed from
contiguous operands. Both cost several replays, so each kind of call gets them until it has passed once.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opscope.hooks.auditing.accuracy.pair import Pair, paired
from opscope.hooks.auditing.accuracy.precision import largest_finite, widened, working_eps
from opscope.hooks.auditing.judge import judge
from opscope.hooks.auditing.judgement import Fault
from opscope.hooks.auditing.opinions.call_kind import kind_of
from opscope.hooks.auditing.opinions.finite_differences import (
    FORMULA_ERROR,
    Differences,
    as_real,
    random_direction,
    random_shift,
    shifted,
)
from opscope.hooks.auditing.opinions.gradient_check import Discrepancy, check_direction, fault_of, steps_for
from opscope.hooks.auditing.opinions.replayed import (
    differences_in_float64,
    forward_with,
    replay_wide,
    weighted,
    weights_of,
)
from opscope.hooks.auditing.results import Evidence
from opscope.hooks.frameworks.opinions import Opinions
from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.frameworks.replayer import Replayer
from opscope.hooks.ops.arguments import TensorSlot
from opscope.hooks.ops.call import Array, OpCall, Results
from opscope.hooks.ops.traits import Traits
from opscope.hooks.tensors.formats import FLOAT32_EPS, eps_of, limits_of
from opscope.hooks.vendors.deviation import Deviation

_MOST_ELEMENTS = 1 << 24
_SCREENING_STEP = 1e-6
_CERTAINTY = 100
_SAME = 1e-6
_RIGHT_BY_CHANCE = (
    "it writes the product over one of its factors, so its result is undefined. The values were right this "
    "time, but are not at other sizes or on other processors"
)


class BuiltInOpinions:
    def __init__(self) -> None:
        self._passed: set[Hashable] = set()

    def fault_in(
        self, call: OpCall, got: Results, traits: Traits, deviations: Sequence[Deviation]
    ) -> Fault | None:
        """For a call whose results agree with its replay."""
        if traits.multiplies and _overwrites_a_factor(call):
            return Fault("wrong", _RIGHT_BY_CHANCE)
        sizes = [array.size for array in (*call.inputs, *got.outputs) if array is not None]
        if not call.inputs or not 0 < max(sizes) <= _MOST_ELEMENTS or (traits.casts and not call.backward):
            return None
        if (kind := kind_of(call)) in self._passed:
            return None
        function = adapter(call.framework, Replayer).resolve(call)
        try:
            if call.backward:
                fault = _formula_fault(function, call, got, traits)
            else:
                fault = _formulation_fault(function, call, got, traits, deviations)
        except MemoryError:
            raise
        except Exception:  # A decomposition lacks this case, or a step left the domain. The replay stands.
            fault = None
        if fault is None:
            self._passed.add(kind)
        return fault


def _overwrites_a_factor(call: OpCall) -> bool:
    factors = [slot.index for slot in call.template[0][-2:] if isinstance(slot, TensorSlot)]
    return any(call.repeats.get(position, position) in call.changes for position in factors)


def _formula_fault(function: Callable[..., Any], call: OpCall, got: Results, traits: Traits) -> Fault | None:
    if not adapter(call.framework, Opinions).has_true_gradient(call):
        return None
    pairs = paired(call, got, replay_wide(function, call))
    generator = np.random.default_rng(0)
    if _agree_at_a_glance(function, call, pairs, generator):
        return None
    for pair in pairs:
        differences = differences_in_float64(function, call, pair.position, pair.expected)
        # A formula that adds 1 or takes a mean away is no better than an ulp of that, in float64 too.
        cancels = traits.adds_one or traits.centres
        least = FORMULA_ERROR**2 * max(map(largest_finite, weights_of(call))) if cancels else 0.0
        direction = random_direction(differences.point, generator)
        for moving in (direction, direction * (differences.point != 0)):  # Most kinks are at 0.
            found = check_direction(differences, moving, steps_for(eps_of("float64"))).discrepancy
            if found and _is_proof(found, differences, eps_of(pair.dtype), least):
                fault = fault_of(found, differences, call, pair.position, pair.got)
                return replace(fault, message=f"{fault.message}. The formula is wrong in float64 too")
    return None


def _is_proof(found: Discrepancy, differences: Differences, eps: float, least: float) -> bool:
    """Whether the error shows in the device's dtype, at a point where the forward has a derivative.

    At a kink the fourth differences stay large. At the median of equal elements they vanish, but the slopes
    along two directions do not add up to the slope along their sum.
    """
    error = abs(found.measured - found.predicted)
    if error <= max(eps * abs(found.measured), least):
        return False
    share = np.random.default_rng(0).random(found.direction.shape)
    halves = [differences.slope(found.direction * each, found.step) for each in (share, 1 - share)]
    surplus = sum(half.measured[-1] for half in halves) - found.measured
    return bool(abs(surplus) + sum(half.roughness for half in halves) < error / _CERTAINTY)


def _agree_at_a_glance(
    function: Callable[..., Any], call: OpCall, pairs: list[Pair], generator: np.random.Generator
) -> bool:
    """One central difference, with every input moving. Nearly every call passes on that."""
    shifts = {
        p.position: random_shift(as_real(call.inputs[p.position]), _SCREENING_STEP, generator) for p in pairs
    }
    terms = [2 * as_real(pair.expected) * shifts[pair.position] for pair in pairs]

    def outputs_at(sign: int) -> list[Array]:
        values = {n: shifted(widened(call.inputs[n]), sign * shift) for n, shift in shifts.items()}
        return weighted(call, replay_wide(function, forward_with(call, values)).outputs)

    sides = zip(weights_of(call), outputs_at(1), outputs_at(-1), strict=True)
    measured = sum(np.nansum(as_real(weight) * (as_real(high) - as_real(low))) for weight, high, low in sides)
    least = min((size for each in terms if (size := np.linalg.norm(each))), default=0.0)
    return bool(abs(measured - sum(each.sum() for each in terms)) <= FORMULA_ERROR * least)


def _formulation_fault(
    function: Callable[..., Any], call: OpCall, got: Results, traits: Traits, deviations: Sequence[Deviation]
) -> Fault | None:
    formulation = adapter(call.framework, Opinions).formulation(function)
    plain = call.mapped(lambda array: array.copy("C"))
    # A 16-bit layer takes many replays to judge, and none is needed if the two references are the same.
    is_slow = traits.layered and working_eps(call, got, traits) > FLOAT32_EPS
    if is_slow and _are_the_same(replay_wide(function, call), replay_wide(formulation, plain)):
        return None
    fault = judge(plain, got, formulation, (), traits, deviations).fault
    fault = fault or _lost_nan(formulation, plain, got)
    if fault is None or fault.worst is None or fault.kind != "wrong":
        return None
    # A result at the edge of its allowance may fail against any reference. The two must differ themselves.
    worst, replayed = fault.worst, replay_wide(function, call)
    same = (replayed.changed if worst.role == "changed" else replayed.outputs)[worst.position]
    assert same is not None
    if (
        min(abs(part(same[worst.index]) - worst.expected) for part in (np.real, np.imag))
        < worst.allowance / 2
    ):
        return None
    message = f"{fault.message}. The reference is the op's definition: the kernel is wrong in float64 too"
    return replace(fault, message=message)


def _are_the_same(first: Results, second: Results) -> bool:
    return all(
        one is not None
        and other is not None
        and np.allclose(one, other, _SAME, _SAME**2 * largest_finite(one))
        for one, other in zip(first.outputs, second.outputs, strict=True)
    )


def _lost_nan(formulation: Callable[..., Any], call: OpCall, got: Results) -> Fault | None:
    """A result that depends on a NaN must be one. A definition may spread it further, by multiplying by 0."""
    if not any(limits_of(array.dtype) and np.isnan(array).any() for array in call.inputs):
        return None

    def with_nan_as(value: float) -> Results:
        filled = call.mapped(
            lambda a: np.where(np.isnan(a), a.dtype.type(value), a) if a.dtype.kind in "fV" else a
        )
        return replay_wide(formulation, filled)

    low, high = with_nan_as(0.25), with_nan_as(0.75)
    for pair in paired(call, got, replay_wide(formulation, call)):
        lost = (
            np.isnan(pair.expected)
            & np.isfinite(pair.got)
            & (pair.counterpart(low) != pair.counterpart(high))
        )
        if lost.any():
            where = f"{np.count_nonzero(lost):,} of {lost.size:,} elements"
            message = f"{pair.name} is finite in {where} that depend on a NaN of the inputs"
            evidence = Evidence(call, np.where(lost, np.nan, widened(pair.got)), np.zeros(()))
            return Fault("wrong", message, pair.worst(lost), evidence=evidence)
    return None
