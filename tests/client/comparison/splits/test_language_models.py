"""A Llama with and without a cache, and with its texts alone, padded and packed."""

import runpy
from types import SimpleNamespace

import pytest
import torch

from opscope.client import compare
from opscope.hooks import capture

pytestmark = pytest.mark.slow
ATTENTION = "model.layers.0.self_attn"
in_both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture(scope="module")
def runs(programs):
    return SimpleNamespace(**runpy.run_path(str(programs / "generation_runs.py")))


def trace_of(function, *args, **kwargs):
    with capture(tensors=True) as trace:
        function(*args, **kwargs)
    return trace


def first_blamed(a, b):
    return [finding.module for finding in compare(a, b).findings[:1]]


@in_both_dtypes
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_cache_is_clean_and_wrong_positions_are_blamed_on_their_table(runs, dtype, attention):
    model = runs.llama(dtype=dtype, spread=0.2, attention=attention)
    plain, cached = (trace_of(runs.generate, model, cached, forced=True) for cached in (False, True))
    assert first_blamed(plain, cached) == first_blamed(cached, plain) == []
    wrong = trace_of(runs.generate, model, True, restart_positions=True)
    assert first_blamed(trace_of(runs.generate, model, False), wrong) == ["model.rotary_emb"]


@in_both_dtypes
@pytest.mark.parametrize("form", ["padded", "packed"])
def test_a_pad_token_that_occurs_in_the_text_is_no_finding_and_a_lost_mask_is(runs, dtype, form):
    batched = getattr(runs, form)
    model = runs.llama(dtype=dtype)
    alone, right = trace_of(runs.alone, model), trace_of(batched, model)
    assert first_blamed(alone, right) == first_blamed(right, alone) == []
    assert first_blamed(alone, trace_of(batched, model, masked=False)) == [ATTENTION]


def test_rounding_that_gathers_in_a_deep_model_is_no_finding(runs):
    plain = trace_of(runs.generate, runs.llama(24), False, steps=3, forced=True)
    cached = trace_of(runs.generate, runs.llama(24, torch.bfloat16), True, steps=3, forced=True)
    report = compare(plain, cached)
    assert (report.findings, report.complete) == ([], True)
    assert max(record.error for record in report.records) > 0.01
