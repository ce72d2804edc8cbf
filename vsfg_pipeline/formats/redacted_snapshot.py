"""Provide the snapshot that exports read, with people removed and sensitive locations hidden."""

import hashlib
import re
import secrets
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pyarrow as pa

from vsfg_pipeline.formats.sensitive_locations import SensitiveLocationFinder, build_name_pattern, has_sensitive_rules
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.models.registry import get_serving_model
from vsfg_pipeline.planner.graph import BUILD_SPECS, iter_outputs
from vsfg_pipeline.planner.staleness import StalenessResolver
from vsfg_pipeline.reader.snapshots import open_snapshot
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.hashing import compute_digest

_SECRET_RECORD_KEY = ("export", "secret")
_REDACTION_SQL = Path(__file__).with_suffix(".sql").read_text(encoding="utf-8")
_REQUIRED_ASSETS = ("batch_ledger", "visits", "labels", "observations")
_CROP_DIGEST_SQL = "SELECT bit_xor(md5_number(crop_id || status))::TEXT FROM marked_crops"
_ABSOLUTE_PATH_PATTERN = r"""(^|[\s"'=(])(/[^/\s]+/|[a-z]:[\\/]|\\\\|~/|file:/)"""


class RedactedSnapshot:
    """A snapshot whose `public_` tables are all that an exporter reads. With `private`, nothing is redacted."""

    def __init__(self, lake: Lake, private: bool = False, refresh_predictions: bool = True) -> None:
        self.lake = lake
        self.private = private
        self.notes: list[str] = []
        self._snapshot = open_snapshot(lake, predictions=refresh_predictions)
        self._stale_assets = _find_stale_assets(lake)
        self._check_built()
        self._secret = _get_or_create_secret(lake)
        self._redact()

    def query(self, query: str, **tables: pa.Table) -> pa.Table:
        return self._snapshot.query(query, **tables)

    def query_scalar(self, query: str) -> Any:
        return self.query(query)[0][0].as_py()

    def pseudonymize(self, kind: str, value: str) -> str:
        """Return the pseudonym of an id, like the SQL macro.

        The hash is keyed, since station names are easy to guess.
        """
        return f"{kind}-{hashlib.sha256((self._secret + kind + value).encode()).hexdigest()[:16]}"

    def is_publishable(self, text: str) -> bool:
        """Return whether free `text` may be exported. It must contain no absolute path and no hidden station name."""
        return self.private or not self._unpublishable.search(text)

    def get_provenance(self) -> dict[str, Any]:
        """Return the versions of vsfg, the model and the decisions that the export reflects."""
        labels = self._snapshot.get_manifest("labels")
        models = self.query_scalar(
            "SELECT string_agg(DISTINCT model, ' ' ORDER BY model) FROM identifications.candidates"
        )
        visits = self._snapshot.get_manifest("visits")
        return {
            "version": version("vsfg"),
            "workspace": compute_digest(self._secret),
            "model": models or get_serving_model(self.lake).id,
            "decisions": compute_digest(labels.version, visits.version, self.query_scalar(_CROP_DIGEST_SQL)),
            "decisions_as_of": datetime.fromtimestamp(labels.finished, UTC).isoformat(timespec="seconds"),
            "up_to_date": not self._stale_assets,
            "private": self.private,
        }

    def _check_built(self) -> None:
        if not all(self._snapshot.list_manifests(asset) for asset in _REQUIRED_ASSETS):
            raise VsfgError("The lake's tables are not built yet. Run `vsfg run`, then export again.")
        if not self.private and self._stale_assets.intersection(_REQUIRED_ASSETS) and has_sensitive_rules(self.lake):
            raise VsfgError(
                "The tables predate the latest labels or deployments, so the export could miss a sensitive place. "
                "Run `vsfg run`, then export again."
            )
        if self._stale_assets:
            self.notes.append(
                "The tables predate the latest decisions, files or settings "
                f"({', '.join(sorted(self._stale_assets))}), and the export does not show them. "
                "Run `vsfg run`, then export again."
            )

    def _redact(self) -> None:
        """Create the `public_` tables."""
        connection = self._snapshot.connection
        finder = SensitiveLocationFinder(self.lake, self._snapshot)
        locations = [] if self.private else finder.find_hidden_locations(self.notes)
        name_pattern = build_name_pattern(location[2:] for location in locations)
        self._unpublishable = re.compile(f"{name_pattern}|{_ABSOLUTE_PATH_PATTERN}")
        variables = {
            "secret": self._secret,
            "degrees": self.lake.settings.export.sensitive_degrees,
            "private": self.private,
            "hidden_locations": locations,
            "hidden_names": name_pattern,
            "unpublishable": self._unpublishable.pattern,
        }
        for name, value in variables.items():
            connection.execute(f"SET VARIABLE {name} = ?", [value])
        self.query(_REDACTION_SQL)
        if people_count := self.query_scalar("SELECT count(*) FROM people"):
            self.notes.append(f"Left out {people_count} photo(s) or clip(s) with people. --private includes them.")


def is_own_export(lake: Lake, provenance: object) -> bool:
    """Return whether `provenance`, read from an exported file, identifies this workspace."""
    secret = lake.store.get_record(*_SECRET_RECORD_KEY)
    return bool(secret) and isinstance(provenance, dict) and provenance.get("workspace") == compute_digest(secret)


def _get_or_create_secret(lake: Lake) -> str:
    kind, key = _SECRET_RECORD_KEY
    with lake.store.transaction():
        secret: str = lake.store.get_record(kind, key) or secrets.token_hex(16)
        lake.store.put_records(kind, {key: secret})
    return secret


def _find_stale_assets(lake: Lake) -> set[str]:
    resolver = StalenessResolver(lake, scan_seconds=0)
    specs = [BUILD_SPECS[asset] for asset in ("detections", "crops", *_REQUIRED_ASSETS)]
    return {spec.name for spec, batch in iter_outputs(lake, specs) if resolver.get_staleness(spec, batch).reasons}
