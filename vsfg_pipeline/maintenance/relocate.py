"""Update a workspace's stored paths after its directories have moved. No file is moved, and no pixels are decoded."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from statistics import median_low

from vsfg_pipeline.config.file import list_weight_files, update_config
from vsfg_pipeline.formats.exporter import EXPORTED_FILE_RECORD
from vsfg_pipeline.formats.import_provenance import ImportProvenance, load_all_provenance, save_provenance
from vsfg_pipeline.lake.batches import Batch
from vsfg_pipeline.lake.build_spec import Phase
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.manifests import read_manifest
from vsfg_pipeline.lake.store import to_canonical_json
from vsfg_pipeline.planner.executor import execute_build
from vsfg_pipeline.planner.graph import BUILD_SPECS
from vsfg_pipeline.stages.ingest.decoding.tasks import FileIdentity, IdentifyTask, identify_file
from vsfg_pipeline.stages.ingest.drives import run_decode_tasks
from vsfg_pipeline.stages.ingest.file_records import (
    FileRecord,
    SyncResult,
    get_sidecar_signature,
    iter_file_records,
    list_identify_tasks,
)
from vsfg_pipeline.utils.errors import VsfgError, format_truncated_list
from vsfg_pipeline.utils.progress import track_progress

SAMPLES_PER_BATCH = 3  # The number of files per batch whose content is compared.
ROUNDING_NS = 2_000_000_000  # FAT and ZIP store times in multiples of two seconds.
HOUR_NS = 3600 * 1_000_000_000  # FAT stores local time, so daylight saving shifts some files by another hour.

PathMapper = Callable[[PurePath], Path | None]
"""Returns a path's new location, or None if it has not moved."""


@dataclass
class Relocation:
    moved: list[Batch] = field(default_factory=list)
    """The batches that were found, with their new directories."""
    absent: list[Batch] = field(default_factory=list)
    """The batches that are not at the new location, such as deleted cards. They are unchanged."""
    weights: dict[str, Path] = field(default_factory=dict)
    """The new paths of weight files, by setting key."""


def relocate_paths(lake: Lake, old: str, new: Path, dry_run: bool = False) -> Relocation:
    """Replace the path prefix `old`, in the syntax of any operating system, with `new`.

    Everything is validated before anything is changed. Repeating an interrupted call completes it.
    """
    if not (new := new.resolve()).is_dir():
        raise VsfgError(f"{new} is not a directory. Mount its drive, or correct the path. Nothing was changed.")
    map_path, batches = _create_path_mapper(old, new), lake.batches.list_all()
    relocation, mtime_updates = _find_moved_batches(lake, batches, map_path)
    weights = {key: map_path(path) for key, path in list_weight_files(lake.settings).items()}
    relocation.weights = {key: path for key, path in weights.items() if path and path.is_file()}
    already_moved = [
        batch
        for batch in batches
        if batch.directory.is_relative_to(new) and map_path(batch.directory) in (None, batch.directory)
    ]
    if relocation.absent and not (relocation.moved or already_moved):
        raise VsfgError(
            f"{map_path(relocation.absent[0].directory)} is absent or empty. Nothing was changed. "
            f"Give the new location of {old}."
        )
    if not (relocation.moved or relocation.weights or already_moved):
        parents = sorted({str(batch.directory.parent) for batch in batches})
        raise VsfgError(
            f"No batch is under {old}. The batches are under: {format_truncated_list(parents)}. "
            "Put a Windows path in quotes."
        )
    if not dry_run:
        with lake.store.transaction():
            lake.batches.update_directories(relocation.moved)
            lake.store.execute_many(
                "UPDATE files SET mtime_ns = ?, facts = ? WHERE batch = ? AND file = ? AND picture_id = ?",
                mtime_updates,
            )
            _rekey_records(lake, map_path)
        if relocation.weights:
            update_config(lake.layout.config, [f"{key}={path}" for key, path in relocation.weights.items()])
        _rewrite_paths(Lake(lake.layout.root), [*already_moved, *relocation.moved])
    return relocation


def _create_path_mapper(old: str, new: Path) -> PathMapper:
    """Return a function that maps paths under `old` to `new`.

    Windows paths match regardless of case and separators. Batch directories are stored with symbolic links resolved.
    """
    if PureWindowsPath(old).drive:
        prefixes: list[PurePath] = [PureWindowsPath(f"{old}\\")]
    else:
        prefixes = [PurePosixPath(old), PurePath(os.path.abspath(old)), PurePath(os.path.realpath(old))]

    def map_path(path: PurePath) -> Path | None:
        for prefix in prefixes:
            if (converted := type(prefix)(path.as_posix())).is_relative_to(prefix):
                return new.joinpath(*converted.relative_to(prefix).parts).resolve()
        return None

    return map_path


