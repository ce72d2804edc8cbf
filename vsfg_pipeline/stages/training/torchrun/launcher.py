"""Launches torchrun for one stage, on the pipeline's machine (node 0) and on assistant nodes."""

import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from vsfg_pipeline.config.file import read_settings
from vsfg_pipeline.config.training import TrainingSettings
from vsfg_pipeline.lake.lake import check_format_supported
from vsfg_pipeline.lake.layout import WorkspaceLayout
from vsfg_pipeline.utils.errors import VsfgError

TASK_FILENAME = "task.json"
WORKER_MODULE = "vsfg_pipeline.stages.training.torchrun.worker"
POLL_INTERVAL_SECONDS = 2
STDERR_FD = 2
LOCK_VARIABLE = "VSFG_LAUNCHER_LOCK"


def get_task_directory(layout: WorkspaceLayout) -> Path:
    """Return the directory of the task's files, which exists only while a stage runs in several processes."""
    return layout.cache / "checkpoints" / "task"


def run_torchrun(layout: WorkspaceLayout, settings: TrainingSettings, machine: int) -> bool:
    """Run the workers of node `machine` on the workspace's task. Return whether all succeeded."""
    with TemporaryDirectory() as private_directory:
        rendezvous, defaults = (
            _get_network_rendezvous(settings, machine)
            if settings.machines > 1
            else _get_local_rendezvous(Path(private_directory))
        )
        worker_arguments = [f"--nproc-per-node={settings.processes}", "-m", WORKER_MODULE, str(layout.root)]
        # PYTHONSAFEPATH prevents imports from the current directory. Workers set their own thread counts.
        environment = {"OMP_NUM_THREADS": "1", **defaults, **os.environ, "PYTHONSAFEPATH": "1"}
        command = [sys.executable, "-m", __name__, *rendezvous, *worker_arguments]
        environment[LOCK_VARIABLE] = str(Path(private_directory) / "launcher.lock")
        with (
            FileLock(environment[LOCK_VARIABLE]) as lock,
            subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=STDERR_FD, env=environment) as process,
        ):
            try:
                return process.wait() == 0
            finally:
                lock.release()  # Before Popen.__exit__, which waits for the processes to exit.


def _get_local_rendezvous(private_directory: Path) -> tuple[list[str], dict[str, str]]:
    """Return torchrun arguments and environment defaults for a file-based rendezvous on the loopback interface.

    `--standalone` is not used, because it listens on every interface without authentication.
    """
    rendezvous = [
        "--rdzv-backend=c10d",
        "--rdzv-conf=store_type=file",
        f"--rdzv-endpoint={private_directory / 'rendezvous'}",
    ]
    loopback = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), socket.if_indextoname(1))
    return [*rendezvous, "--local-addr=127.0.0.1"], {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", **loopback}


def _get_network_rendezvous(settings: TrainingSettings, machine: int) -> tuple[list[str], dict[str, str]]:
    return [f"--nnodes={settings.machines}", f"--node-rank={machine}", f"--rdzv-endpoint={settings.coordinator}"], {}


def run_assistant_node(layout: WorkspaceLayout, machine: int) -> None:
    """Join every stage that machine 0 starts, until interrupted. This reads files and opens no database."""
    check_format_supported(layout)
    settings = read_settings(layout.config).training
    if not 0 < machine < settings.machines:
        raise VsfgError(
            f"training.machines is {settings.machines} in {layout.config}, so there is no machine {machine} to assist. "
            "Machine 0 runs the pipeline, and the others count from 1."
        )
    print(f"Waiting for training to start at {settings.coordinator}. Ctrl-C stops.", file=sys.stderr)
    while True:
        if (get_task_directory(layout) / TASK_FILENAME).exists():
            run_torchrun(layout, settings, machine)
        time.sleep(POLL_INTERVAL_SECONDS)


def exit_with_launcher() -> None:
    """Exit when the launcher releases its file lock, so that even a killed run leaves no process holding a GPU.

    A thread blocked on piped standard input would deadlock imports on Windows (numpy/numpy#24290).
    """
    lock = FileLock(os.environ[LOCK_VARIABLE])

    def wait_for_release() -> None:
        try:
            lock.acquire()
        finally:
            os._exit(1)

    threading.Thread(target=wait_for_release, daemon=True).start()


if __name__ == "__main__":
    from torch.distributed.run import main

    exit_with_launcher()
    main()
