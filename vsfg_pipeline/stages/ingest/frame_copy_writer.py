"""Saves the reduced frame copies that detection yields, in transactions of about `MAX_BUFFER_BYTES`."""

from collections.abc import Callable, Iterable, Iterator

from vsfg_pipeline.lake.archive import StoredFrame
from vsfg_pipeline.lake.frame_copies import FrameCopies, FrameCopy
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.stages.ingest.detector_runner import CopiedFrame, DetectionResult
from vsfg_pipeline.utils.errors import UnreadableFileError

MAX_BUFFER_BYTES = 16_000_000


class FrameCopyWriter:
    def __init__(
        self, lake: Lake, has_subject: Callable[[str, StoredFrame], bool], is_new: Callable[[str], bool]
    ) -> None:
        """Only pictures for which `is_new` is true may evict other copies.

        Otherwise, re-detecting a lake would evict the copies of wiped cards.
        """
        self.copies = FrameCopies(lake)
        self.is_full = False
        """Whether a copy of an earlier picture was skipped for lack of budget."""
        self._has_subject, self._is_new = has_subject, is_new
        self._buffer: list[FrameCopy] = []
        self._buffer_bytes = 0

    def collect_copies(
        self, results: Iterable[DetectionResult]
    ) -> Iterator[tuple[str, list[StoredFrame] | UnreadableFileError]]:
        """Buffer the copies in `results` and yield the other results. Call `flush` before saving those."""
        for picture_id, result in results:
            if isinstance(result, CopiedFrame):
                if self._buffer_bytes > MAX_BUFFER_BYTES:
                    self.flush()
                has_subject = self._has_subject(picture_id, result.frame)
                self._buffer.append(FrameCopy(picture_id, result.frame.frame_ms, has_subject, result.jpeg))
                self._buffer_bytes += len(result.jpeg)
                continue
            if isinstance(result, UnreadableFileError):  # The file may have been replaced by another picture.
                self._buffer = [copy for copy in self._buffer if copy.picture_id != picture_id]
            yield picture_id, result

    def flush(self) -> None:
        new_ids = {copy.picture_id for copy in self._buffer if self._is_new(copy.picture_id)}
        self.copies.save([copy for copy in self._buffer if copy.picture_id in new_ids], may_evict=True)
        existing_copies = [copy for copy in self._buffer if copy.picture_id not in new_ids]
        self.is_full |= not self.copies.save(existing_copies, may_evict=False)
        self._buffer, self._buffer_bytes = [], 0
