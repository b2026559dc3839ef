"""Alignment of runs that repeat one op, where only the values tell the extra calls from the others."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opscope.client import compare
from opscope.hooks import capture, wrap_primitive

pytestmark = pytest.mark.numpy1

negate = wrap_primitive(np.negative, "negate")


def trace_of(values):
    with capture() as trace:
        for value in values:
            negate(np.full(3, 1.01**value))
    return trace


def paired(own, others):
    report = compare(trace_of(own), trace_of(others))
    numbers = [[int(name.split(".")[1]) for name in (row.record, row.partner)] for row in report.records]
    assert report.findings == []
    assert len(report.unmatched) == len(own) + len(others) - 2 * len(numbers)
    return [(own[i], others[j]) for i, j in numbers]


@settings(max_examples=30)
@given(st.sets(st.integers(0, 29), max_size=20), st.booleans())
def test_extra_calls_on_either_side_are_left_over(missing, swapped):
    whole = list(range(30))
    part = [value for value in whole if value not in missing]
    assert paired(*((whole, part) if swapped else (part, whole))) == [(value, value) for value in part]


def test_one_extra_call_on_each_side_does_not_shift_the_rest():
    assert paired(list(range(20)), list(range(1, 21))) == [(value, value) for value in range(1, 20)]


def test_long_runs_stay_aligned_past_a_burst_of_extra_calls():
    part = [value for value in range(1500) if not 200 <= value < 900 and value % 50]
    assert paired(part, list(range(1500))) == [(value, value) for value in part]
