"""Matches a path in an imported file, possibly written on another computer, to a picture in the lake."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

from vsfg_pipeline.lake.batches import Batch
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.scan import is_directory_readable
from vsfg_pipeline.stages.ingest.file_records import iter_file_records, sync_files
from vsfg_pipeline.taxonomy.vocabulary import CAMERA_DIRECTORY_PATTERN

PathParts = tuple[str, ...]
_CAMERA_FILE_PATTERN = re.compile(r"[a-z_]{0,4}[\d_ ()-]+\.\w+")


class PathMatch(NamedTuple):
    picture_id: str
    batch: Batch
    file: str
    present: bool
    mtime_ns: int
    facts: dict[str, Any]

    @property
    def path(self) -> Path:
        return self.batch.directory / self.file

    @property
    def camera_time(self) -> datetime | None:
        return datetime.fromisoformat(text) if (text := self.facts.get("camera_time")) else None


class PathMismatch(NamedTuple):
    reason: str
    detail: str


class FileReference(NamedTuple):
    path: str
    time: datetime | None = None
    """The capture time that the imported row gives, without a UTC offset."""

    @classmethod
    def from_row(cls, path: str, time: datetime | None) -> "FileReference":
        return cls(path, time.replace(tzinfo=None) if time else None)


TimeReader = Callable[[Sequence[PathMatch]], Mapping[str, Collection[datetime]]]


def match_paths(
    lake: Lake, paths: Iterable[str], source: Path | None = None, batch: str | None = None
) -> dict[str, PathMatch | PathMismatch]:
    """Match `paths`, which have no times. Without a `source` file, a path matches its current picture."""
    matches = match_references(lake, map(FileReference, paths), source, batch, current_files=source is None)
    return {reference.path: match for reference, match in matches.items()}


def match_references(
    lake: Lake,
    references: Iterable[FileReference],
    source: Path | None,
    batch: str | None,
    current_files: bool,
    read_corrected_times: TimeReader = lambda _: {},
) -> dict[FileReference, PathMatch | PathMismatch]:
    """Match all `references` of one file. A relative path is relative to `source` or to the working directory.

    A path that has had several pictures needs a time that matches one of them, or else `current_files`. The batch
    directories are scanned first, so this works before their first run.
    """
    references = set(references)
    batches = [lake.batches.get(batch)] if batch else lake.batches.list_all()
    matcher = _PathMatcher(
        lake, batches, {reference.path for reference in references}, source, is_batch_given=bool(batch)
    )
    results_by_path = {path: matcher.find_candidates(path) for path in matcher.paths}
    timed_candidates = {
        reference: candidates
        for reference in references
        if reference.time and not isinstance(candidates := results_by_path[reference.path][1], PathMismatch)
    }
    narrowed = _narrow_by_time(timed_candidates, read_corrected_times)
    results: dict[FileReference, PathMatch | PathMismatch] = {}
    claims = defaultdict(set)
    for reference in references:
        matched_length, path_result = results_by_path[reference.path]
        match = (
            path_result
            if isinstance(path_result, PathMismatch)
            else matcher.select_match(reference, narrowed.get(reference, path_result), current_files)
        )
        results[reference] = match
        if isinstance(match, PathMatch):
            claims[match.batch.name, match.file, match.picture_id].add((matched_length, _split_path(reference.path)))

    # Two paths from another computer may match one file by suffix. At most one of them can be that file.
    for reference, match in results.items():
        path, matched_length = reference.path, results_by_path[reference.path][0]
        if isinstance(match, PathMatch) and matched_length < len(_split_path(path)):
            competitors = claims[match.batch.name, match.file, match.picture_id]
            if any(
                other_length >= matched_length and parts != _split_path(path) for other_length, parts in competitors
            ):
                detail = f"{path} and another path in the file could both be {match.path}. Give the full path."
                results[reference] = PathMismatch("ambiguous", detail)
    return results


def _narrow_by_time(
    candidates: Mapping[FileReference, list[PathMatch]], read_corrected_times: TimeReader
) -> dict[FileReference, list[PathMatch]]:
    """For each reference with several candidate pictures, return those that match its time, if any do.

    A picture matches by its camera time or corrected time, or else by a clock offset that most rows of its directory
    share.
    """
    ambiguous = {
        key: matches for key, matches in candidates.items() if len({match.picture_id for match in matches}) > 1
    }
    if not ambiguous:
        return {}
    corrected_times = read_corrected_times([match for matches in ambiguous.values() for match in matches])

    def get_offset_key(reference: FileReference, match: PathMatch) -> tuple[Path, timedelta | None]:
        return match.path.parent, reference.time - match.camera_time if reference.time and match.camera_time else None

    row_counts, offset_counts = Counter[Path](), Counter[tuple[Path, timedelta | None]]()
    for reference, matches in candidates.items():
        row_counts.update({match.path.parent for match in matches})
        offset_counts.update({get_offset_key(reference, match) for match in matches if match.camera_time})

    narrowed = {}
    for reference, matches in ambiguous.items():
        time_matches = [
            match
            for match in matches
            for time in (match.camera_time, *corrected_times.get(match.picture_id, ()))
            if time and reference.time and abs(time - reference.time) < timedelta(seconds=1)
        ] or [
            match
            for match in matches
            if offset_counts[get_offset_key(reference, match)] > max(row_counts[match.path.parent] / 2, 1)
        ]
        if time_matches:
            narrowed[reference] = time_matches
    return narrowed


class _PathMatcher:
    def __init__(
        self, lake: Lake, batches: list[Batch], paths: set[str], source: Path | None, is_batch_given: bool
    ) -> None:
        self.paths = paths
        self._base_directory = source.resolve() if source else Path.cwd()
        self._source_mtime_ns = self._base_directory.stat().st_mtime_ns if self._base_directory.is_file() else None
        self._base_directory = self._base_directory if self._base_directory.is_dir() else self._base_directory.parent
        self._is_batch_given = is_batch_given

        # Files are indexed by every path suffix, because a thousand cards may each have an IMG_0001.JPG.
        file_names = {_split_path(path)[-1:] for path in paths}
        self._by_exact_path: dict[PathParts, list[PathMatch]] = defaultdict(list)
        self._by_suffix: dict[PathParts, list[PathMatch]] = defaultdict(list)
        for batch in batches:
            directory, name = _split_path(str(batch.directory)), _split_path(batch.name)
            for file, match in _iter_named_files(lake, batch, file_names):
                for exact_path in {directory + file, name + file, *([file] if is_batch_given else [])}:
                    self._by_exact_path[exact_path].append(match)
                for start in range(len(directory + file)):
                    self._by_suffix[(directory + file)[start:]].append(match)

    def find_candidates(self, path: str) -> tuple[int, list[PathMatch] | PathMismatch]:
        """Return the number of trailing parts of `path` that match, and the candidates or the mismatch."""
        parts = _split_path(path)
        local_path = self._base_directory / path.replace("\\", "/").removeprefix("file://")
        exact = self._by_exact_path.get(_split_path(os.path.normpath(local_path))) or self._by_exact_path.get(parts)
        is_local_file = not exact and os.path.isfile(local_path)
        if (
            exact := exact
            or (is_local_file and self._by_exact_path.get(_split_path(str(local_path.resolve()))))
            or self._by_suffix.get(parts)
        ):
            return len(parts), exact
        if is_local_file:
            return 0, PathMismatch(
                "not found", f"{local_path} is in no batch that was searched. Add its folder with `vsfg add`."
            )
        for start in range(1, len(parts)):
            suffix = parts[start:]
            candidates = [match for match in self._by_suffix.get(suffix, []) if len(suffix) > match.file.count("/")]
            if candidates := candidates or self._by_exact_path.get(suffix, []):
                if self._is_batch_given or any(map(_is_distinctive_part, suffix)):
                    return len(suffix), candidates
                return 0, PathMismatch(
                    "ambiguous",
                    f"{path} matches {candidates[0].path} only by a generic suffix. Name the batch with --batch.",
                )
        return 0, PathMismatch(
            "not found", f"No batch holds {path}. Check the path, or add its folder with `vsfg add`."
        )

    def select_match(
        self, reference: FileReference, matches: list[PathMatch], current_files: bool
    ) -> PathMatch | PathMismatch:
        """Select one of `matches`. Copies of a picture are unambiguous, as is an edit that kept the capture time."""
        path = reference.path
        present_files = {(match.batch.name, match.file): match for match in matches if match.present}
        current = [match for match in matches if match.present or (match.batch.name, match.file) not in present_files]
        best = max(current, key=lambda match: match.present)
        if len(pictures := {match.picture_id: match for match in current}) > 1:
            first, second, *_ = pictures.values()
            return PathMismatch(
                "ambiguous",
                f"{path} matches {len(pictures)} different pictures, such as {first.path} and {second.path}. "
                "Give more of the path, or name the batch with --batch.",
            )
        replaced = [match for match in matches if match.picture_id != best.picture_id]
        is_edit = best.camera_time and all(match.camera_time == best.camera_time for match in replaced)
        if replaced and not (current_files or is_edit):
            reason = (
                f"the time {reference.time} matches none or several of them"
                if reference.time
                else "the row has no time"
            )
            return PathMismatch(
                "ambiguous",
                f"{best.path} has held several pictures, and {reason}. Give the camera's time in a column taken_at, "
                "or pass --current-files to `vsfg labels import` if the file is about the card that is there now.",
            )
        if replaced and self._source_mtime_ns and self._source_mtime_ns < best.mtime_ns:
            return PathMismatch(
                "ambiguous",
                f"{best.path} has held another picture, and the one there now is newer than this file. "
                "If the file is about the new picture, save it again.",
            )
        if problem := best.facts.get("problem"):
            return PathMismatch("unreadable", f"{best.path} cannot be read. {problem}")
        return best


def _iter_named_files(lake: Lake, batch: Batch, file_names: set[PathParts]) -> Iterator[tuple[PathParts, PathMatch]]:
    """Yield the batch's files whose name, with or without its extension, is in `file_names`."""
    if is_directory_readable(batch.directory):
        sync_files(lake, batch)
    for record in iter_file_records(lake, batch.name):
        for file in {_split_path(record.file), _split_path(os.path.splitext(record.file)[0])}:
            if file[-1:] in file_names:
                yield (
                    file,
                    PathMatch(record.picture_id, batch, record.file, record.present, record.mtime_ns, record.facts),
                )


def _split_path(path: str) -> PathParts:
    """Return the normalized, case-folded components of `path`."""
    text = unicodedata.normalize("NFKC", path).casefold().replace("\\", "/").removeprefix("file://")
    return tuple(part.strip() for part in text.split("/") if part not in ("", ".", ".."))


def _is_distinctive_part(part: str) -> bool:
    """Return False for a directory or file name that a camera generates, which any card may have."""
    return not (CAMERA_DIRECTORY_PATTERN.fullmatch(part.upper()) or _CAMERA_FILE_PATTERN.fullmatch(part))
