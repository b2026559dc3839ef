import csv
import json

import pytest

from opscope.client.cli.main import main


@pytest.fixture(scope="session")
def devices(programs):
    """The folder of devices that need no hardware."""
    backend_registration = pytest.importorskip("torch.utils.backend_registration")
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("a device written in Python needs a later PyTorch")
    return programs / "devices"


@pytest.fixture
def run_table(tmp_path):
    """`run_table(cluster, header, *rows)` gives each row's status and message."""

    def run(cluster, header, *rows):
        table, results = tmp_path / "cases.csv", tmp_path / "results.json"
        with open(table, "w", newline="") as file:
            csv.writer(file).writerows([["api_name", "tensor_view_shapes", "tensor_dtypes", *header], *rows])
        main(["test", str(table), "--backward", "--json", str(results), "--address", cluster.address])
        return [(case["status"], case["message"]) for case in json.loads(results.read_text())["cases"]]

    return run
