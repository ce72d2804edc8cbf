"""The batch registry. A batch is a directory of photos and clips, and one Dagster partition."""

import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, Literal, get_args

from vsfg_pipeline.config.ingest import FolderSettings
from vsfg_pipeline.lake.layout import WorkspaceLayout
from vsfg_pipeline.lake.scan import is_directory_readable, scan_directory
from vsfg_pipeline.lake.store import Store
from vsfg_pipeline.utils.errors import VsfgError, format_suggestion

Role = Literal["both", "train", "gallery", "query"]
SEARCHED_ROLES = ("both", "gallery")
BATCH_RECORD = "batch"
_DIRECTORY_FIELD = "folder"  # The stored name of `Batch.directory`.
_RESERVED_IN_NAMES = re.compile(r"[\x00-\x1f|,\[\]]|\.{3,}")  # These are reserved in Dagster's partition keys.


@dataclass(frozen=True)
class Batch:
    name: str
    directory: Path
    station: str | None = None
    folder_labels: bool = False
    """Whether a photo's directory name is its species label."""
    role: Role = "both"
    pattern: str | None = None
    """Extracts the station and camera from a file's path within `directory`, such as `{station}/{camera}`."""
    has_searched_pins: bool = False
    """Pictures of an earlier card are searched, whatever `role` is. See `lake.pinned_options`."""

    @property
    def is_searched(self) -> bool:
        return self.role in SEARCHED_ROLES or self.has_searched_pins


