"""Starts a real Dask scheduler and worker processes on the loopback interface."""

import os
import subprocess
from contextlib import suppress

import psutil
from distributed import Client

from testkit.workspace import BIN_DIRECTORY, find_free_port

_LOOPBACK_OPTIONS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
UNMOUNTED = "not on the workers"
# Runs at the start of each worker and its decoders: hides UNMOUNTED paths and forbids database connections.
_SITECUSTOMIZE = f"""
import os, sys

def stat(path, *arguments, real=os.stat, **options):
    return real("" if {UNMOUNTED!r} in str(path) else path, *arguments, **options)

def refuse_databases(event, arguments):
    assert event != "sqlite3.connect", "A worker opened a database"

os.stat = stat
sys.addaudithook(refuse_databases)
"""


class LoopbackCluster:
    def __init__(self, directory):
        self.directory, port = directory, find_free_port()
        self.address, self.workers = f"tcp://127.0.0.1:{port}", {}
        (directory / "sitecustomize.py").write_text(_SITECUSTOMIZE, encoding="utf-8")
        self.scheduler = self._start_process("scheduler", "--port", str(port))
        self.client = Client(self.address, timeout=300, set_as_default=False)

    def _start_process(self, *arguments):
        paths = os.pathsep.join([str(self.directory), *filter(None, [os.environ.get("PYTHONPATH")])])
        command = [BIN_DIRECTORY / "dask", *arguments, *_LOOPBACK_OPTIONS]
        return psutil.Popen(
            command, cwd=self.directory, env=os.environ | {"PYTHONPATH": paths}, stderr=subprocess.DEVNULL
        )

    def ensure_workers(self, count):
        while len(self.workers) < count:
            port = find_free_port()
            options = ["--worker-port", str(port), "--nthreads", "1", "--no-nanny", "--local-directory", "."]
            self.workers[f"tcp://127.0.0.1:{port}"] = self._start_process("worker", self.address, *options)
        self.client.wait_for_workers(count, timeout=300)

    def kill_busy_worker(self):
        """Kill a worker that is processing a task, and return whether there was one."""
        busy_addresses = [
            address for address, tasks in self.client.processing().items() if tasks and address in self.workers
        ]
        if busy_addresses:
            kill_process(self.workers.pop(busy_addresses[0]))
        return bool(busy_addresses)

    def close(self):
        self.client.close()
        for process in [*self.workers.values(), self.scheduler]:
            kill_process(process)


def kill_process(process):
    with suppress(psutil.NoSuchProcess):
        process.kill()
    process.wait()
