"""Logging in the processes that opscope starts itself."""

from __future__ import annotations

import logging
import os
from typing import TextIO


def log_level(default: str = "warning") -> str:
    level = os.environ.get("OPSCOPE_LOG") or default
    if not isinstance(logging.getLevelName(level.upper()), int):
        raise ValueError(f"OPSCOPE_LOG is {level!r}; use debug, info, warning or error")
    return level.upper()


def log_to(stream: TextIO, default_level: str = "warning") -> None:
    """Sends the `opscope` loggers to `stream`, at the level that `OPSCOPE_LOG` names."""
    handler = logging.StreamHandler(stream)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logger = logging.getLogger("opscope")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(log_level(default_level))
