#!/usr/bin/env bash
# Usage: scripts/bench/run.sh [BENCHMARK...]
# Runs the benchmarks, by default all of them, beside the floor and the peers. Use a quiet machine.
set -euo pipefail
source "$(dirname "$0")/../environment.sh"
cd "$ROOT"
[ $# -gt 0 ] || set -- dispatch broker_scaling capture audit watch calibration compiled compare splits measure cases soak

use_environment .venv "$TORCH" ".[dev]" ".[bench]"
for benchmark in "$@"; do
    printf '\n== %s\n' "$benchmark"
    if [ "$benchmark" = capture ]; then
        # msprobe patches PyTorch and pins its own dependencies, so it gets an environment of its own.
        (use_environment .venv-peers "$TORCH" transformers mindstudio-probe)
        python scripts/bench/capture.py --peers .venv-peers/bin/python
    else
        python "scripts/bench/$benchmark.py"
    fi
done
