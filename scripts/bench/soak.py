"""Many requests from many clients, while workers and the broker are killed. Exits 1 if a promise broke.

Half of the clients allow retries, and must get every result. The others allow none: each of their requests
must end with its result or with the error of a kill, and must never have started twice. Some
requests are gangs, each of whose ranks is held to the same.
"""

import argparse
import collections
import contextlib
import fcntl
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

from opscope.broker.transport.connection import ask_status
from opscope.client import BrokerLost, Client, WorkerCrashed

IN_FLIGHT = 8
GANG_EVERY = 20
LONGEST_WAIT = 120
SETTLING = 3  # Seconds in which a restarted broker is still being joined.
# A client's pool of shared memory comes and goes with the load, at two descriptors a segment.
MOST_GROWTH = {"MiB": 16, "descriptors": 16}


def work(folder, client, number, data):
    """Notes that it started, and whether the device was in use. A killed process loses its lock."""
    rank = int(os.environ.get("RANK", 0))
    with open(f"{folder}/device-{os.environ['SOAK_DEVICE']}", "a") as log:
        try:
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("shared", file=log)
        print(client, number, rank, file=log, flush=True)
        if number % 10 == 0:
            time.sleep(0.005)  # So that kills often meet a running request.
    return (client, number, rank), data


def nproc_of(number, devices):
    """From 2 up to the whole pool, or None for a single request."""
    return None if number % GANG_EVERY or devices < 2 else 2 + number // GANG_EVERY % (devices - 1)


def allows_retries(client):
    return client % 2 == 0


def run_client(folder, devices, me, count, progress, allowed, results):
    outcomes, answers = collections.Counter(), bytearray(count)
    room = threading.Semaphore(IN_FLIGHT)

    def check(future, number):
        answers[number] += 1
        if (error := future.exception()) is None:
            nproc = nproc_of(number, devices)
            names, data = zip(*(future.result() if nproc else [future.result()]), strict=True)
            right = names == tuple((me, number, rank) for rank in range(nproc or 1))
            right = right and (np.array(data) == number * 100 + me).all()
            outcomes[("returned by a gang" if nproc else "returned") if right else "wrong"] += 1
        elif isinstance(error, WorkerCrashed | BrokerLost) and not allows_retries(me):
            outcomes[type(error).__name__] += 1
            time.sleep(0.1)  # Or a restart of the broker would use up the requests.
        else:
            outcomes["unexpected"] += 1
            print(f"client {me}, request {number}: {error!r}", file=sys.stderr)
        progress[me] += 1
        room.release()

    client = Client(f"{folder}/cluster.json").options(retries=50 if allows_retries(me) else 0)
    for number in range(count):
        while number > allowed.value * count:
            time.sleep(0.01)
        if not room.acquire(timeout=LONGEST_WAIT):
            break
        data = np.full(50_000 if number % 100 == 0 else 4, number * 100 + me)
        future = client.options(nproc=nproc_of(number, devices)).submit(work, folder, me, number, data)
        future.add_done_callback(lambda future, number=number: check(future, number))
    else:
        all(room.acquire(timeout=LONGEST_WAIT) for _ in range(IN_FLIGHT))
    outcomes["lost"], outcomes["answered twice"] = answers.count(0), sum(n > 1 for n in answers)
    results.put(outcomes)


class Cluster(contextlib.ExitStack):
    """One supervisor per device, so that a request can learn its device from the environment."""

    def __init__(self, folder, devices):
        super().__init__()
        self._folder = folder
        self.broker = self._start("broker")
        self.supervisors = [
            self._start("worker", "--devices", f"cpu:{slot}", SOAK_DEVICE=str(slot))
            for slot in range(devices)
        ]

    def workers(self):
        try:
            status = ask_status(f"{self._folder}/cluster.json")
        except (ConnectionError, ValueError):
            return []
        return [worker["pid"] for worker in status["workers"] if worker["state"] in ("idle", "busy")]

    def kill_worker(self):
        ready = self.workers()
        ours = [psutil.Process(supervisor.pid).children(recursive=True) for supervisor in self.supervisors]
        victims = [process for family in ours for process in family if process.pid in ready]
        if len(victims) < 2:  # One is always left, so that the run goes on.
            return False
        random.choice(victims).kill()
        return True

    def kill_broker(self):
        self.broker.kill()
        self.broker.wait()
        self.broker = self._start("broker")
        return True

    def _start(self, *words, **variables):
        environment = {**os.environ, "OPSCOPE_HOME": self._folder, "OPSCOPE_LOG": "error", **variables}
        environment.pop("OPSCOPE_ADDRESS", None)
        command = [sys.executable, "-m", "opscope.client", *words]
        process = self.enter_context(subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL))
        self.callback(process.send_signal, signal.SIGINT)
        return process


