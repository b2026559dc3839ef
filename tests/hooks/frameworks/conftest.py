"""Every test here that takes `kit` runs once for each framework."""

import importlib

import numpy as np
import pytest


@pytest.fixture(
    params=[
        pytest.param("torch", marks=pytest.mark.numpy1),
        pytest.param("mindspore", marks=pytest.mark.mindspore),
    ]
)
def kit(request, programs, monkeypatch):
    monkeypatch.syspath_prepend(programs)
    return importlib.import_module(f"{request.param}_kit")


@pytest.fixture(params=["mlp", "cnn", "transformer"])
def network(request, kit):
    return getattr(importlib.import_module("kit_networks"), request.param)


@pytest.fixture
def values():
    generator = np.random.default_rng(0)
    return lambda *shape: generator.standard_normal(shape).astype(np.float32)
