"""Delete models, caches and reports that have been unused for `keeping.days`.

Decisions, crops and originals are never deleted. Each pass updates the mtime of the files in use, so the mtime is the
time of last use. Derived files are deleted by `lake.manifests.delete_unreferenced_files`, and Dagster's runs by
`defs.history`.
"""

import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from vsfg_pipeline.lake.database import delete_database
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.manifests import read_manifest
from vsfg_pipeline.models import registry, siglip
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.hashing import DIGEST_LENGTH
from vsfg_pipeline.utils.user_cache import get_cache_root

DAY_SECONDS = 24 * 3600
# The assets whose facts refer to a model.
_MODEL_ASSETS = ("stage2_model", "student_model", "evaluation", "faiss_index", "species_gallery", "search_catalog")
_DIGEST_GLOB = "[0-9a-f]" * DIGEST_LENGTH
_TEMPORARY_GLOB = ".*.tmp*"  # Left by `create_temporary_path` when its process is killed.


def prune_expired_files(lake: Lake) -> None:
    """Delete expired files. One that cannot be deleted, such as an open file on Windows, is left for the next pass."""
    layout, cutoff = lake.layout, time.time() - lake.settings.keeping.days * DAY_SECONDS
    with suppress(VsfgError):  # A corrupt model hides what is in use. The run reports that error.
        published_ids = _list_published_models(lake)
        _prune_caches(lake, published_ids, cutoff)
        _prune_models(lake, published_ids, cutoff)

    report_prefixes = ("pretrained-", *(directory.name for directory in layout.models.glob("*")))
    reports = (path for path in layout.reports.glob("*.html") if not path.name.startswith(report_prefixes))
    model_caches = ("openvino", "detectors", "probes")
    converted = (path for kind in model_caches for path in get_cache_root().glob(f"{kind}/{_DIGEST_GLOB}*"))
    unfinished = (path for kind in ("checkpoints", "spill") for path in layout.cache.glob(f"{kind}/*"))
    for path in _iter_expired([*reports, *converted, *unfinished], cutoff):
        _delete_path(path)

    temporary_cutoff = time.time() - DAY_SECONDS
    directories = (layout.cache, layout.reports, layout.durable, layout.config.parent)
    for path in _iter_expired(
        [path for directory in directories for path in directory.rglob(_TEMPORARY_GLOB)], temporary_cutoff
    ):
        _delete_path(path)
    for path in _iter_expired(layout.locks.glob("*.lock"), cutoff):
        with suppress(OSError), FileLock(path, timeout=0):  # Timeout is an OSError, so a held lock is kept.
            path.unlink()


def _list_published_models(lake: Lake) -> set[str]:
    """Return the ids of the models that search uses or that downstream assets would load."""
    all_facts = [manifest.facts for asset in _MODEL_ASSETS if (manifest := read_manifest(lake.layout, asset))]
    return {model for facts in all_facts if (model := facts.get("model") or facts.get("card", {}).get("id"))}


def _prune_caches(lake: Lake, published_ids: set[str], cutoff: float) -> None:
    """Keep the features of the configured encoder, the published models, the serving model and its predecessor."""
    pretrained_card = registry.get_pretrained_card(lake)
    model_ids = published_ids.union((lake.store.get_record(registry.PROMOTION_RECORD, pretrained_card.base) or [])[-2:])
    in_use = [
        pretrained_card.base,
        *(
            registry.get_card(lake, model_id).backbone.key
            for model_id in model_ids
            if registry.is_stored(lake, model_id)
        ),
    ]
    if lake.settings.search.description.enabled:
        in_use.append(siglip.SIGLIP_CACHE_KEY)
    cache = lake.layout.cache
    for path in _iter_expired([*cache.glob("features/*.sqlite"), *cache.glob("int8/*")], cutoff, in_use):
        with suppress(OSError):
            delete_database(path)
            path.with_suffix(".lock").unlink(missing_ok=True)


def _prune_models(lake: Lake, published_ids: set[str], cutoff: float) -> None:
    """Remove each expired model from the promotion history before deleting it, so that a rollback cannot select it."""
    keep_count = lake.settings.keeping.models
    newest = [card.id for card in registry.list_cards(lake)[-keep_count:]]
    with lake.store.transaction():
        promotions = lake.store.get_records(registry.PROMOTION_RECORD)
        in_use = published_ids.union(newest, *(ids[-keep_count - 1 :] for ids in promotions.values()))
        model_directories = [path for kind in ("trained", "student") for path in lake.layout.models.glob(f"{kind}-*")]
        expired = {directory.name: directory for directory in _iter_expired(model_directories, cutoff, in_use)}
        remaining = {base: [id_ for id_ in ids if id_ not in expired] for base, ids in promotions.items()}
        lake.store.put_records(registry.PROMOTION_RECORD, remaining)
    for directory in expired.values():
        _delete_path(directory / registry.CARD_FILENAME)  # First, so that a partly deleted model is not listed.
        _delete_path(directory)


def _iter_expired(paths: Iterable[Path], cutoff: float, in_use: Iterable[str] = ()) -> Iterator[Path]:
    """Yield the `paths` last used before `cutoff`. Touch those whose name starts with an `in_use` id instead."""
    prefixes = tuple(in_use)
    for path in paths:
        with suppress(OSError):  # Another run has pruned it.
            if path.name.startswith(prefixes):
                os.utime(path)
            elif path.stat().st_mtime < cutoff:
                yield path


def _delete_path(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
