"""Faults to inject, and functions for `ScenarioProcess`. Child processes must be able to import them."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress

import pytest

from testkit import nightly_scenario


@contextmanager
def mount_tmpfs(directory):
    """Mount a 64 MB tmpfs on `directory`, or skip the test if that is not permitted."""
    directory.mkdir(exist_ok=True)
    command = ["mount", "-t", "tmpfs", "-o", "size=64m", "vsfg-test", directory]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip("this user may not mount a tmpfs")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", directory], capture_output=True)


def fill_disk(path):
    """Write to `path` until its file system is full."""
    with suppress(OSError), open(path, "wb", buffering=0) as file:
        while file.write(bytes(1 << 20)):
            pass


def send_sigint():
    os.killpg(0, signal.SIGINT)  # `ScenarioProcess` gives this process and its workers their own process group.


def run_with_hub_endpoint(paths, endpoint):
    """Run and search with the torch backend, which loads the hub's weights every time."""
    from huggingface_hub import constants

    os.environ.update(HF_ENDPOINT=endpoint, NO_PROXY="127.0.0.1")
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    vars(constants).update(ENDPOINT=endpoint, HUGGINGFACE_CO_URL_TEMPLATE=template, HF_HUB_OFFLINE=False)
    nightly_scenario.run_command(paths, "config", "runtime.backend=torch")
    nightly_scenario.run_nightly(paths, use_dagster=False)
    return nightly_scenario.run_search(paths)
