"""Errors for unreadable files, classified by whether a retry can succeed."""

from collections.abc import Iterator
from contextlib import contextmanager

from vsfg_pipeline.utils.errors import UnreadableFileError

READER_VERSION = 2
"""Increment it when previously unreadable files become readable. The next run then retries every failed file."""
EMPTY_FILE_MESSAGE = "The file is empty. Copy it from the card again."
UNAVAILABLE_FILES_MESSAGE = (
    "These files could not be reached, and are left for the next run: {names}. Check their drive."
)


class RejectedFileError(UnreadableFileError):
    """The file exceeds a limit or repeatedly crashes its decoder. It is retried when its batch is next rebuilt."""


class TransientDecodeError(UnreadableFileError):
    """The cause may be temporary, such as memory or a permission, so the next run retries the file."""


class FileUnavailableError(TransientDecodeError):
    """The file or its drive is missing or gives I/O errors. No failure is recorded; the message is the file's name."""


class DecoderCrashError(TransientDecodeError):
    """The decoder process crashed or timed out."""


@contextmanager
def translate_decoder_errors() -> Iterator[None]:
    """Convert any exception to UnreadableFileError. Memory errors and OS errors with an errno are transient."""
    try:
        yield
    except UnreadableFileError:
        raise
    except MemoryError as error:
        raise TransientDecodeError("There was not enough memory to decode the file.") from error
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise TransientDecodeError(
                f"The file could not be read: {error.strerror}. Check the file and its drive."
            ) from error
        reason = getattr(error, "strerror", None) or error
        raise UnreadableFileError(f"The file is damaged ({reason}). Copy it from the card again.") from error