def _find_moved_batches(
    lake: Lake, batches: list[Batch], map_path: PathMapper
) -> tuple[Relocation, list[tuple[object, ...]]]:
    """Return the batches at their new location, and the parameters that update their files' modification times.

    Raise a VsfgError if a new directory contains other pictures than its batch.
    """
    relocation, owners = Relocation(), {batch.directory: batch.name for batch in batches}
    mtime_updates: list[tuple[object, ...]] = []
    samples: dict[Path, tuple[IdentifyTask, Batch, str]] = {}
    for batch in track_progress(batches, "Checking the new directories", unit="batch"):
        if (directory := map_path(batch.directory)) in (None, batch.directory):
            continue
        if directory in owners:
            raise VsfgError(
                f"{directory} is already the batch '{owners[directory]}'. `vsfg remove` one of the two first."
            )
        moved = replace(batch, directory=directory)
        tasks = list_identify_tasks(lake, moved, SyncResult())
        records = [record for record in iter_file_records(lake, batch.name) if record.present]
        if not directory.is_dir() or (records and not tasks):
            relocation.absent.append(batch)
            continue
        pairs = [(record, tasks[record.file]) for record in records if record.file in tasks]
        if 2 * len(pairs) < len(records):
            raise _build_mismatch_error(moved, f"it has only {len(pairs)} of the batch's {len(records)} files")
        readable = [(record, task) for record, task in pairs if "problem" not in record.facts]
        for record, task in readable[:: len(readable) // SAMPLES_PER_BATCH + 1]:
            samples[task.original.path] = task, moved, record.picture_id
        mtime_updates += [
            (record.mtime_ns, to_canonical_json(record.facts), batch.name, *record[:2])
            for record in _update_mtimes(pairs)
        ]
        relocation.moved.append(moved)
    _verify_samples(lake, samples)
    return relocation, mtime_updates


def _verify_samples(lake: Lake, samples: dict[Path, tuple[IdentifyTask, Batch, str]]) -> None:
    """Raise a VsfgError unless most of each batch's `samples` have their recorded picture id.

    File names repeat across cards, so they prove nothing. The majority rule tolerates one edited photo.
    """
    votes = Counter[Batch]()
    for task, result in run_decode_tasks(lake, identify_file, [task for task, _, _ in samples.values()]):
        _, batch, picture_id = samples[task.original.path]
        if result is not None:
            votes[batch] += 1 if isinstance(result, FileIdentity) and result.picture_id == picture_id else -1
    for batch, vote in votes.items():
        if vote <= 0:
            raise _build_mismatch_error(batch, "its files have the same names but different pictures")


def _build_mismatch_error(batch: Batch, reason: str) -> VsfgError:
    return VsfgError(
        f"{batch.directory} is not the batch '{batch.name}': {reason}. Nothing was changed. Correct the path, or let "
        "the copy finish. For a card that has been reused since, use `vsfg add FOLDER --batch NAME`."
    )


def _update_mtimes(pairs: list[tuple[FileRecord, IdentifyTask]]) -> list[FileRecord]:
    """Return updated records for the files whose size is unchanged and whose time shifted by the median shift.

    Any other file may have been edited.
    """
    shifts = [task.original.entry.mtime_ns - record.mtime_ns for record, task in pairs]
    median_shift = median_low(shifts or [0])

    def is_unmodified(before: list[int] | None, after: list[int] | None) -> bool:
        if not (before and after):
            return before == after
        deviation = abs(after[1] - before[1] - median_shift)
        return before[0] == after[0] and min(deviation, abs(deviation - HOUR_NS)) <= ROUNDING_NS

    return [
        record._replace(mtime_ns=entry.mtime_ns, facts=record.facts | {"sidecar": sidecar})
        for record, entry, sidecar in (
            (record, task.original.entry, get_sidecar_signature(task.sidecar)) for record, task in pairs
        )
        if is_unmodified([record.size, record.mtime_ns], [entry.size, entry.mtime_ns])
        and is_unmodified(record.facts.get("sidecar"), sidecar)
    ]


def _rekey_records(lake: Lake, map_path: PathMapper) -> None:
    """Update the records that are keyed by path: import provenance, and the digests of exported files."""
    imports = load_all_provenance(lake)
    for path, provenance in imports.items():
        if (new_path := map_path(path)) and new_path != path:
            save_provenance(lake, new_path, provenance.merge(imports.get(new_path, ImportProvenance())))
    exports = lake.store.get_records(EXPORTED_FILE_RECORD).items()
    lake.store.put_records(
        EXPORTED_FILE_RECORD,
        {str(new_path): checksum for path, checksum in exports if (new_path := map_path(Path(path)))},
    )


def _rewrite_paths(lake: Lake, batches: list[Batch]) -> None:
    """Rebuild the outputs that contain absolute paths. Unbuilt outputs and training are left to the next run."""
    outputs: list[tuple[str, str | None]] = [("raw_media", batch.name) for batch in batches]
    downstream = {"batch_ledger"}
    for spec in BUILD_SPECS.values():
        if (
            not spec.is_partitioned
            and spec.phase != Phase.TRAINING
            and downstream.intersection([spec.name, *spec.upstream])
        ):
            downstream.add(spec.name)
            outputs.append((spec.name, None))
    for asset, batch in track_progress(outputs, "Writing the new paths", unit="output"):
        if read_manifest(lake.layout, asset, batch):
            execute_build(lake, BUILD_SPECS[asset], batch)
