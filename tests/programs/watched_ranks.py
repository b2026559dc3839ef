"""Runs watched_runs.py as one of two ranks: `watched_ranks.py FOLDER RANK NAME...` writes their reports."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import watched_runs as runs
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_reduce

from opscope.client import watch
from opscope.hooks.adapters.torch.watch import ranks

ranks._FIRST_SECONDS = 5.0


def replicated():
    return torch.nn.parallel.DistributedDataParallel(runs.made())


def sharded():
    model = runs.made()
    fully_shard(model.first), fully_shard(model.last)
    return fully_shard(model)


def joined_loss(model, fault):
    loss = runs.loss_of(model, fault)
    return loss + 0 * all_reduce(loss.clamp(max=1))


def fault_on_one_rank(make, fault, **options):
    model = make()
    with watch(repro=FOLDER) as report:
        runs.train(model, fault if RANK == 1 else "", **options)
    weights = [getattr(each, "_local_tensor", each) for each in model.parameters()]
    return report, all(each.isfinite().all() for each in weights)


def unchanged(make, watched=(0, 1), **options):
    states = []
    for is_watched in (False, RANK in watched):
        model = make()
        if is_watched:
            with watch(every=2, repro=None) as report:
                optimizer = runs.train(model, steps=4, **options)
        else:
            report, optimizer = None, runs.train(model, steps=4, **options)
        states.append(runs.state_of(model, optimizer))
    return report, states[0] == states[1]


def lone_spike():
    """Only rank 1's loss jumps, and its gradients do not, so it replays alone what takes both ranks."""
    calls = iter(range(100))

    def loss_of(model, fault):
        return joined_loss(model, "") + (1e6 if next(calls) == 6 and RANK == 1 else 0)

    model = replicated()
    with watch(repro=None) as report:
        runs.train(model, steps=8, loss_of=loss_of)
    return report, True


CASES = {
    "ddp": lambda: fault_on_one_rank(replicated, "loss", micro=2, clip=1.0),
    "ddp_joined": lambda: fault_on_one_rank(replicated, "backward", loss_of=joined_loss),
    "fsdp": lambda: fault_on_one_rank(sharded, "module"),
    "fsdp_backward": lambda: fault_on_one_rank(sharded, "backward", micro=2),
    "ddp_unchanged": lambda: unchanged(replicated, micro=2),
    "fsdp_unchanged": lambda: unchanged(sharded, micro=2, clip=1.0),
    "lone_spike": lone_spike,
    "fsdp_one_watch": lambda: unchanged(sharded, watched=(0,)),
}

if __name__ == "__main__":
    FOLDER, RANK = Path(sys.argv[1]), int(sys.argv[2])
    dist.init_process_group("gloo", init_method=f"file://{FOLDER}/store", rank=RANK, world_size=2)
    for name in sys.argv[3:]:
        report, is_sound = CASES[name]()
        if report:
            report.save_json(FOLDER / f"{name}.{RANK}.json")
        (FOLDER / f"{name}.{RANK}.sound").write_text(json.dumps(is_sound))
    dist.barrier()
