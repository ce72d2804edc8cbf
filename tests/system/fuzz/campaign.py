"""Coverage-guided fuzzing with atheris: `python -m tests.system.fuzz.campaign SECONDS [TARGET]...`.

Each distinct failure is printed once, and its input is saved in the working directory. Add the input to
`test_readers.REGRESSION_CASES`.
"""

import os
import random
import shutil
import sys
import tempfile
import time
import traceback
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["vsfg_pipeline"]):
    from tests.system.fuzz.mutations import mutate_content
    from tests.system.fuzz.readers import FUZZ_TARGETS, check_lake, check_reader, create_fuzz_lake


def run_campaign(directory, duration_seconds, target_names):
    lake = create_fuzz_lake(directory)
    targets = [
        (read, files, file) for read, files in (FUZZ_TARGETS[name](lake) for name in target_names) for file in files
    ]
    (corpus := directory / "corpus").mkdir()
    for index, (_, files, file) in enumerate(targets):
        (corpus / str(index)).write_bytes(bytes([index]) + files[file])  # The first byte selects the target.
    failures, input_count, deadline = set(), 0, time.monotonic() + duration_seconds

    def mutate_input(data, max_size, seed):
        return (data[:1] + mutate_content(data[1:], random.Random(seed)))[:max_size]

    def test_one_input(data):
        nonlocal input_count
        read, files, file = targets[data[0] % len(targets) if data else 0]
        try:
            check_reader(lake, read, files | {file: data[1:]})
        except BaseException as error:  # A panic in a Rust library is not an Exception.
            if (signature := (type(error), traceback.extract_tb(error.__traceback__)[-1][:2])) not in failures:
                failures.add(signature)
                Path(f"failure-{len(failures)}-{Path(file).name}").write_bytes(data[1:])
                traceback.print_exception(error, limit=-4)
        input_count += 1
        if time.monotonic() > deadline:
            print(f"{input_count:,} inputs, {len(failures)} distinct failures.", flush=True)
            check_lake(lake)
            shutil.rmtree(directory)
            os._exit(bool(failures))  # libFuzzer treats any other way of exiting as a crash.

    atheris.Setup(
        ["", os.fspath(corpus), "-max_len=200000", "-verbosity=0"], test_one_input, custom_mutator=mutate_input
    )
    atheris.Fuzz()


if __name__ == "__main__":
    run_campaign(Path(tempfile.mkdtemp()), float(sys.argv[1]), sys.argv[2:] or list(FUZZ_TARGETS))
