"""Crashes, timeouts and reuse of the decoder subprocesses."""

import subprocess
import sys

import psutil

from testkit.workspace import wait_until
from tests.stages.ingest import faulty_tasks
from tests.stages.ingest.support import generate_image, write_file
from vsfg_pipeline.stages.ingest import detector_runner
from vsfg_pipeline.stages.ingest.decoding.errors import TransientDecodeError
from vsfg_pipeline.stages.ingest.decoding.subprocess_pool import map_in_subprocesses
from vsfg_pipeline.utils.cpu import CPU_COUNT


def test_crash_or_timeout_fails_one_task_and_heartbeats_prevent_timeout():
    replies = list(
        map_in_subprocesses(faulty_tasks.simulate_decoder, ["slow", "hang", "crash", "last"], timeout_seconds=1.5)
    )
    assert [task for task, _ in replies] == ["slow", "slow", "hang", "crash", "last", "last"]
    slow, _, hang, crash, last, end = (reply for _, reply in replies)
    assert (slow, last, end) == ("slow", "last", None)
    assert isinstance(hang, TransientDecodeError) and "timed out after 1.5 s" in str(hang)
    assert isinstance(crash, TransientDecodeError) and "crashed" in str(crash)


def test_crash_is_recorded_and_retried_on_next_run(card, monkeypatch):
    write_file(card.directory / "crash.jpg", generate_image(1))
    write_file(card.directory / "good.jpg", generate_image(2))
    with monkeypatch.context() as patch:
        patch.setattr(detector_runner, "sample_frames", faulty_tasks.sample_or_crash)
        (failure,) = card.build_crops().read_table("detections.failures")
    assert failure["picture_id"] == card.read_files()["crash.jpg"]["picture_id"]
    assert len(card.read_kept_crops()) == 1
    assert len(card.build_crops().read_kept_crops()) == 2
    assert card.read_table("detections.failures") == [] and card.get_manifest("detections").counts["decoded"] == 1


def test_file_that_crashes_twice_stays_failed_until_it_changes(card, monkeypatch):
    write_file(card.directory / "crash.jpg", generate_image(1))
    with monkeypatch.context() as patch:
        patch.setattr(detector_runner, "sample_frames", faulty_tasks.sample_or_crash)
        (failure,) = card.build_crops().build_crops().read_table("detections.failures")
    assert "crashed. This file has failed that way before. Convert it" in failure["problem"]
    assert card.build_crops().read_table("detections.failures") == [failure]
    write_file(card.directory / "crash.jpg", generate_image(2))
    assert len(card.build_crops().read_kept_crops()) == 1


def test_script_without_main_guard_runs_once(tmp_path):
    (tmp_path / "script.py").write_text(
        "from vsfg_pipeline.stages.ingest.decoding.subprocess_pool import map_in_subprocesses\n"
        "print([item for _, item in map_in_subprocesses(range, [2], 60)])\n"
    )
    completed = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, check=True)
    assert (completed.stdout, completed.stderr) == ("[0, 1, None]\n", "")


def test_tasks_queued_after_crash_complete_in_order():
    tasks = ["crash" if index in (0, 5, 7) else f"{index}" * 100_000 for index in range(30)]
    replies = [
        (task, reply)
        for task, reply in map_in_subprocesses(faulty_tasks.simulate_decoder, tasks, timeout_seconds=60)
        if reply
    ]
    assert [task for task, _ in replies] == tasks
    assert all(isinstance(reply, TransientDecodeError) if task == "crash" else reply == task for task, reply in replies)


def test_workers_are_reused_and_dead_idle_worker_is_replaced():
    def collect_process_ids():
        replies = map_in_subprocesses(faulty_tasks.get_process_id, range(40), timeout_seconds=60)
        return {reply for _, reply in replies} - {None}

    process_ids = collect_process_ids() | collect_process_ids()
    assert len(process_ids | collect_process_ids()) <= 2 * CPU_COUNT
    for process in map(psutil.Process, process_ids):
        process.kill()
        wait_until(lambda process=process: process.status() == psutil.STATUS_ZOMBIE)
    assert all(isinstance(reply, int) and reply not in process_ids for reply in collect_process_ids())


def test_worker_stdin_is_null_device():
    assert [reply for _, reply in map_in_subprocesses(faulty_tasks.is_stdin_null_device, [0], 60)] == [True, None]
