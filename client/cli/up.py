"""`opscope up`: a broker, with workers on this host or in Slurm jobs."""

from __future__ import annotations

import argparse
from typing import Any

from opscope.client.cli import broker
from opscope.client.cli.worker import add_device_arguments, init_file
from opscope.client.cluster.service.service import Service, log_file
from opscope.client.errors import UsageError
from opscope.hooks.printable import printable
from opscope.worker.devices import discover


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_arguments(parser)
    broker.add_arguments(parser)
    parser.add_argument(
        "--slurm", metavar="N", type=int, help="submit N jobs of workers; the words after -- go to sbatch"
    )


def run(arguments: argparse.Namespace) -> int:
    init = init_file(arguments)
    if arguments.slurm is not None:
        return _run_on_slurm(arguments, init)
    if arguments.passed_on:
        raise UsageError("the words after -- are for sbatch; add --slurm N, or leave them out")
    broker.addresses(arguments)  # A typing mistake is refused before the devices are looked for.
    devices = discover(arguments.devices, init=bool(init))

    def start_workers(service: Service) -> str:
        service.start_workers(devices, init, log_file() if arguments.detach else None)
        return _ready(service.wait_until_ready(devices))

    return broker.serve(arguments, start_workers)


def _run_on_slurm(arguments: argparse.Namespace, init: str | None) -> int:
    if arguments.slurm < 1:
        raise UsageError(f"--slurm {arguments.slurm} would submit no job; give a number from 1 up")
    arguments.listen = arguments.listen or "*:*"
    flags = ["--devices", arguments.devices, *(["--init", init] if init else [])]

    def submit_jobs(service: Service) -> str:
        assert service.endpoint
        service.jobs.submit(arguments.slurm, service.endpoint, flags, arguments.passed_on)
        print(f"Waiting for Slurm jobs {', '.join(service.jobs.ids)}", flush=True)
        workers = service.wait_until_ready([])
        late = len(service.jobs.ids) - len({worker["host"] for worker in workers})
        note = f"\n{late} of the jobs have yet to start; requests wait for them." if late > 0 else ""
        return _ready(workers) + note

    return broker.serve(arguments, submit_jobs)


def _ready(workers: list[dict[str, Any]]) -> str:
    names = ", ".join(printable(f"{worker['host']}/{worker['device']}") for worker in workers)
    return f"The cluster is ready, with {names or 'no worker so far'}."
