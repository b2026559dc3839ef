"""A request for a call's results themselves, where no device's results are to be judged."""

from __future__ import annotations

import pickle
from typing import NamedTuple

from opscope.hooks.auditing.accuracy.precision import widened
from opscope.hooks.auditing.judgement import Judgement
from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.frameworks.replayer import REFERENCE_FAILED, NoReference, Replayer
from opscope.hooks.ops.call import OpCall, Results


class Replay(NamedTuple):
    call: OpCall
    function: bytes | None
    """A pickled reference, or None for the framework's own function."""
    wide: bool

    def run(self) -> Results | Judgement:
        """In the reference process. A judgement says why there are no results."""
        call = self.call.mapped(widened if self.wide else lambda array: array.copy("K"))
        try:
            replayer = adapter(call.framework, Replayer)
            function = pickle.loads(self.function) if self.function else replayer.resolve(call)
            return replayer.replay(function, call, wide=self.wide)
        except NoReference as error:
            return Judgement(reason=error.reason, detail=error.detail)
        except Exception as error:
            first_line = f"{type(error).__name__}: {error}".partition("\n")[0]
            return Judgement(reason=REFERENCE_FAILED, detail=first_line)
