import os

import pytest

from opscope.hooks import vendors
from opscope.hooks.vendors import NO_DEVICE_VISIBLE
from opscope.worker.devices import discover


@pytest.fixture(autouse=True)
def host(tmp_path, monkeypatch):
    """Eight cores and no accelerator. `host(tool, listing)` installs a vendor's tool."""
    for variable in (*NO_DEVICE_VISIBLE, "OMP_NUM_THREADS", "CUDA_DEVICE_ORDER", "SLURM_JOB_ID"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    monkeypatch.setattr(vendors.glob, "glob", lambda pattern: list(tmp_path.glob(pattern.lstrip("/"))))

    def install(tool, listing):
        (tmp_path / tool).write_text(f"#!/bin/sh\necho '{listing}'\n")
        (tmp_path / tool).chmod(0o700)

    return install


def seen_as(variable, spec="auto"):
    return {device.name: device.environment[variable] for device in discover(spec)}


def test_with_no_accelerator_cpu_slots_divide_the_cores():
    assert [(d.name, d.local_name, d.threads) for d in discover("auto")] == [
        (f"cpu:{slot}", "cpu", 2) for slot in range(4)
    ]
    assert seen_as("OMP_NUM_THREADS", " cpu:2, cpu:5,") == {"cpu:2": "4", "cpu:5": "4"}


def test_a_cpu_slot_sees_no_accelerator():
    assert seen_as("CUDA_VISIBLE_DEVICES", "cpu:0") == {"cpu:0": ""}


def test_each_nvidia_worker_sees_only_its_own_card(host):
    host("nvidia-smi", "GPU 0: A100 (UUID: GPU-a)\n  MIG 1g.5gb Device 0:\nGPU 1: A100 (UUID: GPU-b)")
    assert seen_as("CUDA_VISIBLE_DEVICES") == {"cuda:0": "0", "cuda:1": "1"}
    assert {device.local_name for device in discover("auto")} == {"cuda:0"}
    with pytest.raises(ValueError, match="offers no cuda:2: 2 are available"):
        discover("cuda:2")


def test_amd_cards_are_narrowed_through_the_variable_that_is_set(host, monkeypatch):
    host("rocm-smi", "GPU[0] : Device Name: MI300\nGPU[0] : Device ID: 1\nGPU[1] : Device Name: MI300")
    assert seen_as("HIP_VISIBLE_DEVICES") == {"cuda:0": "0", "cuda:1": "1"}
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "1")
    assert seen_as("ROCR_VISIBLE_DEVICES") == {"cuda:1": "1"}


@pytest.mark.parametrize(
    ("file", "kind", "variable"),
    [("davinci", "npu", "ASCEND_RT_VISIBLE_DEVICES"), ("cambricon_dev", "mlu", "MLU_VISIBLE_DEVICES")],
)
def test_npus_are_found_by_their_device_files(tmp_path, file, kind, variable):
    (tmp_path / "dev").mkdir()
    for suffix in ("0", "1", "_manager"):
        (tmp_path / "dev" / f"{file}{suffix}").touch()
    assert seen_as(variable) == {f"{kind}:0": "0", f"{kind}:1": "1"}


@pytest.mark.parametrize(
    ("inherited", "expected"),
    [
        ("2,5", {"cuda:2": "2", "cuda:5": "5"}),
        ("GPU-8f1, MIG-GPU-3/1/0", {"cuda:GPU-8f1": "GPU-8f1", "cuda:MIG-GPU-3-1-0": "MIG-GPU-3/1/0"}),
        ("1,-1,2", {"cuda:1": "1"}),
    ],
)
def test_the_inherited_variable_gives_the_real_ids(monkeypatch, inherited, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", inherited)
    assert seen_as("CUDA_VISIBLE_DEVICES") == expected


@pytest.mark.parametrize("inherited", ["", "NoDevFiles", "-1"])
def test_hidden_cards_are_never_used(host, monkeypatch, inherited):
    host("nvidia-smi", "GPU 0: A100")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", inherited)
    assert {device.local_name for device in discover("auto")} == {"cpu"}
    with pytest.raises(ValueError, match="CUDA_VISIBLE_DEVICES"):
        discover("cuda:0")


def test_a_slurm_job_takes_only_what_it_was_granted(host, monkeypatch):
    host("nvidia-smi", "GPU 0: A100")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "2")
    assert seen_as("OMP_NUM_THREADS") == {"cpu:0": "1", "cpu:1": "1"}


def test_listed_cards_are_taken_on_trust_where_nothing_can_count_them(caplog):
    assert seen_as("CUDA_VISIBLE_DEVICES", "cuda:2,cuda:5") == {"cuda:2": "2", "cuda:5": "5"}
    assert "no cuda device was found" in caplog.text


@pytest.mark.parametrize("spec", ["", "gpu:0", "cpu:x", "cuda:", "cuda", "cpu:0,cpu:0", "auto,cpu", "0,1"])
def test_a_wrong_list_is_refused(spec):
    with pytest.raises(ValueError, match="device"):
        discover(spec)
