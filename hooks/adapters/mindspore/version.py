"""What differs between MindSpore's versions, for the jobs that an older one can run."""

from __future__ import annotations

import re

import mindspore as ms

try:
    from mindspore.graph.api import _pynative_executor as executor
except ImportError:  # Before 2.9.
    from mindspore.common.api import _pynative_executor as executor

__all__ = ["IS_OLD", "executor"]

IS_OLD = [int(number) for number in re.findall(r"\d+", ms.__version__)[:2]] < [2, 10]
"""Whether it lacks the internals that recording and replaying rest on."""
