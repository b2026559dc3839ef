"""`client.measure` beside `torch.utils.benchmark`, on the same worker, for ops from 20 us to 100 ms.

The two take turns, so that both see the same machine. The last column is `torch.utils.benchmark` against
itself: what noise alone does to such a ratio.
"""

import statistics

import torch

from opscope.client import Client, LocalCluster

ROUNDS = 9
OPS = {
    "softmax 128 x 256": (torch.softmax, (torch.randn(128, 256), -1)),
    "matmul 128": (torch.matmul, (torch.randn(128, 128), torch.randn(128, 128))),
    "gelu 512 x 512": (torch.nn.functional.gelu, (torch.randn(512, 512),)),
    "conv2d 32 x 56 x 56": (torch.conv2d, (torch.randn(1, 32, 56, 56), torch.randn(32, 32, 3, 3))),
    "sort 100,000": (torch.sort, (torch.randn(100_000),)),
    "matmul 1,024": (torch.matmul, (torch.randn(1024, 1024), torch.randn(1024, 1024))),
    "matmul 1,792": (torch.matmul, (torch.randn(1792, 1792), torch.randn(1792, 1792))),
}


def peer_median(function, args):
    from torch.utils.benchmark import Timer

    names = {"function": function, "args": args}
    timer = Timer("function(*args)", globals=names, num_threads=torch.get_num_threads())
    return timer.blocked_autorange(min_run_time=0.5).median


def main():
    print(f"{'op':22}{'peer, us':>12}{'ours / peer':>13}{'peer / peer':>13}")
    with LocalCluster("cpu:0,cpu:1") as cluster, Client(cluster.address) as pool:
        client = pool.options(device="cpu:0")
        for name, (function, args) in OPS.items():
            peers, ours = [client.run(peer_median, function, args)], []
            for _ in range(ROUNDS):
                ours.append(client.measure(function, args).median)
                peers.append(client.run(peer_median, function, args))
            ratio, noise = (
                statistics.median(mine / theirs for mine, theirs in zip(times, peers[:-1], strict=True))
                for times in (ours, peers[1:])
            )
            print(f"{name:22}{statistics.median(peers) * 1e6:12,.0f}{ratio:13.3f}{noise:13.3f}", flush=True)


if __name__ == "__main__":
    main()
