"""What the tests of tests/frameworks need from PyTorch. mindspore_kit.py has the same names."""

import torch
from torch import nn

name = "torch"
Tensor, Module, Sequential = torch.Tensor, nn.Module, nn.Sequential
Linear, LayerNorm, ReLU, Dropout = nn.Linear, nn.LayerNorm, nn.ReLU, nn.Dropout
Conv2d, BatchNorm2d, MaxPool2d = nn.Conv2d, nn.BatchNorm2d, nn.MaxPool2d
Function = torch.autograd.Function
ops, functional = torch, nn.functional
seed, tensor = torch.manual_seed, torch.tensor


def numpy(value):
    return value.detach().numpy()


def gradients(function, *inputs):
    leaves = [value.clone().requires_grad_() for value in inputs]
    function(*leaves).backward()
    return [leaf.grad for leaf in leaves]


def weights(model):
    return list(model.parameters())


def trainer(model):
    """A function that makes one training step on the mean square of the model's output."""
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.1)

    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return step


def checkpointed(module, x, reentrant):
    return torch.utils.checkpoint.checkpoint(module, x, use_reentrant=reentrant)
