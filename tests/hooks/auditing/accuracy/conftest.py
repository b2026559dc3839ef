import pytest
import torch

from opscope.hooks.adapters.torch.tensors import ADAPTER as TENSORS
from opscope.hooks.auditing.judge import judge
from opscope.hooks.frameworks.replayer import named
from opscope.hooks.ops.arguments import TensorSlot
from opscope.hooks.ops.call import OpCall, Results


@pytest.fixture
def judged():
    """Judges what `kernel` gives, or else PyTorch's own function, once `change` has been applied to it.

    With a `gradient`, the result is the gradient of the last tensor.
    """
    torch.manual_seed(0)

    def run(function, tensors, *args, change=None, kernel=None, gradient=None, device="cpu", **kwargs):
        slots = [TensorSlot(n, "torch") for n in range(len(tensors))]
        wanted = [gradient is not None and n == len(tensors) - 1 for n in range(len(tensors))]
        inputs = [TENSORS.to_numpy(tensor) for tensor in tensors]
        template = (*slots, *args), kwargs
        gradients = None if gradient is None else [TENSORS.to_numpy(gradient)]
        dtypes = [inputs[0].dtype.name]
        op = function.rpartition(".")[2]
        call = OpCall("torch", op, function, template, inputs, wanted, gradients, dtypes, device=device)

        tensors = [tensor.clone().requires_grad_(each) for tensor, each in zip(tensors, wanted, strict=True)]
        result = (kernel or named(call))(*tensors, *args, **kwargs)
        if gradient is not None:
            [result] = torch.autograd.grad(result, tensors[-1], gradient)
        result = change(result.double()).to(result.dtype) if change else result
        others = [] if gradient is None else [None] * (len(tensors) - 1)
        return judge(call, Results([*others, TENSORS.to_numpy(result)]))

    return run