class BatchRegistry:
    def __init__(self, store: Store, layout: WorkspaceLayout, directory_settings: FolderSettings) -> None:
        self._store = store
        self._layout = layout
        self._directory_settings = directory_settings
        self._cache: tuple[tuple[object, ...], list[Batch]] = (), []

    def list_all(self) -> list[Batch]:
        """Return the batches in the order in which they were first added."""
        # Cached, because a run calls this often. The key includes the time, because a rolled-back id is reused.
        version = tuple(
            self._store.fetch_all("SELECT max(id), made_at FROM records WHERE kind = ?", (BATCH_RECORD,))[0]
        )
        cached_version, batches = self._cache
        if cached_version != version:
            batches = [self._from_record(value) for value in self._store.get_records(BATCH_RECORD).values()]
            self._cache = version, batches
        return list(batches)

    def get(self, name: str) -> Batch:
        if value := self._store.get_record(BATCH_RECORD, name):
            return self._from_record(value)
        raise VsfgError(f"No batch is named '{name}'. {format_suggestion(name, self._store.get_records(BATCH_RECORD))}")

    def has_files(self, name: str) -> bool:
        """Return whether any file of the batch `name` has been read."""
        return bool(self._store.fetch_all("SELECT 1 FROM files WHERE batch = ? LIMIT 1", (name,)))

    def add(self, directory: Path, name: str | None = None, keep_options: bool = False, **options: Any) -> Batch:
        """Register `directory`, or update its options. An existing `name` with a new `directory` relocates that batch.

        With `keep_options`, `options` are validated but not applied if the batch already has files.
        """
        directory = directory.resolve()
        self._validate(directory, name, options.get("role"))
        for text in map(str, (directory, name, *options.values())):
            if text != text.encode(errors="replace").decode():
                raise VsfgError(f"{text!a} is not valid UTF-8. Rename the directory, or type the option again.")
        with self._store.transaction():
            batches_by_name = {batch.name: batch for batch in self.list_all()}
            existing = next((batch for batch in batches_by_name.values() if batch.directory == directory), None)
            if existing and name and name != existing.name:
                raise VsfgError(
                    f"{directory} is already the batch '{existing.name}'. Leave out --batch to change its options, "
                    "or remove it first with `vsfg remove`."
                )
            named_batch = batches_by_name.get(name or "")
            if not existing and named_batch and named_batch.directory.is_dir() and any(named_batch.directory.iterdir()):
                raise VsfgError(
                    f"The batch '{name}' is {named_batch.directory}, which is still there. "
                    f"Give {directory} another name."
                )
            batch = existing or named_batch or self._create_batch(directory, name)
            if keep_options and self.has_files(batch.name):
                options = {}
            batch = replace(
                batch, directory=directory, **{key: value for key, value in options.items() if value is not None}
            )
            self._store.put_records(BATCH_RECORD, {batch.name: self._to_record(batch)})
        return batch

    def add_by_role(self, directory: Path, name: str | None = None, **options: Any) -> list[Batch]:
        """Register the train, gallery and query subdirectories of `directory` as separate batches.

        If it has none, or `options` has a role, register `directory` itself. A batch that has files keeps its options:
        `stages.curation.card_options` decides which pictures get the new ones.
        """
        parts = find_batch_directories(directory := directory.resolve(), self._directory_settings)
        if options.get("role") and directory not in parts:
            parts = {directory: {}}
        explicit_options = {key: value for key, value in options.items() if value is not None}
        registered = self._list_registered_directories()
        added = []
        with self._store.transaction():
            for part, implied_options in parts.items():
                part_name = name and (name if part == directory else f"{name}-{part.name}")
                part_options = explicit_options if part.resolve() in registered else implied_options | explicit_options
                added.append(self._add_part(directory, part, part_name, part_options))
        return added

    def add_inbox(self) -> list[Batch]:
        """Register the new directories in the inbox. A batch that was removed is not registered again."""
        registered = self._list_registered_directories()
        directories = sorted(path for path in self._layout.inbox.glob("[!.$]*") if path.is_dir())
        return [
            self._add_part(directory, part, None, implied_options)
            for directory in map(Path.resolve, directories)
            for part, implied_options in find_batch_directories(directory, self._directory_settings).items()
            if part.resolve() not in registered
        ]

    def update_directories(self, batches: Iterable[Batch]) -> None:
        """Store the new directories or options of existing `batches`."""
        self._store.put_records(BATCH_RECORD, {batch.name: self._to_record(batch) for batch in batches})

    def remove(self, name: str) -> None:
        """Remove the batch `name` from every table and the index. Decisions about its pictures are kept."""
        self._store.put_records(BATCH_RECORD, {self.get(name).name: None})

    def _add_part(self, parent: Path, part: Path, name: str | None, options: dict[str, Any]) -> Batch:
        """Register `part`, and remove any batch at `parent`, which would otherwise make the query photos searchable."""
        if part != parent:
            self._store.put_records(
                BATCH_RECORD, {batch.name: None for batch in self.list_all() if batch.directory == parent}
            )
        return self.add(part, name, keep_options=True, **options)

    def _list_registered_directories(self) -> set[Path]:
        return {batch.directory for batch in self._load_history().values()}

    def _validate(self, directory: Path, name: str | None, role: str | None) -> None:
        if not directory.is_dir():
            problem = "is a file" if directory.exists() else "does not exist"
            raise VsfgError(f"{directory} {problem}. Specify the directory that contains the photos.")
        if role is not None and role not in get_args(Role):
            raise VsfgError(f"'{role}' is not a role. {format_suggestion(role, get_args(Role))}")
        if name is not None and (not name.strip() or _RESERVED_IN_NAMES.search(name)):
            raise VsfgError(f"{name!r} cannot name a batch. Use a name without commas, brackets, '|' or '...'.")

    def _create_batch(self, directory: Path, name: str | None) -> Batch:
        """Restore the removed batch at `directory`, or else create one with a unique name based on the directory's."""
        history = self._load_history()
        if removed := [batch for batch in history.values() if batch.directory == directory]:
            return replace(removed[-1], name=name or removed[-1].name)
        base_name = _RESERVED_IN_NAMES.sub("_", directory.name).strip() or "card"
        names = (base_name if number == 1 else f"{base_name}-{number}" for number in count(1))
        return Batch(name or next(candidate for candidate in names if candidate not in history), directory)

    def _load_history(self) -> dict[str, Batch]:
        """Return the last state of every batch, including removed ones. Directories before a move are omitted."""
        return {
            record.key: self._from_record(record.value)
            for record in self._store.list_history(BATCH_RECORD)
            if record.value
        }

    def _to_record(self, batch: Batch) -> dict[str, Any]:
        record = asdict(batch)
        record[_DIRECTORY_FIELD] = self._layout.to_stored_path(record.pop("directory"))
        return record

    def _from_record(self, value: dict[str, Any]) -> Batch:
        fields = dict(value)
        return Batch(directory=self._layout.resolve_stored_path(fields.pop(_DIRECTORY_FIELD)), **fields)


def find_batch_directories(directory: Path, settings: FolderSettings) -> dict[Path, dict[str, Any]]:
    """Return the batch directories at or directly under `directory`, each with the options that its name implies."""
    roles_by_name = {name.casefold(): role for role, name in settings if name}
    children = sorted(directory.iterdir()) if roles_by_name and is_directory_readable(directory) else []

    def match_roles(paths: list[Path]) -> dict[Path, str]:
        return {path: role for path in paths if (role := roles_by_name.get(path.name.casefold())) and path.is_dir()}

    parts = match_roles([directory]) or match_roles(children)
    options: dict[str, dict[str, Any]] = {
        "train": {"role": "train" if "gallery" in parts.values() else "both", "folder_labels": True},
        "gallery": {"role": "gallery"},
        "query": {"role": "query", "folder_labels": True},
    }
    return {part: options[role] for part, role in parts.items()} or {directory: {}}


def list_excluded_entries(directory: Path, parts: list[Path]) -> list[str]:
    """Return the names of the media files and media directories in `directory` that are not among `parts`."""
    names = set() if directory in parts else {entry.file.partition("/")[0] for entry in scan_directory(directory)}
    return sorted(name for name in names if (directory / name).resolve() not in parts)
