"""Small training runs for a watch. A line that is at fault ends with a comment that names its fault."""

import contextlib
import random
from pathlib import Path

import numpy as np
import torch
from torch import nn

BAD_STEP = 3


def line_of(fault):
    lines = Path(__file__).read_text().splitlines()
    [number] = [n for n, line in enumerate(lines, 1) if line.endswith(f"  # {fault}")]
    return number


class Gate(nn.Module):
    def forward(self, x, shift):
        return x * torch.log(x.detach().abs() * 0 + shift)  # module


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.drop = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3)
        self.gate, self.last = Gate(), nn.Linear(8, 1)
        self.calls, self.seen = 0, []

    def forward(self, x, shift):
        hidden = self.drop(self.norm(self.first(x)))
        return self.last(self.gate(hidden, shift))


class NoisyNet(Net):
    """It has every kind of state that a replay could disturb."""

    def forward(self, x, shift):
        self.calls += 1
        self.seen.append(len(x))
        return super().forward(x + random.random() + np.random.rand(), shift)


def made(kind=Net, seed=0):
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
    return kind()


def loss_of(model, fault=""):
    x, y = torch.randn(6, 4), torch.randn(6, 1)
    spread = torch.tensor(0.0 if fault == "preparation" else 1.0)
    x = x * spread / spread  # preparation
    if fault == "batch":
        x = x.clone()
        x.numpy()[2, 1] = np.nan
    out = model(x, torch.tensor(-1.0 if fault == "module" else 2.0))  # batch
    weight = torch.tensor(0.0 if fault == "loss" else 1.0)
    loss = ((out - y).square() * weight).sum() / (6 * weight)  # loss
    distance = (out * (fault != "backward")).square().sum().sqrt()  # backward
    return (loss + 0.01 * distance) * (1e4 if fault == "spike" else 1)


def train(model, fault="", steps=6, micro=1, optimizer=None, scaler=None, clip=None, loss_of=loss_of):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=1e-2)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step in range(steps):
        optimizer.zero_grad()
        for part in range(micro):
            with (
                model.no_sync()
                if part < micro - 1 and hasattr(model, "no_sync")
                else contextlib.nullcontext()
            ):
                is_bad = step == BAD_STEP and part == micro // 2
                scaler.scale(loss_of(model, fault if is_bad else "") / micro).backward()  # pass
        if clip:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        scaler.step(optimizer)  # update
        scaler.update()
    return optimizer


def state_of(model, optimizer=None):
    """As bytes, so that equal means bit for bit, NaN included."""
    tensors = [*model.parameters(), *model.buffers(), torch.get_rng_state()]
    tensors += [each.grad for each in model.parameters() if each.grad is not None]
    tensors += [each for state in (optimizer.state.values() if optimizer else ()) for each in state.values()]
    local = [getattr(each, "_local_tensor", each).detach().numpy().tobytes() for each in tensors]
    return local, random.getstate(), np.random.get_state()[1].tobytes(), np.random.get_state()[2]


if __name__ == "__main__":
    import sys

    train(made(), *sys.argv[1:])
    print("trained")
