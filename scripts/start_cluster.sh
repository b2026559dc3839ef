#!/usr/bin/env bash
# Usage: scripts/start_cluster.sh [--devices LIST] [--detach] [--slurm N [-- SBATCH_ARGS]]
# Sets up the environment if needed, and runs `opscope up`, whose other flags work here too.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

use_environment .venv "$TORCH" ".[metrics]"
echo "For the opscope command in another shell: source $(printf %q "$VIRTUAL_ENV/bin/activate")" >&2
exec opscope up "$@"
