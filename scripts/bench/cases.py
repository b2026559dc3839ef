"""How long `opscope test` takes over 2,000 small cases on two warm CPU slots.

The time is the whole command's: reading the table, running and judging each case, and writing three files.
"""

import csv
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from opscope.client import LocalCluster

CASES = 2000
CALLS = [
    ("torch.add", "((32,{n}),(32,{n}))", "{'alpha':2}"),
    ("torch.mul", "((4,1,{n}),(1,5,{n}))", ""),
    ("torch.Tensor.relu_", "((32,{n}),)", ""),
    ("torch.nn.functional.gelu", "((32,{n}),)", ""),
    ("torch.softmax", "((32,{n}),)", "{'dim':-1}"),
    ("torch.sum", "((32,{n}),)", "{'dim':0}"),
    ("torch.matmul", "((16,{n}),({n},16))", ""),
    ("torch.cat", "(((2,{n}),(5,{n})),)", "{'dim':0}"),
    ("torch.nn.functional.group_norm", "((2,4,{n}),(4,),(4,))", "{'num_groups':2}"),
    ("torch.nn.functional.conv1d", "((1,3,{n}),(4,3,3),(4,))", "{'padding':1}"),
]


def write_table(path, count):
    every = itertools.product(range(8, 200), ("fp32", "fp16", "bf16"), CALLS)
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["api_name", "tensor_view_shapes", "tensor_dtypes", "attributes"])
        for n, dtype, (function, shapes, attributes) in itertools.islice(every, count):
            table.writerow([function, shapes.format(n=n), dtype, attributes])


def seconds_for(count, address, folder, *flags):
    write_table(folder / "cases.csv", count)
    files = "--json", "results.json", "--csv", "results.csv", "--junit", "results.xml"
    command = [sys.executable, "-m", "opscope.client", "test", "cases.csv", "--address", address, *files]
    began = time.perf_counter()
    subprocess.run([*command, *flags], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    seconds = time.perf_counter() - began
    cases = json.loads((folder / "results.json").read_text())["cases"]
    assert [(case["status"], case["unchecked"]) for case in cases] == [("pass", False)] * count
    return seconds


def main():
    with tempfile.TemporaryDirectory() as scratch, LocalCluster("cpu:0,cpu:1") as cluster:
        place = cluster.address, Path(scratch)
        seconds_for(120, *place, "--backward")
        forward = seconds_for(CASES, *place)
        print(f"{CASES:,} cases: {forward:.1f} s")
        print(f"with --backward: {seconds_for(CASES, *place, '--backward'):.1f} s")


if __name__ == "__main__":
    main()
