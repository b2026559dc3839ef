"""Training steps of a job with ranks. Each expects a process group."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Planned(Exception):
    pass


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(12), nn.Linear(12, 24), nn.Linear(24, 12)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.block, self.head = nn.Embedding(18, 12), Block(), nn.Linear(12, 5)

    def forward(self, tokens):
        return self.head(self.block(self.embed(tokens)))


def train(model, own_data=True, steps=2, after_backward=None, optimizer=torch.optim.AdamW):
    generator = torch.Generator().manual_seed(dist.get_rank() if own_data else 0)
    optimizer = optimizer(model.parameters(), lr=0.01)
    for step in range(steps):
        tokens, tags = torch.randint(18, (2, 6), generator=generator), torch.arange(12) % 5
        optimizer.zero_grad()
        F.cross_entropy(model(tokens).flatten(0, 1).float(), tags).backward()
        if after_backward:
            after_backward(step)
        optimizer.step()


def clipping(model):
    return lambda _: nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def mesh():
    return dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))


def data_parallel():
    train(model := DistributedDataParallel(Tagger()), after_backward=clipping(model))


def fully_sharded():
    from torch.distributed.fsdp import fully_shard

    model, ranks = Tagger(), mesh()
    for unit in (model.block, model):
        fully_shard(unit, mesh=ranks)
    train(model, after_backward=clipping(model))


def tensor_parallel():
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor import parallel as tp

    plan = {
        "embed": tp.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "block.norm": tp.SequenceParallel(),
        "block.up": tp.ColwiseParallel(input_layouts=Shard(1)),
        "block.down": tp.RowwiseParallel(output_layouts=Shard(1)),
        "head": tp.ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    train(
        model := tp.parallelize_module(Tagger(), mesh(), plan), own_data=False, after_backward=clipping(model)
    )


def averaged_by_hand(forgotten=None):
    def average(_):
        for name, parameter in model.named_parameters():
            if name != forgotten:
                dist.all_reduce(parameter.grad.div_(dist.get_world_size()))

    train(model := Tagger(), after_backward=average, optimizer=torch.optim.SGD)


def one_rank_edits_a_gradient():
    def edit(step):
        if step == 1 and dist.get_rank() == 1:
            model.module.head.bias.grad.zero_()

    train(model := DistributedDataParallel(Tagger()), steps=3, after_backward=edit, optimizer=torch.optim.SGD)


def every_collective():
    rank, size = dist.get_rank(), dist.get_world_size()
    generator = torch.Generator().manual_seed(rank)

    def new(*shape, dtype=torch.float32):
        return (torch.randn(shape, generator=generator) * 9).to(dtype)

    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.int64):
        for op in (dist.ReduceOp.SUM, dist.ReduceOp.MAX):
            dist.all_reduce(new(5000, dtype=dtype), op)
    dist.all_reduce(new(3), dist.ReduceOp.PRODUCT, async_op=True).wait()
    dist.reduce(new(7), 1)
    dist.broadcast(new(7), 1)
    dist.all_gather([new(3) for _ in range(size)], new(3))
    dist.all_gather_into_tensor(new(size * 2, 3), new(2, 3))
    dist.gather(new(3), [new(3) for _ in range(size)] if rank == 1 else None, 1)
    dist.scatter(new(3), [new(3) for _ in range(size)] if rank == 1 else None, 1)
    dist.reduce_scatter_tensor(new(2, 3), new(size * 2, 3))
    dist.reduce_scatter(new(3), [new(3) for _ in range(size)])
    shares = list(range(1, size + 1))
    dist.all_to_all_single(new(size * (rank + 1), 2), new(sum(shares), 2), [rank + 1] * size, shares)
    dist.all_gather_object([None] * size, {"rank": rank})
    dist.barrier()
