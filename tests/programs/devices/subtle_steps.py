"""Programs that meet the faults of subtle_toy.py."""

import torch
import torch.nn.functional as F


def randn(device, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).to(device)


def many(device):
    x = randn(device, 3, 300)
    x.cumsum(1), x.t().tanh(), x[1:].atan(), x.exp(), x.abs().log(), x.abs().log1p(), x[:, :37].clone().erf()
    x.clone().neg_(), (x * 200).softmax(1)
    randn(device, 5, 6).requires_grad_().sigmoid().sum().backward()
    F.embedding(torch.tensor([3, 900]).to(device), randn(device, 1000, 16))
    image, weight = randn(device, 2, 3, 9, 9), randn(device, 6, 3, 3, 3)
    F.conv2d(image.bfloat16(), weight.bfloat16(), randn(device, 6).bfloat16())
    torch.set_num_threads(2)
    x.expm1()
    torch.set_num_threads(1)


def punishing(device):
    x = randn(device, 64)
    x.erfc(), x.tan(), x.view(8, 8).t().tanh()


def failing(device):
    assert torch.equal(randn(device, 4, 4).t().tanh().cpu(), randn("cpu", 4, 4).t().tanh())
