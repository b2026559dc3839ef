"""`opscope broker`, and what `opscope up` shares with it."""

from __future__ import annotations

import argparse
import importlib.util
import shlex
import sys
from collections.abc import Callable

from opscope.broker.logs import log_to
from opscope.broker.transport.address import home
from opscope.client.cluster.service.access import Listen
from opscope.client.cluster.service.detach import detach
from opscope.client.cluster.service.service import Service, log_file
from opscope.client.errors import CLEAN, UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--listen", metavar="HOST:PORT", help="also admit other hosts, by key; * stands for every address"
    )
    parser.add_argument(
        "--metrics", metavar="[HOST:]PORT", help="serve Prometheus metrics, on loopback unless HOST is given"
    )
    parser.add_argument("--detach", action="store_true", help="run in the background once ready")


def run(arguments: argparse.Namespace) -> int:
    return serve(arguments, lambda service: "The broker is ready. Add devices with `opscope worker`.")


def addresses(arguments: argparse.Namespace) -> tuple[Listen | None, Listen | None]:
    """Those of `--listen` and `--metrics`."""
    listen = Listen.parse(arguments.listen) if arguments.listen else None
    return listen, _metrics_address(arguments.metrics) if arguments.metrics else None


def serve(arguments: argparse.Namespace, start_workers: Callable[[Service], str]) -> int:
    """Runs a broker until it is told to stop. `start_workers` says what is ready."""
    listen, metrics = addresses(arguments)
    log_to(sys.stderr, "warning")

    def run_service(ready: Callable[[], None]) -> int:
        with Service() as service:
            service.start_broker(listen)
            rows = {"Address": service.address}
            if service.endpoint:
                rows["Other hosts"] = f"{service.endpoint}, with a file from `opscope keys add NAME`"
            if metrics:
                from opscope.client.cluster.service.metrics import serve_metrics

                server = serve_metrics(service.address, *metrics)
                rows["Metrics"] = f"http://{metrics._replace(port=server.server_port)}/metrics"
            print(start_workers(service))
            rows["Connect"] = f"Client() and the opscope commands find it by themselves{_condition()}"
            if arguments.detach:
                rows["Log"] = str(log_file())
            rows["Stop"] = "opscope down" if arguments.detach else "Ctrl-C, or opscope down"
            print(*(f"  {name + ':':13}{text}" for name, text in rows.items()), sep="\n", flush=True)
            ready()
            log_to(sys.stderr, "info")
            service.serve()
        return CLEAN

    return detach(run_service, log_file()) if arguments.detach else run_service(lambda: None)


def _condition() -> str:
    return "" if home() == home().home() / ".opscope" else f", given OPSCOPE_HOME={shlex.quote(str(home()))}"


def _metrics_address(text: str) -> Listen:
    if importlib.util.find_spec("prometheus_client") is None:
        raise UsageError("--metrics needs prometheus-client: pip install 'opscope[metrics]'")
    host, port = Listen.parse(f"127.0.0.1:{text}" if text.isdecimal() else text)
    return Listen("0.0.0.0" if host == "*" else host, port)