def sample(usage, **groups):
    for role, processes in groups.items():
        for process in processes:
            with contextlib.suppress(psutil.Error):
                found = psutil.Process(process.pid)
                if (rss := found.memory_info().rss) and time.time() - found.create_time() > SETTLING:
                    usage[role, process.pid].append((rss / 2**20, found.num_fds()))


def growth(usage):
    """By role, the largest rise from the second quarter of a process's life to the last."""
    rises = collections.defaultdict(lambda: np.zeros(2))
    for (role, _), samples in usage.items():
        if len(samples) >= 8:
            _, early, _, late = (np.median(part, axis=0) for part in np.array_split(np.array(samples), 4))
            rises[role] = np.maximum(rises[role], late - early)
    return rises


def soak(options, folder):
    spawn = multiprocessing.get_context("spawn")
    progress, results = spawn.RawArray("q", options.clients), spawn.Queue()
    allowed = spawn.RawValue("d")  # The share of its requests that a client may have sent.
    each = options.requests // options.clients
    kills, usage = collections.Counter(), collections.defaultdict(list)
    deadline = time.monotonic() + options.seconds
    with Cluster(folder, options.devices) as cluster:
        while len(cluster.workers()) < options.devices and time.monotonic() < deadline:
            time.sleep(0.1)
        shared = each, progress, allowed, results
        clients = [
            spawn.Process(target=run_client, args=(folder, options.devices, me, *shared), daemon=True)
            for me in range(options.clients)
        ]
        for client in clients:
            client.start()
        plans = {cluster.kill_worker: options.worker_kills, cluster.kill_broker: options.broker_kills}
        while any(client.is_alive() for client in clients):
            if time.monotonic() > deadline:
                sys.exit(f"only {sum(progress):,} requests had ended after {options.seconds} s")
            # The kills are spread evenly. They have to wait for restarts, so the clients wait for them.
            share = sum(progress) / options.requests
            for kill, planned in plans.items():
                if kills[kill] < min(planned, int(share * (planned + 2))):
                    kills[kill] += kill()
            allowed.value = min((kills[kill] + 2) / (planned + 2) for kill, planned in plans.items())
            if all(progress):
                sample(usage, broker=[cluster.broker], supervisor=cluster.supervisors, client=clients)
            time.sleep(0.03)
    outcomes = collections.Counter()
    for _ in clients:
        outcomes.update(results.get(timeout=5))
    return outcomes, [kills[kill] for kill in plans], growth(usage)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = {"requests": 100_000, "clients": 8, "devices": 4, "worker-kills": 200, "broker-kills": 5}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--seconds", type=int, default=900, help="give up after this long")
    options = parser.parse_args()

    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="opscope-soak-") as folder:
        outcomes, kills, rises = soak(options, folder)
        logs = (path.read_text().splitlines() for path in Path(folder).glob("device-*"))
        starts = collections.Counter(line for log in logs for line in log)
    faults = {name: outcomes.pop(name, 0) for name in ("lost", "answered twice", "wrong", "unexpected")}
    faults["two at once on a device"] = starts.pop("shared", 0)
    again = collections.Counter(allows_retries(int(line.split()[0])) for line in starts if starts[line] > 1)
    faults["rerun without retries"] = again[False]
    faults["kills that were not made"] = options.worker_kills + options.broker_kills - sum(kills)

    print(f"{time.monotonic() - began:.0f} s; workers killed {kills[0]} times, the broker {kills[1]} times")
    for name, count in {**outcomes, "rerun with retries": again[True], **faults}.items():
        print(f"{name:26}{count:>9,}")
    for role in ("broker", "supervisor", "client"):
        shown = "{:9.1f} MiB, {:.0f} descriptors".format(*rises[role]) if role in rises else "not measured"
        print(f"growth of a {role:14}{shown}")
    grew = any((rise > list(MOST_GROWTH.values())).any() for rise in rises.values())
    return int(any(faults.values()) or grew)


if __name__ == "__main__":
    sys.exit(main())
