"""One small language model, trained plainly and split over ranks, rightly and wrongly.

Run as a script, once for each rank, it captures the named runs: `split_runs.py FOLDER RANK RANKS NAME...`.
"""

import sys
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from opscope.hooks import capture

WIDTH, HEAD, WORDS = 16, 4, 23


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return self.down(F.gelu(self.up(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.norm2, self.mlp = nn.LayerNorm(WIDTH), Mlp()

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def train(split=lambda model: model, share=lambda batch: [batch], dtype=torch.float32, rate=1e-3):
    """Two steps. `split` changes or wraps the model, and `share` gives this rank's micro-batches."""
    torch.manual_seed(0)
    model, batches = Model().to(dtype), torch.randint(WORDS, (2, 8, 7))
    model = split(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, foreach=False)
    for batch in batches:
        optimizer.zero_grad()
        for part in (parts := share(batch)):
            loss = F.cross_entropy(model(part[:, :-1]).flatten(0, 1), part[:, 1:].flatten())
            (loss / len(parts)).backward()
        optimizer.step()


def own_rows(batch, group=None):
    return [batch.chunk(dist.get_world_size(group))[dist.get_rank(group)]]


def ddp(model, summing=False):
    model = nn.parallel.DistributedDataParallel(model)
    if summing:
        start = partial(dist.all_reduce, async_op=True)
        model.register_comm_hook(
            None, lambda _, bucket: start(bucket.buffer()).get_future().then(lambda done: done.value()[0])
        )
    return model


def fsdp(model, mesh=None, low=None):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    for unit in [*model.blocks, model]:
        fully_shard(unit, mesh=mesh or mesh_of(dist.get_world_size()), mp_policy=MixedPrecisionPolicy(low))
    return model


def mesh_of(*shape):
    return dist.device_mesh.init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor")[-len(shape) :])


def dtensor(model, mesh=None, reduces=True):
    from torch.distributed.tensor import Partial, Replicate, parallel

    mesh = mesh or mesh_of(dist.get_world_size())
    for block in model.blocks:
        result = Replicate() if reduces or block is model.blocks[0] else Partial()
        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel(output_layouts=result)}
        parallel.parallelize_module(block.mlp, mesh, plan)
    return model


def sequence_parallel(model):
    from torch.distributed.tensor import Replicate, Shard, parallel

    mesh = mesh_of(dist.get_world_size())
    for block in model.blocks:
        plan = {
            "norm2": parallel.SequenceParallel(),
            "mlp.up": parallel.ColwiseParallel(input_layouts=Shard(1)),
            "mlp.down": parallel.RowwiseParallel(output_layouts=Shard(1)),
        }
        scatter = parallel.PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(1))
        gather = parallel.PrepareModuleOutput(output_layouts=Shard(1), desired_output_layouts=Replicate())
        for step in ({"norm2": scatter}, plan, {"mlp": gather}):
            parallel.parallelize_module(block, mesh, step)
    return model


class Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.reduces = backward
        return summed(x) if forward else x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return summed(gradient) if ctx.reduces else gradient, None, None


def summed(x):
    dist.all_reduce(x := x.clone())
    return x


def by_hand(model, fault=None):
    """Attention's heads are shared out, so each rank's columns of `qkv` are three runs of the whole's."""

    def own(tensor, axis):
        return tensor.detach().chunk(dist.get_world_size(), axis)[dist.get_rank()].clone()

    def columns(layer, reduces, x):
        return F.linear(Reduce.apply(x, False, reduces), layer.weight, layer.bias)

    def rows(layer, bias_first, x):
        if bias_first:
            return Reduce.apply(F.linear(x, layer.weight, layer.bias), True, False)
        return Reduce.apply(F.linear(x, layer.weight), True, False) + layer.bias

    for block in model.blocks:
        qkv, out = block.attention.qkv, block.attention.out
        wrong = fault if block is model.blocks[1] else None
        for name, whole in list(qkv.named_parameters()):
            part = own(whole, 0) if wrong == "heads" else own(whole.unflatten(0, (3, -1)), 1).flatten(0, 1)
            setattr(qkv, name, nn.Parameter(part))
        out.weight = nn.Parameter(own(out.weight, 1))
        qkv.forward, out.forward = (
            partial(columns, qkv, wrong != "backward"),
            partial(rows, out, wrong == "bias"),
        )
    return model


def words_never_summed(model):
    """Each rank looks up its own share of the vocabulary, and leaves zeros for the rest."""
    embed = model.embed
    embed.forward = lambda words: F.embedding(words, embed.weight) * (words % 2 == dist.get_rank())[..., None]
    return model


def one_rank_is_off(model):
    model.blocks[1].norm2.eps *= 1 + 1000 * dist.get_rank()
    return by_hand(model)


def both_ways():
    mesh = mesh_of(2, 2)
    share = partial(own_rows, group=mesh.get_group("data"))
    train(lambda model: fsdp(dtensor(model, mesh["tensor"]), mesh["data"]), share)


RUNS = {
    "ddp": partial(train, ddp, own_rows),
    "ddp_summed": partial(train, partial(ddp, summing=True), own_rows),
    "never_averaged": partial(train, share=own_rows),
    "same_rows": partial(train, ddp, lambda batch: batch.chunk(2)[:1]),
    "fsdp": partial(train, fsdp, own_rows),
    "fsdp_again": partial(train, fsdp, own_rows),
    "fsdp_bfloat16": partial(train, partial(fsdp, low=torch.bfloat16), own_rows),
    "dtensor": partial(train, dtensor),
    "dtensor_partial": partial(train, partial(dtensor, reduces=False)),
    "sequence": partial(train, sequence_parallel),
    "by_hand": partial(train, by_hand),
    "by_hand_bfloat16": partial(train, by_hand, dtype=torch.bfloat16),
    **{f"by_hand_{f}": partial(train, partial(by_hand, fault=f)) for f in ("bias", "backward", "heads")},
    "by_hand_one_rank": partial(train, one_rank_is_off),
    "words_never_summed": partial(train, words_never_summed),
    "both_ways": both_ways,
}

if __name__ == "__main__":
    folder, rank, ranks, *names = sys.argv[1:]
    dist.init_process_group("gloo", f"file://{folder}/store", rank=int(rank), world_size=int(ranks))
    for name in names:
        with capture(path=f"{folder}/{name}.rank{rank}.opscope", tensors=not name.endswith(".summaries")):
            RUNS[name.removesuffix(".summaries")]()
    dist.destroy_process_group()
