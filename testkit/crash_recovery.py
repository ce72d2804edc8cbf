"""Runs `testkit.nightly_scenario` in child processes, interrupts it at a fault point, and checks the recovery."""

import multiprocessing
import os
import pickle
import pkgutil
import shutil
import signal
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from itertools import chain, islice, zip_longest
from random import Random
from typing import Any, NamedTuple

import psutil

from testkit.fault_injector import BETWEEN_ASSETS, DAGSTER_STORAGE
from testkit.nightly_scenario import FaultPoint, ReferenceRun, ScenarioPaths, run_recovery, run_until_fault
from vsfg_pipeline import stages

FAULT_POINT_COUNT = 100
MAX_REPEATED_SECONDS = 60
# Every tenth point interrupts an asset under `vsfg run`, and every twentieth a write to Dagster's storage.
DAGSTER_POINT_INTERVAL = 10
TIMEOUT_SECONDS = 300

# The imports take longer than the scenario, so children are forked from a server that has preloaded them.
_FORK_CONTEXT = multiprocessing.get_context("forkserver")
_FORK_CONTEXT.set_forkserver_preload(
    [
        *(__name__, "vsfg_pipeline.cli.app", "vsfg_pipeline.defs.in_process", "openvino", "torch._dynamo"),
        *(module.name for module in pkgutil.walk_packages(stages.__path__, f"{stages.__name__}.")),
    ]
)


class ProcessResult(NamedTuple):
    exit_code: int | None
    return_value: Any
    output: str
    orphan_pids: list[int]


class RecoveryReport(NamedTuple):
    interrupted_write: str
    repeated_seconds: int
    violations: list[str]


class ScenarioProcess:
    """Calls `function(paths, *args)` in a child process that leads a new session."""

    def __init__(self, function: Callable[..., Any], paths: ScenarioPaths, *args: Any) -> None:
        self._process = _FORK_CONTEXT.Process(target=_run_in_child, args=(function, paths, *args))
        self._process.start()
        self._output_stem = paths.directory / str(self._process.pid)

    def wait_for_exit(self) -> ProcessResult:
        """Wait for the child, and kill any process of its session that outlives it by 10 s."""
        self._process.join(TIMEOUT_SECONDS)
        deadline = time.monotonic() + 10
        while (orphan_pids := self._list_session_pids()) and time.monotonic() < deadline:
            time.sleep(0.05)
        for pid in orphan_pids:
            os.kill(pid, signal.SIGKILL)
        exit_code = self._process.exitcode
        return_value = pickle.loads(self._output_stem.with_suffix(".result").read_bytes()) if exit_code == 0 else None
        output = self._output_stem.with_suffix(".log").read_text(encoding="utf-8")
        return ProcessResult(exit_code, return_value, output, orphan_pids)

    def wait_for_result(self) -> Any:
        """Return the function's return value, or raise `RuntimeError` with the child's output."""
        if (result := self.wait_for_exit()).exit_code != 0:
            raise RuntimeError(result.output)
        return result.return_value

    def _list_session_pids(self) -> list[int]:
        pids = []
        for pid in psutil.pids():
            with suppress(ProcessLookupError, psutil.NoSuchProcess):
                if os.getsid(pid) == self._process.pid and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                    pids.append(pid)
        return pids


def _run_in_child(function: Callable[..., Any], paths: ScenarioPaths, *args: Any) -> None:
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    output_stem = paths.directory / str(os.getpid())
    with output_stem.with_suffix(".log").open("wb") as log:
        for descriptor in 1, 2:
            os.dup2(log.fileno(), descriptor)
    output_stem.with_suffix(".result").write_bytes(pickle.dumps(function(paths, *args)))


def kill_current_process() -> None:
    """Send SIGKILL to this process only, as the OOM killer does. Its workers must exit by themselves."""
    os.kill(os.getpid(), signal.SIGKILL)


