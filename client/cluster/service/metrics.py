"""The broker's status as Prometheus metrics. It is asked for at each scrape, so requests pay nothing."""

from __future__ import annotations

from collections.abc import Iterator
from wsgiref.simple_server import WSGIServer

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from opscope.broker.transport.connection import ask_status

_GAUGES = {
    "queued": ("opscope_queued_requests", "Requests that wait for a device"),
    "queued_bytes": ("opscope_queued_bytes", "The size of the requests that wait"),
    "clients": ("opscope_clients", "Connected clients"),
}
_STATES = ("starting", "idle", "busy", "failing", "leaving")


def serve_metrics(address: str, host: str, port: int) -> WSGIServer:
    registry = CollectorRegistry()
    registry.register(_Status(address))
    try:
        return start_http_server(port, host, registry)[0]
    except OSError as error:
        raise OSError(f"cannot serve metrics on {host}:{port}: {error.strerror}") from None


class _Status(Collector):
    def __init__(self, address: str) -> None:
        self._address = address

    def collect(self) -> Iterator[Metric]:
        status = ask_status(self._address)
        status["clients"] -= 1  # The one that asked.
        for key, (name, meaning) in _GAUGES.items():
            yield GaugeMetricFamily(name, meaning, value=status[key])
        workers = GaugeMetricFamily(
            "opscope_worker_state", "1 for the state that a worker is in", labels=["host", "device", "state"]
        )
        for worker in status["workers"]:
            for state in _STATES:
                workers.add_metric([worker["host"], worker["device"], state], worker["state"] == state)
        yield workers
        counters = status["counters"]
        yield CounterMetricFamily(
            "opscope_worker_exits", "Workers that died or were stopped", value=counters.pop("worker_exits", 0)
        )
        requests = CounterMetricFamily("opscope_requests", "What happened to requests", labels=["event"])
        for event, count in {"submitted": 0, **counters}.items():
            requests.add_metric([event], count)
        yield requests
