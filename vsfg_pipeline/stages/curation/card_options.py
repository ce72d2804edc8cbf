"""Changes a batch's options for the card that is in its directory. Pictures of earlier cards keep theirs."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from vsfg_pipeline.lake.batches import SEARCHED_ROLES, Batch
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.manifests import read_manifest
from vsfg_pipeline.lake.pinned_options import BATCH_OPTIONS, ZONE_PREFIX, BatchOptions, pin_options, read_pinned_options
from vsfg_pipeline.lake.store import to_canonical_json
from vsfg_pipeline.stages.curation.path_patterns import build_field_regex
from vsfg_pipeline.stages.curation.tables import CAPTURE_OVERRIDE_RECORD, CLOCK_ZONE_RECORD
from vsfg_pipeline.stages.ingest.file_records import ARRIVAL_TIME_FACT, FileRecord, iter_file_records, sync_files

_STATION_OPTIONS = {"station", "pattern"}


class OptionChange(NamedTuple):
    batch: Batch
    batch_changed: bool
    """Files that arrive later get other options than before."""
    changed_files: list[FileRecord]
    """Files whose options differ from before."""
    skipped_count: int
    """Files of earlier cards that keep other values than the stated ones."""
    overridden_count: int
    """Files that keep their station, because an import or the pattern takes precedence over the stated options."""


def read_batch_options(lake: Lake, batches: Sequence[Batch]) -> dict[str, BatchOptions]:
    """Return, by batch name, the options of the pictures that have none pinned."""
    zones: dict[str, BatchOptions] = defaultdict(dict)
    for record in lake.store.get_records(CLOCK_ZONE_RECORD).values():
        zones[record["batch"]][ZONE_PREFIX + record["prefix"]] = record["zone"]
    return {batch.name: {name: getattr(batch, name) for name in BATCH_OPTIONS} | zones[batch.name] for batch in batches}


def list_zones(options: BatchOptions) -> list[tuple[str, str]]:
    """Return the (path prefix, zone) pairs of `options`, most specific first."""
    zones = [(key.removeprefix(ZONE_PREFIX), name) for key, name in options.items() if key.startswith(ZONE_PREFIX)]
    return sorted(zones, reverse=True)


def list_pictures(lake: Lake, batch: Batch, prefix: str = "") -> list[FileRecord]:
    """Return the batch's readable files, present or missing, whose path starts with `prefix`."""
    return [
        file
        for file in iter_file_records(lake, batch.name)
        if "problem" not in file.facts and file.file.startswith(prefix)
    ]


def select_last_card(files: Sequence[FileRecord], pinned: Mapping[str, BatchOptions]) -> set[str]:
    """Return the picture ids of the card that is present, or of the last to arrive if no file is present.

    A missing file belongs to the card only if it arrived with its newest files.
    """
    last_arrival = max((file.facts.get(ARRIVAL_TIME_FACT, "") for file in files), default="")
    present = [file for file in files if file.present]
    card_files = present or [file for file in files if file.facts.get(ARRIVAL_TIME_FACT, "") == last_arrival]
    card_ids = {file.picture_id for file in card_files}
    options = None
    if card_ids <= pinned.keys():
        options = next((pinned[picture_id] for picture_id in reversed([*pinned]) if picture_id in card_ids), None)
    if last_arrival and any(file.facts.get(ARRIVAL_TIME_FACT) == last_arrival for file in card_files):
        card_ids.update(file.picture_id for file in files if file.facts.get(ARRIVAL_TIME_FACT) == last_arrival)
    return {picture_id for picture_id in card_ids if pinned.get(picture_id) == options}