def select_fault_points(reference: ReferenceRun) -> list[FaultPoint]:
    """Sample `FAULT_POINT_COUNT` writes round-robin over the locations, with double weight for long builds.

    The first point of each location is a write to its manifest, if it has one.
    """
    rng, builds = Random(0), reference.builds
    points_by_location: dict[str, list[FaultPoint]] = defaultdict(list)
    for build_index, build in enumerate(builds):
        points_by_location[build.location] += [
            FaultPoint(build_index, build.location, write_index, False) for write_index in range(len(build.writes))
        ]
    queues = []
    for points in points_by_location.values():
        rng.shuffle(points)
        manifest_points = (
            point for point in points if "manifest" in builds[point.build_index].writes[point.write_index]
        )
        points.sort(key=next(manifest_points, points[0]).__ne__)
        is_long = any(builds[point.build_index].max_unsaved_seconds for point in points)
        queues += [points[::2], points[1::2]] if is_long else [points]
    selected = list(islice(filter(None, chain.from_iterable(zip_longest(*queues))), FAULT_POINT_COUNT))
    for index in range(DAGSTER_POINT_INTERVAL - 1, FAULT_POINT_COUNT, DAGSTER_POINT_INTERVAL):
        if selected[index].location != BETWEEN_ASSETS:
            selected[index] = selected[index]._replace(use_dagster=True)
    for index in range(FAULT_POINT_COUNT - 6, 0, -2 * DAGSTER_POINT_INTERVAL):
        selected[index] = FaultPoint(rng.randrange(len(builds) - 4), DAGSTER_STORAGE, rng.randrange(80), True)
    return selected


def restore_workspace(paths: ScenarioPaths, build_index: int) -> None:
    """Restore the workspace to its state before `build_index`, in place, because its tables contain its path."""
    for path in paths.workspace.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    shutil.copytree(paths.get_workspace_copy(build_index), paths.workspace, dirs_exist_ok=True)
    paths.fault_record.unlink(missing_ok=True)


def interrupt_run(
    paths: ScenarioPaths, point: FaultPoint, inject_fault: Callable[[], None] = kill_current_process
) -> ProcessResult:
    restore_workspace(paths, point.build_index)
    return ScenarioProcess(run_until_fault, paths, point, inject_fault).wait_for_exit()


def check_recovery(
    paths: ScenarioPaths, reference: ReferenceRun, point: FaultPoint, interrupted: ProcessResult
) -> RecoveryReport:
    """Run the pipeline after the `interrupted` run, and report each recovery guarantee that is violated."""
    if not paths.fault_record.exists():
        return RecoveryReport("none", 0, [f"The run did not reach {point}. {interrupted.output}"])
    write, seconds_before_fault = pickle.loads(paths.fault_record.read_bytes())
    result = ScenarioProcess(run_recovery, paths, point.use_dagster).wait_for_exit()
    if result.exit_code != 0:
        return RecoveryReport(write, 0, [f"Search or the recovery run failed. {result.output}"])

    recovery, build = result.return_value, reference.builds[point.build_index]
    repeated_seconds = seconds_before_fault + recovery.seconds - (reference.total_seconds - build.start_seconds)
    catalog_versions = list(reference.answers)
    is_answer_current = (
        recovery.catalog_version in catalog_versions[catalog_versions.index(build.catalog_version) :]
        and recovery.answer == reference.answers[recovery.catalog_version]
    )
    mismatches = [output for output, version in reference.versions.items() if recovery.versions.get(output) != version]
    checks = [
        (is_answer_current, "Search did not answer from the last published index."),
        (recovery.decision_count == 1, "An acknowledged decision was lost."),
        (repeated_seconds <= MAX_REPEATED_SECONDS, f"{repeated_seconds} s of work was repeated."),
        (not mismatches, f"These outputs differ from the reference run: {mismatches}."),
        (not (interrupted.orphan_pids or result.orphan_pids), "A child process was orphaned."),
    ]
    violations = [message for passed, message in checks if not passed]
    return RecoveryReport(write, repeated_seconds, violations + recovery.problems)
