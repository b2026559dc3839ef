#!/usr/bin/env bash
# ruff on all code, mypy on the source, and the import-direction check.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
cd "$ROOT"
use_environment .venv "$TORCH" ".[dev]"

# Neither checker follows setuptools' package-dir mapping, so lay the packages out as installed.
mkdir -p build/types/opscope
for package in broker client hooks worker; do
    ln -sfn "../../../$package" "build/types/opscope/$package"
done

ruff check .
ruff format --check .
mypy
PYTHONPATH=build/types lint-imports
