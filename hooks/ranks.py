"""A process's place in a job of several ranks, as its launcher gave it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

# The variables of torchrun and accelerate, of srun, and of Open MPI's and MPICH's mpirun. A batch script has
# SLURM_PROCID and SLURM_NTASKS too, but only the tasks of a step have SLURM_STEP_NUM_TASKS.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
)


class Rank(NamedTuple):
    rank: int
    world_size: int


def launched_rank() -> Rank | None:
    """None for a process that runs alone, unless torchrun started it."""
    for names in _VARIABLES:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal() and int(rank) < int(size):
            several = int(size) > 1 or "TORCHELASTIC_RUN_ID" in os.environ
            return Rank(int(rank), int(size)) if several else None
    return None


def own_rank() -> Rank:
    """For a trace's header and the `ranks` filter. A program that spawns its ranks may set RANK alone."""
    rank = os.environ.get("RANK", "")
    return launched_rank() or Rank(int(rank) if rank.isdecimal() else 0, world_size=1)


def rank_path(path: str | os.PathLike[str], rank: int) -> str:
    """`run.rank1.opscope` for `run.opscope`."""
    return str(Path(path).with_suffix(f".rank{rank}{Path(path).suffix}"))
