"""Audits functions of ranked_steps.py under a launcher: `audit_ranks.py FOLDER NAME...`.

Each rank writes `NAME.rankN.json` for each. One job serves many tests, since starting it takes longest.
A NAME that starts with `quick_` gets a quick audit.
"""

import sys

import ranked_steps
import torch.distributed as dist

from opscope.client import audit

if __name__ == "__main__":
    folder, *names = sys.argv[1:]
    dist.init_process_group("gloo")
    for name in names:
        with audit(quick=name.startswith("quick_")) as report:
            getattr(ranked_steps, name.removeprefix("quick_"))()
        report.save_json(f"{folder}/{name}.rank{dist.get_rank()}.json")
    dist.destroy_process_group()
