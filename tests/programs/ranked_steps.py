"""Training steps of a job with ranks. Each expects a process group.

As a script under a launcher, it runs one: `ranked_steps.py NAME`, or `ranked_steps.py fail RANK HOW`.
"""

import contextlib
import os
import sys
from functools import partial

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
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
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


def optimizer_for(dtype):
    """In bfloat16, Adam's decays and small updates vanish, and that is a finding."""
    return torch.optim.AdamW if dtype == torch.float32 else lambda given, lr: torch.optim.SGD(given, 999 * lr)


def clipping(model):
    return lambda _: nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def mesh():
    return dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))


def data_parallel(dtype=torch.float32):
    model = DistributedDataParallel(Tagger().to(dtype))
    train(model, after_backward=clipping(model), optimizer=optimizer_for(dtype))


def fully_sharded(dtype=torch.float32):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model, ranks = Tagger(), mesh()
    for unit in (model.block, model):
        fully_shard(unit, mesh=ranks, mp_policy=MixedPrecisionPolicy(dtype))
    train(model, after_backward=clipping(model))


def tensor_parallel(dtype=torch.float32, steps=2):
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor import parallel as tp

    plan = {
        "embed": tp.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "block.norm": tp.SequenceParallel(),
        "block.up": tp.ColwiseParallel(input_layouts=Shard(1)),
        "block.down": tp.RowwiseParallel(output_layouts=Shard(1)),
        "head": tp.ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    model = tp.parallelize_module(Tagger().to(dtype), mesh(), plan)
    train(model, own_data=False, steps=steps, after_backward=clipping(model), optimizer=optimizer_for(dtype))


data_parallel_bfloat16 = partial(data_parallel, torch.bfloat16)
fully_sharded_bfloat16 = partial(fully_sharded, torch.bfloat16)
tensor_parallel_bfloat16 = partial(tensor_parallel, torch.bfloat16)


def tensor_parallel_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        tensor_parallel(steps=1)


def sharded_from_meta_and_checkpointed():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp import fully_shard

    with torch.device("meta"):
        model = Tagger()
    model.block, ranks = checkpoint_wrapper(model.block), mesh()
    for unit in (model.block, model):
        fully_shard(unit, mesh=ranks)
    for parameter in model.to_empty(device="cpu").parameters():
        nn.init.normal_(parameter.detach().to_local())
    train(model, steps=1)


def sharded_and_compiled():
    """FSDP frees the weights that the region's twin was made from."""
    from torch.distributed.fsdp import fully_shard

    (model := Tagger()).block.compile(backend="eager")
    ranks = mesh()
    for unit in (model.block, model):
        fully_shard(unit, mesh=ranks)
    train(model, steps=1, optimizer=torch.optim.SGD)


def averaged_by_hand(forgotten=None, seed=0):
    def average(_):
        for name, parameter in model.named_parameters():
            if name != forgotten:
                dist.all_reduce(parameter.grad.div_(dist.get_world_size()))

    train(model := Tagger(seed), after_backward=average, optimizer=torch.optim.SGD)


one_gradient_is_not_averaged = partial(averaged_by_hand, "block.norm.weight")


def weights_are_never_broadcast():
    averaged_by_hand(seed=dist.get_rank())


def pipeline():
    """The two stages have one shape and one seed, and are no replicas."""
    torch.manual_seed(0)
    stage, x = nn.Linear(4, 4), torch.ones(3, 4)
    optimizer = torch.optim.SGD(stage.parameters(), lr=0.1)
    if dist.get_rank() == 0:
        dist.send((y := stage(x)).detach(), 1)
        dist.recv(gradient := torch.empty(3, 4), 1)
        y.backward(gradient)
    else:
        dist.recv(x, 0)
        stage(x.requires_grad_()).square().sum().backward()
        dist.send(x.grad, 0)
    optimizer.step()
    dist.all_reduce(torch.ones(1))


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


@contextlib.contextmanager
def kernel(library, name, function):
    with torch.library._scoped_library(library, "IMPL") as kernels:
        kernels.impl(name, function, "CPU")
        yield


def with_garbage(value):
    """New memory may hold anything, and FSDP makes views of it before it is filled."""

    def empty(size, dtype=None, **_):
        strides = torch._prims_common.make_contiguous_strides_for(size)
        tensor = torch.empty_strided(size, strides, dtype=dtype)
        return tensor.fill_(value) if tensor.is_floating_point() else tensor

    with kernel("aten", "empty.memory_format", empty):
        sharded_from_meta_and_checkpointed()


new_memory_is_nan, new_memory_is_inf = partial(with_garbage, torch.nan), partial(with_garbage, -torch.inf)


def all_reduce_in_bfloat16(tensors, group, *_, **__):
    gloo = dist.ProcessGroup.unbox(group)._get_backend(torch.device("cpu"))
    (work := gloo.allreduce(low := [tensors[0].bfloat16()])).wait()
    tensors[0].copy_(low[0])
    return tensors, work.boxed()


def coarse_all_reduce():
    with kernel("c10d", "allreduce_", all_reduce_in_bfloat16):
        averaged_by_hand()


def wrong_gelu(ranks=(0, 1), step=tensor_parallel):
    wrong = kernel("aten", "gelu", lambda x, approximate="none": x * torch.sigmoid(1.702 * x))
    with wrong if dist.get_rank() in ranks else contextlib.nullcontext():
        step()


wrong_gelu_on_rank_1 = partial(wrong_gelu, (1,), data_parallel)


class Careless(dist.ProcessGroup):
    """A back end in Python. Its all-reduce loses the last element of a long tensor."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def allreduce(self, tensors, options):
        return self.gloo.allreduce([tensors[0][:4999]], options)

    def broadcast(self, tensors, options):
        return self.gloo.broadcast(tensors, options)

    def allgather(self, outputs, inputs, options):
        return self.gloo.allgather([outputs[0][::-1]], inputs, options)


def python_back_end():
    dist.Backend.register_backend("careless", Careless, devices=["cpu"])
    group, x = dist.new_group(backend="careless"), torch.arange(5000.0) + dist.get_rank()
    dist.all_reduce(x[:9].clone(), dist.ReduceOp.MAX, group)
    dist.broadcast(x.clone(), 1, group)
    dist.all_reduce(x.clone(), group=group)
    dist.all_gather([torch.empty(5000), torch.empty(5000)], x, group)


def sum_overflows():
    dist.all_reduce(torch.full((3,), 40_000.0, dtype=torch.float16))


def crossed_collectives():
    """Each rank starts first what the other starts last, so neither can end before both have started."""
    groups, x = [dist.new_group(), dist.new_group()], torch.ones(2, 3)
    order = [1, 0] if dist.get_rank() else [0, 1]
    for work in [dist.all_reduce(x[n], group=groups[n], async_op=True) for n in order]:
        work.wait()
    assert x.tolist() == [[2, 2, 2]] * 2


class Doubled(torch.autograd.Function):
    """Only its backward communicates, so no check may run that again."""

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(gradient := gradient * 2)
        return gradient


def backward_communicates():
    Doubled.apply(torch.ones(4 + dist.get_rank(), requires_grad=True)[:4]).square().sum().backward()


def fail(rank, how):
    """A fault is found, and then one rank fails while the other waits for it."""
    wrong_gelu(step=lambda: F.gelu(torch.linspace(-3, 3, 50)))
    dist.barrier()
    if dist.get_rank() == rank:
        if how == "dies":
            os._exit(9)
        raise Planned("on purpose")
    dist.all_reduce(torch.ones(3))


if __name__ == "__main__":
    if "SLURM_PROCID" in os.environ:
        os.environ.update(RANK=os.environ["SLURM_PROCID"], WORLD_SIZE=os.environ["SLURM_NTASKS"])
    dist.init_process_group("gloo")
    if sys.argv[1] == "fail":
        fail(int(sys.argv[2]), sys.argv[3])
    globals()[sys.argv[1]]()
    dist.destroy_process_group()
