"""A small network in PyTorch, and its port to MindSpore with the same weights.

The port has one mistake: MindSpore's LayerNorm has an epsilon of 1e-7 by default, and PyTorch's has 1e-5.
It also calls the last layer `classifier` instead of `head`.

    opscope capture docs/examples/port.py:original -o original.opscope
    opscope capture docs/examples/port.py:ported -o ported.opscope
    opscope compare original.opscope ported.opscope --map head=classifier
"""

import numpy as np

_random = np.random.default_rng(0)
TOKENS = _random.integers(50, size=(4, 6))
LABELS = _random.integers(10, size=4)
WEIGHTS = [
    values.astype(np.float32)
    for values in (
        _random.normal(0, 0.02, (50, 16)),  # the embedding
        *(_random.normal(0, 0.25, (32, 16)), np.zeros(32)),  # up
        *(_random.normal(0, 0.25, (16, 32)), np.zeros(16)),  # down
        *(np.ones(16), np.zeros(16)),  # norm
        *(_random.normal(0, 0.25, (10, 16)), np.zeros(10)),  # head
    )
]


def original():
    import torch
    from torch import nn

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(50, 16)
            self.up = nn.Linear(16, 32)
            self.act = nn.GELU()
            self.down = nn.Linear(32, 16)
            self.norm = nn.LayerNorm(16)
            self.head = nn.Linear(16, 10)

        def forward(self, tokens):
            x = self.embed(tokens)
            x = self.norm(x + self.down(self.act(self.up(x))))
            return self.head(x.mean(1))

    network = Network()
    for parameter, values in zip(network.parameters(), WEIGHTS, strict=True):
        parameter.data = torch.tensor(values)
    loss = nn.functional.cross_entropy(network(torch.tensor(TOKENS)), torch.tensor(LABELS))
    loss.backward()
    return loss.item()


def ported(**norm_settings):
    import mindspore as ms
    from mindspore import nn, ops

    class Network(nn.Cell):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(50, 16)
            self.up = nn.Dense(16, 32)
            self.act = nn.GELU(approximate=False)
            self.down = nn.Dense(32, 16)
            self.norm = nn.LayerNorm((16,), **norm_settings)
            self.classifier = nn.Dense(16, 10)

        def construct(self, tokens):
            x = self.embed(tokens)
            x = self.norm(x + self.down(self.act(self.up(x))))
            return self.classifier(x.mean(1))

    network = Network()
    for parameter, values in zip(network.trainable_params(), WEIGHTS, strict=True):
        parameter.set_data(ms.Tensor(values))

    def loss_of(tokens, labels):
        return ops.cross_entropy(network(tokens), labels)

    step = ms.value_and_grad(loss_of, None, network.trainable_params())
    loss, _ = step(ms.Tensor(TOKENS), ms.Tensor(LABELS, ms.int32))
    return loss.item()


def corrected():
    return ported(epsilon=1e-5)
