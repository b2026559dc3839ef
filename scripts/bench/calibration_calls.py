"""The calls that an audit gives its judge, recorded once and kept in build/calibration."""

import pickle
import random
import warnings
from collections import Counter
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from opscope.hooks.auditing.engine import auditing
from opscope.hooks.auditing.judgement import Judgement
from opscope.hooks.auditing.reference.process import REFERENCE
from opscope.hooks.recording.filters import Filters

CACHE = Path(__file__).parents[2] / "build" / "calibration"
SAMPLES = 3
_LEFT_OUT = ("sparse", "jiterator")


class Recording(NamedTuple):
    calls: list
    """Pairs of an `OpCall` and the `Results` that PyTorch gave."""
    unjudged: Counter
    """The records that never reach the judge, by reason."""


def cached(name, make):
    path = CACHE / f"{name}.pickle"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(make()))
    return pickle.loads(path.read_bytes())


def recorded(program):
    recording = Recording([], Counter())

    def keep(call, got, *_, **__):
        recording.calls.append(pickle.loads(pickle.dumps((call, got))))
        return Judgement(0.0)

    def count(update):
        recording.unjudged.update(each.reason for each in update.unchecked)

    with mock.patch.multiple(REFERENCE, judge=keep, warm_up=mock.DEFAULT), auditing(count, Filters(), {}):
        program()
    return recording


def opinfo(dtype, fraction, seed):
    """A recording for each of a random `fraction` of the ops in PyTorch's OpInfo database, by name."""
    recordings = cached(f"opinfo-{dtype}", partial(_record_opinfo, getattr(torch, dtype)))
    chosen = random.Random(seed).sample(sorted(recordings), round(fraction * len(recordings)))
    return {name: recordings[name] for name in sorted(chosen)}


def _record_opinfo(dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    recordings = {}
    for op in op_db:
        if op.supports_dtype(dtype, "cpu") and not any(word in op.full_name for word in _LEFT_OUT):
            torch.manual_seed(0)
            differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
            samples = list(op.sample_inputs("cpu", dtype, requires_grad=differentiable))
            chosen = samples[:1] + random.Random(0).sample(samples[1:], len(samples[1:SAMPLES]))
            recordings[op.full_name] = recorded(partial(_run_samples, op, chosen))
    return recordings


def _run_samples(op, samples):
    for sample in samples:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            results = torch.utils._pytree.tree_leaves(op(sample.input, *sample.args, **sample.kwargs))
            ends = [each for each in results if isinstance(each, torch.Tensor) and each.requires_grad]
            ends = [each for each in ends if each.layout == torch.strided and not each.is_complex()]
            torch.autograd.backward(ends, [torch.randn_like(each) for each in ends])
