"""Programs for the devices in this folder."""

import torch
from torch import nn


def train(device, *activations):
    torch.manual_seed(0)
    layers = [nn.Linear(16, 32), nn.LayerNorm(32), *(getattr(nn, name)() for name in activations)]
    model = nn.Sequential(*layers, nn.Linear(32, 4)).to(device)
    loss = model(torch.randn(8, 16).to(device)).square().mean()
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return loss.item()


def sound(device):
    return train(device, "Tanh")


def faulty(device):
    return train(device, "GELU", "SiLU")


def loss_and_gradients(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 32), nn.SiLU()).to(device)
    loss = model(torch.randn(8, 16).to(device)).square().mean()
    loss.backward()
    return loss.detach(), [parameter.grad for parameter in model.parameters()]


def with_a_missing_kernel(device):
    return torch.nan_to_num(torch.tensor([[1.0, torch.nan]]).to(device)).amax(1).item()


def on_the_host():
    return sound("cpu")


def attention(device):
    query = torch.randn(1, 2, 5, 8).to(device)
    return nn.functional.scaled_dot_product_attention(query, query, query, dropout_p=0.5).cpu()


def convolution(device, allow_hf32=True, error=1.0):
    torch.npu.conv.allow_hf32, torch.npu.error = allow_hf32, error
    return torch.conv2d(torch.randn(2, 8, 10, 10).to(device), torch.randn(8, 8, 3, 3).to(device)).cpu()


def ported():
    with torch.npu.as_cuda():
        positions = torch.arange(640.0).to("cuda").to(torch.bfloat16)
        return (torch.randn(640).to("cuda") * positions).sum().item()
