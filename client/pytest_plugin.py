"""The pytest plugin: the fixtures `opscope` and `assert_audits_clean`.

    def test_block(assert_audits_clean):
        assert_audits_clean(train_step, args=(model, batch))

pytest loads it in every run, so it imports the rest of opscope only when a fixture is asked for.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from opscope.client import Client, Report


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("opscope")
    group.addoption("--opscope-address", metavar="ADDRESS", help="use this pool, not an embedded cluster")
    group.addoption("--opscope-device", metavar="SELECTOR", help="a kind (cuda), a device or host/device")
    group.addoption("--opscope-init", metavar="FILE", help="run FILE first in the embedded cluster's workers")


@pytest.fixture(scope="session")
def opscope(pytestconfig: pytest.Config) -> Iterator[Client]:
    """A client of the pool at --opscope-address, or else of an embedded cluster."""
    from opscope.client import Client, LocalCluster

    address, init = pytestconfig.getoption("opscope_address"), pytestconfig.getoption("opscope_init")
    if address and init:
        pytest.fail("--opscope-init is for an embedded cluster: leave it or --opscope-address out", False)
    with ExitStack() as stack:
        if init:
            path = pytestconfig.invocation_params.dir / init
            address = stack.enter_context(LocalCluster("auto", init=path)).address
        client = stack.enter_context(Client(address))
        yield client.options(device=pytestconfig.getoption("opscope_device"))


@pytest.fixture
def assert_audits_clean(opscope: Client) -> Callable[..., Report]:
    """Takes the arguments of `Client.audit`, and fails with the text of any finding."""

    def check(*args: Any, **kwargs: Any) -> Report:
        __tracebackhide__ = True
        report = opscope.audit(*args, **kwargs)
        if report.findings:
            raise AssertionError(str(report))
        return report

    return check
