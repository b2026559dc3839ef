"""How a framework's op names translate, so that its traces can be compared with another's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from opscope.hooks.frameworks.registry import Part


@dataclass(frozen=True)
class Naming(Part):
    """Data only. An implementation must not import its framework: traces are compared without it."""

    module: ClassVar[str] = "naming"

    ops: Mapping[str, str]
    """From a record's `op` to the common name, which is PyTorch's. Case and underscores need no row."""
