"""Data parallelism by hand, with a bug: the biases' gradients are never averaged."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

torch.manual_seed(1 + dist.get_rank())
for _ in range(2):
    optimizer.zero_grad()
    F.cross_entropy(model(torch.randn(6, 8)), torch.randint(4, (6,))).backward()
    for layer in model[::2]:
        dist.all_reduce(layer.weight.grad.div_(dist.get_world_size()))
    optimizer.step()
dist.destroy_process_group()
