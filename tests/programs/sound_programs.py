"""Small programs that look as if they had a numerical bug, and have none."""

import torch
import torch.nn.functional as F
from torch import nn

INF = float("inf")


def network():
    return nn.Sequential(nn.Linear(16, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 4))


def causal_mask():
    scores = torch.randn(8, 8, requires_grad=True)
    mask = torch.full((8, 8), -INF).triu(1)
    (torch.softmax(scores + mask, -1) * scores).sum().backward()
    return mask


def mask_from_a_logarithm():
    return torch.softmax(torch.randn(8, 8) + torch.ones(8, 8).tril().log(), -1)


def two_masks_add_up_to_infinity():
    lowest = torch.finfo(torch.float16).min
    mask = torch.full((8, 8), lowest, dtype=torch.float16).triu(1)
    return torch.softmax((torch.randn(8, 8).half() + (mask + mask)).clamp(min=lowest), -1)


def masked_logits_in_a_loss():
    logits = torch.randn(4, 8, requires_grad=True)
    F.cross_entropy(logits.masked_fill(torch.arange(8) > 5, -INF), torch.arange(4)).backward()


def guarded_division():
    counts = torch.tensor([0.0, 2.0, 4.0])
    return torch.where(counts > 0, torch.zeros(3) / counts, 0), (1 / counts).nan_to_num(posinf=0)


def inverse_degree():
    scale = torch.tensor([0.0, 4.0]).pow(-0.5)
    scale[scale == INF] = 0
    return scale


def sigmoid_by_hand():
    return 1 / (1 + (torch.randn(64) * 10).half().exp())


def missing_values():
    readings = torch.randn(8, 8).masked_fill(torch.rand(8, 8) > 0.8, float("nan"))
    return (readings * 2).nanmean()


def buffer_is_filled_later():
    buffer = torch.empty(4, 256)
    for row in range(4):
        buffer[row] = torch.randn(256)
    return buffer


def ordinary_casts():
    gains = 1 + torch.randn(256) * 1e-3
    peaked = torch.softmax(torch.randn(16, 256) * 12, -1)
    pixels = torch.randint(256, (256,), dtype=torch.uint8)
    return network().bfloat16(), gains.bfloat16(), peaked.half(), pixels.bfloat16(), torch.randn(256).half()


def epsilons_vanish_as_they_should():
    x = torch.randn(4, 64).bfloat16()
    for _ in range(10):
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)
    return x


def results_are_compared():
    x = torch.randn(32, 64)
    return ((x * x).sum(-1) - x.pow(2).flip(-1).sum(-1)).abs().max()


def rotary_angles_in_float32():
    return torch.outer(torch.arange(4096).float(), torch.rand(8)).cos().bfloat16()


def short_sequences_bear_narrow_frequencies():
    frequencies = (10000 ** -torch.linspace(0, 1, 32)).bfloat16()
    return torch.outer(torch.arange(64).float(), frequencies.float()).cos()


def large_activations_are_no_integers():
    activations = (torch.randn(32, 32) * 1e7).relu().bfloat16()
    return activations * activations.T


def padding_comes_first_and_has_no_gradient():
    x = (torch.randn(2, 8192) * 6).requires_grad_()
    F.gelu(x)[1].sum().backward()


def sum_is_written_to_a_wider_tensor():
    return torch.add(*torch.randn(2, 16, 16).half(), out=torch.empty(16, 16))


def activation_is_swept():
    return F.gelu(torch.linspace(-4, 4, 4096).bfloat16())


def batch_norm_sums_a_long_channel():
    images = torch.randn(64, 4, 64, 64).contiguous(memory_format=torch.channels_last)
    return F.batch_norm(images / 100, None, None, training=True)


def autocast_to_bfloat16():
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    with torch.autocast(torch.get_default_device().type, torch.bfloat16):
        loss = F.cross_entropy(model(torch.randn(32, 16)), torch.arange(32) % 4)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()


def scaler_finds_its_scale():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler(torch.get_default_device().type, init_scale=2.0**24, backoff_factor=2.0**-7)
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast(torch.get_default_device().type, torch.float16):
            loss = F.cross_entropy(model(torch.randn(32, 16)), torch.arange(32) % 4)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2**24


def optimizers():
    for kind, options in (
        (torch.optim.Adam, {"fused": True}),
        (torch.optim.AdamW, {"foreach": True}),
        (torch.optim.RMSprop, {"momentum": 0.9}),
    ):
        layer = nn.Linear(16, 8)
        optimizer = kind(layer.parameters(), **options)
        for _ in range(2):
            layer(torch.randn(8, 16)).tanh().sum().backward()
            optimizer.step()
