"""What second opinions need from PyTorch."""

from __future__ import annotations

import torch

from opscope.hooks.adapters.torch.opinions import draws, factorizations, formulations, rerun, state
from opscope.hooks.adapters.torch.opinions.fused import table
from opscope.hooks.frameworks.opinions import Opinions


class TorchOpinions(Opinions):
    framework = "torch"
    containers = (torch.nn.Module,)

    random_state = staticmethod(state.random_state_for)
    saved = staticmethod(state.saved)
    rerun = staticmethod(rerun.rerun_of)
    shipped_reference = staticmethod(table.reference_for)
    draw = staticmethod(draws.draw_of)
    dropout = staticmethod(draws.dropout_of)
    formulation = staticmethod(formulations.formulation_of)
    has_true_gradient = staticmethod(formulations.has_true_gradient)
    factorization = staticmethod(factorizations.factorization_of)


ADAPTER = TorchOpinions()
