"""The pytest plugin: the fixtures `opscope` and `assert_audits_clean`.

    def test_block(assert_audits_clean):
        assert_audits_clean(train_step, args=(model, batch))

pytest loads it in every run, so it imports the rest of opscope only when a fixture is asked for.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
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
def opscope(pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Client]:
    """A client of the pool at --opscope-address or OPSCOPE_ADDRESS, or else of an embedded cluster."""
    from opscope.client import Client, OpscopeError

    address, init = pytestconfig.getoption("opscope_address"), pytestconfig.getoption("opscope_init")
    if address and init:
        pytest.fail("--opscope-init is for an embedded cluster: leave it or --opscope-address out", False)
    if not init:
        address = address or os.environ.get("OPSCOPE_ADDRESS")
    try:
        client = Client(address or _embedded(pytestconfig, tmp_path_factory.getbasetemp(), init))
    except (OpscopeError, OSError, ValueError) as error:
        raise pytest.fail.Exception(f"opscope: {error}", pytrace=False) from None
    yield client.options(device=pytestconfig.getoption("opscope_device"))
    client.shutdown(cancel_futures=True)


@pytest.fixture
def assert_audits_clean(opscope: Client) -> Callable[..., Report]:
    """Takes the arguments of `Client.audit`, and fails with the text of any finding, or of lost work.

    An audit that is incomplete in another way warns, and with `strict=True` fails.
    """

    def check(*args: Any, strict: bool = False, **kwargs: Any) -> Report:
        __tracebackhide__ = True
        report = opscope.audit(*args, **kwargs)
        if report.findings or report.lost or (strict and not report.complete):
            raise AssertionError(str(report))
        if not report.complete:
            warnings.warn(f"the audit is incomplete:\n{report}", RuntimeWarning, stacklevel=2)
        return report

    return check


def _embedded(config: pytest.Config, temporary: Path, init: str | None) -> str:
    """The address of the run's one cluster, so that each device has one worker under xdist too.

    The first process to ask starts it, and stops it once no other holds the lock of its users.
    """
    import fcntl

    from opscope.client import LocalCluster

    folder = temporary.parent if hasattr(config, "workerinput") else temporary
    known = folder / "opscope-address"
    users = (folder / "opscope-users").open("w")
    config.add_cleanup(users.close)
    with (folder / "opscope-start").open("w") as starting:
        fcntl.flock(starting, fcntl.LOCK_EX)
        fcntl.flock(users, fcntl.LOCK_SH)
        if not known.exists():
            cluster = LocalCluster(init=config.invocation_params.dir / init if init else None)
            known.write_text(cluster.address)

            def stop() -> None:
                fcntl.flock(users, fcntl.LOCK_EX)
                known.unlink()
                cluster.close()

            config.add_cleanup(stop)
        return known.read_text()