def set_options(
    lake: Lake, batch: Batch, stated_options: BatchOptions, all_files: bool = False, prefix: str = ""
) -> OptionChange:
    """Apply `stated_options` to the pictures that no run has ingested or, if there are none, to the last card.

    Other present files receive only the options that they lack. `all_files` applies `stated_options` to every picture.
    """
    ingested_ids = _read_ingested_ids(lake, batch)
    if lake.batches.has_files(batch.name):
        sync_files(lake, batch)
    files = list_pictures(lake, batch)
    prefixed_files = [file for file in files if file.file.startswith(prefix)]
    with lake.store.transaction():
        pinned, old_options = read_pinned_options(lake.store, batch.name), read_batch_options(lake, [batch])[batch.name]
        present_ids = {file.picture_id for file in prefixed_files if file.present}
        target_ids = present_ids - ingested_ids - pinned.keys()
        # Options stated for an empty directory describe its next card. A clock zone also describes the last one.
        if not target_ids and (present_ids or list_zones(stated_options)):
            target_ids = select_last_card(prefixed_files, pinned)

        new_options = old_options | stated_options
        is_wiped = present_ids.isdisjoint(ingested_ids) and any(
            file.picture_id not in pinned and not file.present for file in files
        )
        if is_wiped and new_options["station"] != old_options["station"] and not all_files:
            # Another station's card has another camera and another directory layout.
            new_options = {"pattern": None, "folder_labels": False, "role": batch.role} | stated_options

        pins: dict[str, BatchOptions | None] = {}
        changed_files, skipped_count, overridden_count = [], 0, 0
        for file in files:
            before, is_pinned = pinned.get(file.picture_id, old_options), file.picture_id in pinned
            if all_files or file.picture_id in target_ids or not file.file.startswith(prefix):
                after = before | stated_options if is_pinned else new_options
            else:
                after = before | (
                    _select_unset_options(stated_options, before, file) if file.picture_id in present_ids else {}
                )
            pin = None if after == new_options and (not is_pinned or file.picture_id in target_ids) else after
            if pin != pinned.get(file.picture_id):
                pins[file.picture_id] = pin
            changed_names = set(dict(_resolve_options(after, file).items() - _resolve_options(before, file).items()))
            if changed_names & _STATION_OPTIONS and _is_station_overridden(lake, batch, file, before, after):
                changed_names -= _STATION_OPTIONS
                overridden_count += 1
            changed_files += [file] * bool(changed_names)
            skipped_count += _resolve_options(after, file) != _resolve_options(after | stated_options, file)
        pin_options(lake.store, batch.name, pins)
        batch = _store_batch_options(lake, batch, old_options, new_options, (pinned | pins).values())
    return OptionChange(batch, new_options != old_options, changed_files, skipped_count, overridden_count)


def _read_ingested_ids(lake: Lake, batch: Batch) -> set[str]:
    """Return the picture ids of the last `raw_media` output. Without one, as after a restore, use the store's."""
    manifest = read_manifest(lake.layout, "raw_media", batch.name)
    if not manifest or manifest.find_corruption(lake.layout):
        return {file.picture_id for file in list_pictures(lake, batch)}
    return set(manifest.read_table(lake.layout, "files", ["picture_id"])[0].to_pylist())


def _is_station_overridden(
    lake: Lake, batch: Batch, file: FileRecord, before: BatchOptions, after: BatchOptions
) -> bool:
    """Return whether the station of `file` comes from an import, or from a pattern that `before` and `after` share."""
    key = to_canonical_json([batch.name, file.file, file.picture_id])
    if (lake.store.get_record(CAPTURE_OVERRIDE_RECORD, key) or {}).keys() & {"station", "deployment_id"}:
        return True
    match = re.match(build_field_regex(after["pattern"] or "", "station"), file.file)
    return before["pattern"] == after["pattern"] and bool(match and match[1])


def _resolve_options(options: BatchOptions, file: FileRecord) -> BatchOptions:
    """Return the `BATCH_OPTIONS` and the one `zone` that apply to `file`."""
    zone_name = next((name for prefix, name in list_zones(options) if file.file.startswith(prefix)), None)
    return {name: options[name] for name in BATCH_OPTIONS} | {"zone": zone_name}


def _select_unset_options(stated_options: BatchOptions, options: BatchOptions, file: FileRecord) -> BatchOptions:
    """Return the entries of `stated_options` for which `file` has no value yet."""
    resolved = _resolve_options(options, file)
    has_station = resolved["station"] or resolved["pattern"]
    is_set = resolved | {"station": has_station, "pattern": has_station}
    return {name: value for name, value in stated_options.items() if not is_set.get(name, resolved["zone"])}


def _store_batch_options(
    lake: Lake,
    batch: Batch,
    old_options: BatchOptions,
    new_options: BatchOptions,
    pins: Collection[BatchOptions | None],
) -> Batch:
    zones = dict.fromkeys(dict(list_zones(old_options))) | dict(list_zones(new_options))
    lake.store.put_records(
        CLOCK_ZONE_RECORD,
        {
            to_canonical_json([batch.name, prefix]): name and {"batch": batch.name, "prefix": prefix, "zone": name}
            for prefix, name in zones.items()
        },
    )
    batch = replace(
        batch,
        has_searched_pins=any(options and options["role"] in SEARCHED_ROLES for options in pins),
        **{name: new_options[name] for name in BATCH_OPTIONS},
    )
    lake.batches.update_directories([batch])
    return batch
