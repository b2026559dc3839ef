"""How sharp the judge is, and how often it is wrong, beside `torch.testing.assert_close` against float64.

- `ops`: PyTorch's OpInfo samples as they are, and with each call's result or gradient made wrong on purpose.
- `steps`: the same for the calls of training steps, some with kernels that round differently.
- `audits`: whole audits of those steps, of which any finding is a false alarm.

The first two record their calls once, in build/calibration, and call the judge in this process.
"""

import argparse
import random
import statistics
import warnings
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from calibration_calls import cached, opinfo, recorded
from calibration_models import HELD_OUT, TUNING, settings_for, training_step
from rich.console import Console
from rich.table import Table

from opscope.client import audit
from opscope.hooks.adapters.torch.tensors import ADAPTER as TENSORS
from opscope.hooks.auditing.accuracy.deviations import deviations_for
from opscope.hooks.auditing.accuracy.op_class import OpClass, class_of, refined
from opscope.hooks.auditing.accuracy.pair import paired
from opscope.hooks.auditing.accuracy.precision import widened
from opscope.hooks.auditing.opinions.review import Review
from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.frameworks.replayer import Replayer

FAULTS = {"float32": 1e-4, "bfloat16": 5e-2, "float16": 1e-2}
"""The relative size of the fault that is planted in each dtype."""
LADDER = [1e-7 * 2 ** (step / 2) for step in range(44)]
"""The sizes among which the smallest fault that is found is sought."""
LADDER_CALLS = 25
REPLAYER = adapter("torch", Replayer)
REVIEW = Review()


def judge(call, got):
    """With its second opinions, as in an audit."""
    return REVIEW.judge(call, got, None, (), None, deviations_for(call))


def judge_blames(call, got):
    return judge(call, got).fault is not None


def assert_close_blames(call, got):
    """Against the float64 replay rounded to the result's dtype, with that dtype's default tolerances."""
    tensor = TENSORS.from_numpy
    try:
        pairs = paired(call, got, REPLAYER.replay(REPLAYER.resolve(call), call.mapped(widened), wide=True))
    except Exception:  # With no replay there is nothing to assert.
        return False
    try:
        for pair in pairs:
            torch.testing.assert_close(
                tensor(pair.got.copy()), tensor(pair.expected.astype(pair.got.dtype)), equal_nan=True
            )
    except AssertionError:
        return True
    return False


def position_to_bend(got):
    """The first result that is a float with a finite element of ordinary size. None if there is none."""
    for position, array in enumerate(got.outputs):
        if array is not None and array.dtype.name in FAULTS:
            sizes = np.abs(widened(array))
            least, most = (1e-3, 6e4) if array.dtype == np.float16 else (1e-30, 1e30)
            if least < sizes.max(initial=0, where=np.isfinite(sizes)) < most:
                return position
    return None


def bent(got, size, whole):
    position = position_to_bend(got)
    values = widened(got.outputs[position])
    largest = np.unravel_index(np.nan_to_num(np.abs(values), posinf=0).argmax(), values.shape)
    values[... if whole else largest] *= 1 + size
    outputs = list(got.outputs)
    outputs[position] = values.astype(outputs[position].dtype)
    return replace(got, outputs=outputs)


def smallest_found(call, got, whole):
    low, high = 0, len(LADDER) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (
            (low, middle) if judge_blames(call, bent(got, LADDER[middle], whole)) else (middle + 1, high)
        )
    return LADDER[low]


