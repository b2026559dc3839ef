"""Runs one peer for capture.py, in the peers' own environment: `capture_peers.py PEER MODEL FOLDER`.

For each line that it reads it runs a step, and answers with the seconds that took.
"""

import json
import os
import sys
import time
from pathlib import Path

from capture_models import build, step


def msprobe(task, model, folder):
    from msprobe.pytorch import PrecisionDebugger

    config = Path(folder, "config.json")
    settings = {"task": task, "dump_path": f"{folder}/dump", "level": "L1", task: {"data_mode": ["all"]}}
    config.write_text(json.dumps(settings))
    debugger = PrecisionDebugger(config_path=str(config))

    def watched():
        debugger.start(build(model)[0])
        step(model)
        debugger.stop()
        debugger.step()

    return watched


def debug_mode(model):
    from torch.utils._debug_mode import DebugMode

    def watched():
        with DebugMode(), DebugMode.log_tensor_hashes(hash_inputs=True):
            step(model)

    return watched


def main(peer, model, folder):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # msprobe logs there.
    build(model)
    watched = debug_mode(model) if peer == "DebugMode" else msprobe(peer, model, folder)
    for _ in sys.stdin:
        start = time.perf_counter()
        watched()
        print(time.perf_counter() - start, file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
