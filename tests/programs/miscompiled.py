"""Programs for `torch.compile`. Each `block` has the line that is compiled wrongly marked with its name.

All but the first are real faults of PyTorch 2.13, and `shows` says whether the installed one still has them.
"""

import torch
import torch._functorch.config
import torch._inductor.config
import torch.nn.functional as F


def bend_rsqrt():
    """Makes Inductor's lowering 2% too large. No key of the caches knows of it."""
    from torch._inductor import lowering

    right = lowering.lowerings[torch.ops.aten.rsqrt.default]
    lowering.lowerings[torch.ops.aten.rsqrt.default] = lambda x: lowering.mul(right(x), 1.02)
    torch._inductor.config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False


def lowering(compile=torch.compile):
    def block(x, weight):
        variance = x.square().mean(-1, keepdim=True)
        scale = torch.rsqrt(variance + 1e-6)  # lowering
        return F.silu(x * scale * weight)

    bend_rsqrt()
    torch.manual_seed(0)
    return compile(block)(torch.randn(4, 32), torch.randn(32))


def overhanging_window(compile=torch.compile):
    def block(x):
        hidden = torch.tanh(x)
        pooled = F.avg_pool2d(hidden, 3, 2, ceil_mode=True)  # overhanging_window
        return pooled.square().sum()

    x = torch.linspace(-2, 2, 72).view(1, 2, 6, 6).requires_grad_()
    compile(block)(x).backward()
    return x.grad


def aliased_window(compile=lambda block: torch.compile(block, backend="aot_eager")):
    def block(state, window):
        state.mul_(0.9)
        return window[0]  # aliased_window

    state = torch.arange(20.0).view(5, 4).clone()
    return compile(block)(state, state[2:])


def cached_float(compile=torch.compile):
    def block(x, target, level):
        x = x + 1
        x = x.sin()
        x = x * level
        target = target - 1
        target = target.cos()
        return F.huber_loss(x, target, delta=level + 0.05)  # cached_float

    x, fast = torch.linspace(-2, 2, 32), compile(block)
    return torch.stack([fast(x, x * 2, level) for level in (0.1, 0.3, 2.0)])


def redrawn_mask(compile=torch.compile):
    def block(x, gain):
        scaled = x * gain
        return F.dropout(scaled, 0.5)  # redrawn_mask

    torch.manual_seed(0)
    x = torch.linspace(1, 2, 64).requires_grad_()
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        kept = compile(block)(x, torch.full((64,), 1.5))
        kept.sum().backward()
    return (x * x.grad - kept).detach()  # The block is linear, so this is 0 for any mask.


def shows(name):
    program = globals()[name]
    return not torch.allclose(program(), program(lambda block: block), atol=1e-4)
