"""What a user can ask of a watch."""

from __future__ import annotations

import importlib.util
import os
from dataclasses import dataclass

from opscope.hooks.files import FilePath

REPRO_FOLDER = "opscope-repro"


@dataclass(frozen=True, slots=True)
class Options:
    every: int | None = None
    keep_going: bool = False
    quick: bool = False
    repro: str | None = None
    tensorboard: str | None = None

    @classmethod
    def of(
        cls,
        *,
        every: int | None,
        keep_going: bool,
        quick: bool,
        repro: FilePath | None,
        tensorboard: FilePath | None,
    ) -> Options:
        """Raises ValueError for one that can't be met. Folders are fixed now: the run may change its own."""
        if every is not None and (type(every) is not int or every < 1):
            raise ValueError(f"every must be a whole number of steps from 1 on, not {every!r}")
        if tensorboard is not None and not importlib.util.find_spec("tensorboardX"):
            raise ValueError("writing to TensorBoard needs tensorboardX; install opscope's tensorboard extra")
        folders = (
            None if each is None else os.path.abspath(os.path.expanduser(each))
            for each in (repro, tensorboard)
        )
        return cls(every, keep_going, quick, *folders)
