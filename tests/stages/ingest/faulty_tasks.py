"""Tasks that crash, hang or inspect their process, in a module that decoder processes can import quickly."""

import os
import time

from vsfg_pipeline.stages.ingest.decoding import tasks
from vsfg_pipeline.stages.ingest.decoding.subprocess_pool import send_heartbeat


def simulate_decoder(behavior):
    if behavior == "crash":
        os._exit(1)
    if behavior == "hang":
        time.sleep(600)
    if behavior == "slow":
        for _ in range(25):
            time.sleep(0.1)
            send_heartbeat()
    yield behavior


def sample_or_crash(task):
    if task.original.entry.file == "crash.jpg":
        os._exit(1)
    return tasks.sample_frames(task)


def get_process_id(_):
    yield os.getpid()


def is_stdin_null_device(_):
    yield os.path.samestat(os.fstat(0), os.stat(os.devnull))
