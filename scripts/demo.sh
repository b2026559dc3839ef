#!/usr/bin/env bash
# Usage: scripts/demo.sh [FOLDER]
# Captures a small transformer's bfloat16 training step on a worker, then audits it and finds its bug.
# The trace, the reports and a repro go to FOLDER, by default build/demo. Exits 0 if the bug was found.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
folder=build/demo
if [ $# -gt 0 ]; then
    mkdir -p "$1"
    folder=$(cd "$1" && pwd)
fi
cd "$ROOT"
use_environment .venv "$TORCH" "."
mkdir -p "$folder"
rm -f "$folder/audit.json" "$folder/audit.html"
step=docs/examples/tiny_transformer.py:train_step

show() {
    printf '\n$ %s\n' "$*"
    "$@"
}

show opscope capture "$step" --devices cpu:0 -o "$folder/step.opscope"
show opscope show "$folder/step.opscope" 'scaled_dot_product_attention.*'

status=0
show opscope audit "$step" --devices cpu:0 \
    --html "$folder/audit.html" --json "$folder/audit.json" --repro "$folder" || status=$?

if [ "$status" -ne 1 ] || [ ! -s "$folder/audit.html" ] ||
    ! grep -q '"module": "positions".*"kind": "lossy"' "$folder/audit.json"; then
    echo "The demo failed: the audit exited with $status, and did not report the bug in Positions." >&2
    exit 1
fi
printf '\nThe audit found the bug. Open %s in a browser.\n' "$folder/audit.html"
