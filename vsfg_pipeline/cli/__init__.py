"""The `vsfg` command: argument parsing and output. Each command imports its own dependencies, so that help is fast."""

import atexit
import gc
import io
import sys

from vsfg_pipeline.utils.errors import DISK_FULL_MESSAGE, VsfgError, is_disk_full, is_interrupt


def main() -> None:
    # The libraries create millions of long-lived objects, and scanning them for garbage takes 1 to 2 seconds.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    from vsfg_pipeline.cli.app import app

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal's encoding may not cover a file name.
    try:
        app()
    except VsfgError as error:
        sys.exit(f"Error: {error}")
    except Exception as error:
        if is_interrupt(error):
            sys.exit(130)
        if is_disk_full(error):
            sys.exit(f"Error: {DISK_FULL_MESSAGE} Then try again.")
        if not isinstance(error, OSError):
            raise
        sys.exit(f"Error: {error}. Check the path, its permissions and the free space, then try again.")
