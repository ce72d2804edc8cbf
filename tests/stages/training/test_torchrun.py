"""Training in two CPU processes, by torchrun over gloo on the loopback interface."""

import json
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ipaddress import ip_address

import psutil
import pytest
import torch
from filelock import FileLock

from testkit.cub import replace_column
from testkit.workspace import find_free_port, run_cli, wait_until
from tests.stages.training.conftest import configure_lake
from tests.stages.training.support import create_trainer
from vsfg_pipeline.planner.graph import BUILD_SPECS
from vsfg_pipeline.planner.staleness import StalenessResolver
from vsfg_pipeline.stages.training import loop
from vsfg_pipeline.stages.training.torchrun import launcher
from vsfg_pipeline.utils.errors import VsfgError

TUNING_SETTINGS = {"tune": "blocks", "blocks": 1, "mixed_precision": False, "gradient_norm": 1, "weight_average": 0.9}
TUNING_SETTINGS |= {"stage1.loss": "simclr", "stage1.epochs": 0.4, "stage1.batch_size": 6, "augment.views": 1}
TUNING_SETTINGS |= {
    "stage2.epochs": 0.6,
    "stage2.species_per_batch": 3,
    "stage2.crops_per_species": 3,
}  # An odd batch size.


def get_listening_addresses():
    """Return the addresses on which this process's descendants listen."""
    addresses = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            addresses |= {sock.laddr.ip for sock in process.net_connections() if sock.status == psutil.CONN_LISTEN}
    return addresses


@pytest.mark.slow
def test_distributed_training_resumes_and_matches_single_process(lake, examples, monkeypatch):
    marks = [json.dumps({"eye": [0.3 + row % 5 / 10, 0.5]}) if row < 10 else None for row in range(len(examples))]
    lake, examples = configure_lake(lake, "runtime.backend=torch"), replace_column(examples, "parts", marks)
    single = create_trainer(lake, examples, TUNING_SETTINGS)
    initial, curves = single.module.export_weights(), single.train_stage("stage1") + single.train_stage("stage2")
    shutil.rmtree(lake.layout.cache / "checkpoints")

    steps, real_step = [], loop._TrainingState.step

    def interrupt_after_two_steps(*arguments):
        if len(steps) == 2:
            raise KeyboardInterrupt
        steps.append(real_step(*arguments))

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    # The patch stays active, so only the worker processes can take further steps.
    monkeypatch.setattr(loop._TrainingState, "step", interrupt_after_two_steps)
    with pytest.raises(KeyboardInterrupt):
        create_trainer(lake, examples, TUNING_SETTINGS).train_stage("stage1")
    distributed = create_trainer(lake, examples, TUNING_SETTINGS | {"processes": 2})
    with ThreadPoolExecutor() as pool:
        future, addresses = pool.submit(distributed.train_stage, "stage1"), set()
        wait_until(lambda: addresses.update(get_listening_addresses()) or future.done())
        distributed_curves = future.result()
    assert addresses and all(ip_address(address).is_loopback for address in addresses)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    distributed.settings = distributed.settings.model_copy(
        update={"processes": 1, "machines": 2, "coordinator": f"127.0.0.1:{find_free_port()}"}
    )
    with ThreadPoolExecutor() as pool:
        future = pool.submit(distributed.train_stage, "stage2")
        wait_until(
            lambda: future.done() or (launcher.get_task_directory(lake.layout) / launcher.TASK_FILENAME).exists()
        )
        assert not future.done() and launcher.run_torchrun(lake.layout, distributed.settings, machine=1)
        distributed_curves += future.result()

    assert [loss for _, loss in distributed_curves] == pytest.approx([loss for _, loss in curves], rel=1e-3, abs=1e-3)
    single_weights, distributed_weights = single.module.export_weights(), distributed.module.export_weights()
    for prefix in ("encoder.", "whiten", "project", "part_probe"):
        before, expected, actual = (
            torch.cat([weights[name].flatten() for name in initial if name.startswith(prefix)])
            for weights in (initial, single_weights, distributed_weights)
        )
        assert (actual - expected).norm() < 0.02 * (expected - before).norm()
    assert not launcher.get_task_directory(lake.layout).exists()


def test_worker_exits_when_launcher_releases_lock(tmp_path, monkeypatch):
    program = (
        f"import time, {launcher.__name__} as launch; launch.exit_with_launcher(); "
        "time.sleep(0.3); print('alive', flush=True); time.sleep(300)"
    )
    monkeypatch.setenv(launcher.LOCK_VARIABLE, str(tmp_path / "launcher.lock"))
    with (
        FileLock(tmp_path / "launcher.lock") as lock,
        subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process,
    ):
        first_line = process.stdout.readline()
        lock.release()
        assert (first_line.strip(), process.wait()) == (b"alive", 1)


def test_distribution_settings_make_nothing_stale(lake):
    resolver = StalenessResolver(
        configure_lake(lake, "training.processes=8", "training.coordinator=a:1", "training.machines=2")
    )
    assert not any(
        resolver.get_staleness(spec, None).reasons for spec in BUILD_SPECS.values() if spec.phase == "training"
    )


def test_multi_node_training_requires_coordinator_and_valid_node_rank(lake):
    with pytest.raises(VsfgError, match="HOST:PORT"):
        configure_lake(lake, "training.machines=2")
    assert (
        "training.machines is 1" in run_cli("-w", lake.layout.root, "models", "assist", 1, expected_exit_code=1).stderr
    )
