"""A way to judge one call that the plain replay cannot judge."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np

from opscope.hooks.auditing.judgement import Judgement
from opscope.hooks.frameworks.replayer import REFERENCE_FAILED, NoReference
from opscope.hooks.ops.call import OpCall, Results


class Opinion(ABC):
    """It lives in the program's process, from the call's forward pass to its last backward one."""

    failure = REFERENCE_FAILED
    """Why the call is unchecked if `judge` raises."""

    def on(self, call: OpCall, got: Results) -> Judgement | None:
        """As `judge`, whose failure must not end the program."""
        try:
            with np.errstate(all="ignore"):
                return self.judge(call, got)
        except NoReference as error:
            return Judgement(reason=error.reason, detail=error.detail)
        except Exception as error:
            return Judgement(reason=self.failure, detail=f"{type(error).__name__}: {error}")

    @abstractmethod
    def judge(self, call: OpCall, got: Results) -> Judgement | None:
        """None if it has nothing to say of this phase."""

    def before_backward(self) -> None:  # noqa: B027
        """The call's backward is about to run."""