class Tally:
    """Counts by dtype and class of op."""

    def __init__(self, options):
        self._options, self._shown = options, set()
        self._counts = defaultdict(Counter)
        self._bendable = defaultdict(list)

    def add(self, name, call, got, plants):
        position = position_to_bend(got)
        dtype = "other" if position is None else got.outputs[position].dtype.name
        row = dtype, class_of(call, refined(call, REPLAYER.traits(call))).value
        counts, judgement = self._counts[row], judge(call, got)
        title = f"{name}: {call.op} {'backward' if call.backward else 'forward'}, {dtype}"
        counts.update(
            calls=1, blamed=judgement.fault is not None, close_blamed=assert_close_blames(call, got)
        )
        if judgement.fault:
            if title not in self._shown:
                self._shown.add(title)
                print(f"blamed  {title}: {judgement.fault.message} ({judgement.score:.3g} allowances)")
        elif plants and not self._options.clean and position is not None and judgement.reason != "random":
            self._bendable[row].append((call, got))
            for whole in (True, False):
                wrong = bent(got, FAULTS[dtype], whole)
                verdict = judge(call, wrong)
                counts.update(
                    faults=1, found=bool(verdict.fault), close_found=assert_close_blames(call, wrong)
                )
                if self._options.misses and not verdict.fault:
                    why = verdict.reason or f"{verdict.score:.2f} allowances"
                    print(f"missed  {title}{list(wrong.outputs[position].shape)}, whole={whole}: {why}")

    def show(self, title):
        columns = [
            "dtype",
            "class",
            "calls",
            "blamed",
            "by assert_close",
            "faults",
            "found",
            "by assert_close",
        ]
        table = Table(*columns, "smallest, whole", "smallest, one element", title=title)
        for dtype in (*FAULTS, "other"):
            rows = [(dtype, each.value) for each in OpClass if (dtype, each.value) in self._counts]
            for row in rows:
                table.add_row(*row, *_cells(self._counts[row]), *self._smallest(row))
            if rows:
                total = sum((self._counts[row] for row in rows), Counter())
                table.add_row(dtype, "all", *_cells(total), end_section=True)
        Console(width=150).print(table)

    def _smallest(self, row):
        """The median over some calls."""
        calls = self._bendable[row]
        if not calls or not self._options.smallest:
            return []
        chosen = random.Random(self._options.seed).sample(calls, min(LADDER_CALLS, len(calls)))
        sizes = ([smallest_found(call, got, whole) for call, got in chosen] for whole in (True, False))
        return [f"{statistics.median(each):.2g}" for each in sizes]


def _cells(counts):
    found = (
        f"{counts[key] / counts['faults']:.1%}" if counts["faults"] else ""
        for key in ("found", "close_found")
    )
    return *(str(counts[key]) for key in ("calls", "blamed", "close_blamed", "faults")), *found


def ops(options):
    tally, unjudged = Tally(options), Counter()
    for dtype in options.dtypes:
        for name, recording in opinfo(dtype, options.fraction, options.seed).items():
            unjudged += recording.unjudged
            for call, got in recording.calls:
                tally.add(name, call, got, plants=True)
    tally.show("OpInfo")
    print("Never replayed:", dict(unjudged))


def steps(options):
    tally, chance = Tally(options), random.Random(options.seed)
    for name, build, setting in _steps(options):
        recording = cached(
            f"{name}-{setting}-{options.seed}", partial(_record_step, build, setting, options.seed)
        )
        for call, got in recording.calls:
            tally.add(f"{name} in {setting}", call, got, plants=chance.random() < options.planted)
    tally.show("Training steps")


def audits(options):
    counts = Counter()
    for name, build, setting in _steps(options):
        with training_step(build, setting, options.seed) as step, audit() as report:
            step()
        counts.update(audits=1, records=report.checked, alarms=bool(report.findings))
        for finding in report.findings:
            print(f"{finding.kind}  {name} in {setting}: {finding.record}: {finding.message}")
    print("{alarms} of {audits} audits have a finding; {records:,} records checked".format_map(counts))


def _steps(options):
    models = HELD_OUT if options.held_out else TUNING
    every = [(name, build, setting) for name, build in models.items() for setting in settings_for(name)]
    chosen = random.Random(options.seed).sample(range(len(every)), round(options.fraction * len(every)))
    return [every[number] for number in sorted(chosen)]


def _record_step(build, setting, seed):
    with training_step(build, setting, seed) as step:
        return recorded(step)


def main():
    parts = {part.__name__: part for part in (ops, steps, audits)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=parts, default=[*parts])
    parser.add_argument("--fraction", type=float, default=0.25, help="of the ops, and of the steps")
    parser.add_argument("--seed", type=int, default=0, help="for that choice, and for the steps' weights")
    parser.add_argument(
        "--dtypes", nargs="+", choices=FAULTS, default=[*FAULTS], help="of the OpInfo samples"
    )
    parser.add_argument("--planted", type=float, default=0.05, help="the share of a step's calls made wrong")
    parser.add_argument("--held-out", action="store_true", help="take the architectures that set nothing")
    parser.add_argument("--smallest", action="store_true", help="also seek the smallest fault that is found")
    parser.add_argument("--clean", action="store_true", help="plant no faults")
    parser.add_argument("--misses", action="store_true", help="list the faults that pass")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for part in options.parts:
        parts[part](options)


if __name__ == "__main__":
    main()
