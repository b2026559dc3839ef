#!/usr/bin/env bash
# Usage: scripts/test.sh [slow | mindspore | cluster | manual] [PYTEST_ARGS]
#   (default)   the main suite
#   slow        tests that compile or sweep
#   mindspore   MindSpore's tests and the core's, under NumPy 1.26, in an environment of their own
#   cluster     network namespaces, Slurm and the slow faults; needs root
#   manual      the manual's snippets, the demo, and an install from a wheel
set -euo pipefail
source "$(dirname "$0")/environment.sh"
cd "$ROOT"

case "${1:-}" in
    mindspore)
        shift
        use_environment .venv-mindspore "$TORCH" ".[mindspore,test]"
        exec python -m pytest -m "(mindspore or numpy1) and not cluster" "$@"
        ;;
    slow)
        use_environment .venv "$TORCH" ".[dev]"
        exec python -m pytest --numprocesses 2 --dist loadfile -m "$@"
        ;;
    cluster | manual)
        use_environment .venv "$TORCH" ".[dev]"
        exec python -m pytest -m "$@"
        ;;
    *)
        use_environment .venv "$TORCH" ".[dev]"
        exec python -m pytest --numprocesses 2 --dist loadfile "$@"
        ;;
esac
