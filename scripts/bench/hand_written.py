"""Counts the mistakes found in hand-written backward passes, and the right ones blamed.

python scripts/bench/hand_written.py [ROWSxFEATURES ...] [--seeds N]
"""

from __future__ import annotations

import argparse
import itertools
import sys
from collections import Counter
from pathlib import Path

import torch

from opscope.client import audit

sys.path.insert(0, str(Path(__file__).parents[2] / "tests" / "programs"))
import hand_written_kernels as kernels


def outcome(name: str, bug: str | None, *settings: object) -> str:
    with audit(ops=name) as report:
        kernels.step(name, bug, *settings)
    if report.findings:
        return "blamed"
    reasons = [each.reason for each in report.unchecked if each.record.endswith("backward")]
    return reasons[0] if reasons else "passed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["8x64", "32x512"])
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    for dtype, opaque in itertools.product((torch.float32, torch.bfloat16), (False, True)):
        counts: Counter[tuple[str, str]] = Counter()
        for size, seed, name in itertools.product(options.sizes, range(options.seeds), kernels.KERNELS):
            for bug in (None, *kernels.KERNELS[name][2]):
                found = outcome(name, bug, dtype, opaque, *map(int, size.split("x")), seed)
                group = "wrong" if bug else "on purpose" if name in kernels.ON_PURPOSE else "right"
                counts[group, found] += 1
                if (found == "blamed") != bool(bug) or (group == "right" and found != "passed"):
                    print(f"    {name} {bug or ''} {size} seed {seed}: {found}", flush=True)
        print(dtype, "opaque" if opaque else "plain")
        for (group, found), count in sorted(counts.items()):
            print(f"  {group}: {found}: {count}", flush=True)


if __name__ == "__main__":
    main()
