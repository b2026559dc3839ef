"""A gang that fits on no single host: one rank on the broker's, and one at the other end of a cable."""

import os

import pytest

from opscope.client import Client

pytestmark = pytest.mark.cluster

IPV4, IPV6 = ("10.0.9.{}", "/24", []), ("[fd00::{}]", "/64", ["nodad"])


@pytest.mark.parametrize(
    ("addresses", "name"),
    [(IPV4, "west"), (IPV6, "west"), (IPV6, "east")],
    ids=["IPv4", "IPv6", "IPv6, remote"],
)
def test_a_gang_spans_hosts(new_host, folder, tmp_path, until, addresses, name):
    """Hosts line up by name and the broker's is `localhost`, so rank 0 is the remote one only on `east`."""

    def total():
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        dist.all_reduce(x := torch.tensor(1 + dist.get_rank()))
        return x.item(), os.environ["LOCAL_RANK"], os.readlink("/proc/self/ns/net")

    pattern, prefix, flags = addresses
    head, other = hosts = [new_host(GLOO_SOCKET_IFNAME="cable") for _ in range(2)]
    head.run("ip", "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", other.pid)
    for last, host in enumerate(hosts, 1):
        host.run("ip", "link", "set", "cable", "addrgenmode", "none")  # Gloo takes the link's first address.
        host.run("ip", "address", "add", pattern.format(last).strip("[]") + prefix, "dev", "cable", *flags)
        host.run("ip", "link", "set", "cable", "up")
    head.run("opscope", "up", "--devices", "cpu:0", "--listen", f"{pattern.format(1)}:7800", "--detach")
    try:
        head.run("opscope", "keys", "add", name, "--role", "worker", "-o", key := tmp_path / "key.json")
        other.start("opscope", "worker", "--address", key, "--devices", "cpu:0", "--host", name)
        with Client(folder / "my home" / "cluster.json") as client:
            until(lambda: len(client.workers()) == 2)
            by_rank = hosts[::-1] if name == "east" else hosts
            expected = [(3, "0", os.readlink(f"/proc/{host.pid}/ns/net")) for host in by_rank]
            assert client.options(nproc=2, timeout=120).run(total) == expected
    finally:
        head.run("opscope", "keys", "revoke", name, check=False)
        head.run("opscope", "down")
