"""Merges imported rows into the stored deployments. A row changes only the fields that it states."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import date, datetime, timedelta, timezone
from typing import Any, NamedTuple

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.stages.curation.deployments import (
    Deployment,
    TimeRange,
    load_deployments,
    read_sensitive_stations,
    store_deployments,
)
from vsfg_pipeline.stages.curation.tables import DEPLOYMENT_RECORD, SENSITIVE_STATION_RECORD
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.time_zones import parse_time_zone

_INHERITED_FIELDS = ("camera", "latitude", "longitude", "time_zone")
_CARD_CHANGE_TOLERANCE = timedelta(days=1)


class DeploymentUpdate(NamedTuple):
    row: str
    """The row's position in its file, for messages."""
    fields: dict[str, Any]
    """The stated fields of `Deployment`, always with `station`. None clears a field. Times may have a UTC offset."""


@dataclass
class DeploymentPlan:
    previous: dict[str, Deployment]
    deployments: dict[str, Deployment] = field(default_factory=dict)
    """The new value of each deployment that a row addresses."""
    removed: dict[str, str] = field(default_factory=dict)
    """Maps each superseded id to the id that replaces it."""
    public_stations: set[str] = field(default_factory=set)
    """Lower-case stations that a removed deployment kept sensitive, and that now have an explicit no."""

    def list_changes(self) -> list[str]:
        """Return one line for each deployment that is added, changed or removed."""
        lines = []
        for deployment_id, deployment in self.deployments.items():
            if deployment_id not in self.previous:
                lines.append(f"'{deployment_id}': added{', sensitive' * deployment.sensitive}.")
            elif deployment != self.previous[deployment_id]:
                old_values = asdict(self.previous[deployment_id])
                differences = (
                    f"{name} {_format_value(old_values[name])} -> {_format_value(value)}"
                    for name, value in asdict(deployment).items()
                    if value != old_values[name]
                )
                lines.append(f"'{deployment_id}': {'; '.join(differences)}.")
        lines += [f"'{old_id}': replaced by '{new_id}'." for old_id, new_id in self.removed.items()]
        return lines + [
            f"'{name}': sensitive flag of removed deployments lifted." for name in sorted(self.public_stations)
        ]


def plan_updates(lake: Lake, updates: Sequence[DeploymentUpdate], packaged_ids: Collection[str] = ()) -> DeploymentPlan:
    """Compute the result of `updates`. Raise a VsfgError that names the row if one is invalid or two conflict.

    Imported observations refer to `packaged_ids`, so those deployments are never removed or given another id.
    """
    plan = DeploymentPlan({deployment.deployment_id: deployment for deployment in load_deployments(lake)})
    sensitive_stations = read_sensitive_stations(lake, plan.previous.values())
    matches = _match_updates(updates, plan.previous, packaged_ids)
    matches_by_source = defaultdict(list)
    for match in matches:
        for source in match.sources:
            matches_by_source[source.deployment_id].append(match)

    rows: dict[str, str] = {}
    rows_by_camera: dict[tuple[str, str], list[tuple[str, Deployment]]] = defaultdict(list)
    # A row that starts when its source did has priority for the source's id.
    for match in sorted(matches, key=lambda match: all(source.start != match.stated.start for source in match.sources)):
        row, fields = match.update
        siblings = [other for source in match.sources for other in matches_by_source[source.deployment_id]]
        deployment = _merge_fields(match, [other.stated for other in siblings], sensitive_stations)
        _validate_row(row, deployment)
        if not deployment.deployment_id:
            same_camera = rows_by_camera[deployment.camera_key]
            overlapping = [(other_row, other) for other_row, other in same_camera if _is_overlapping(other, deployment)]
            if overlapping and overlapping[0][1] == deployment:
                continue
            if overlapping:
                raise VsfgError(
                    f"{overlapping[0][0]} and {row}: one camera at '{deployment.station}' is deployed in both "
                    "periods at once. Correct the dates, camera or deployment_id."
                )
            same_camera.append((row, deployment))
            deployment = replace(deployment, deployment_id=_choose_id(deployment, match.sources, plan))
        if plan.deployments.setdefault(deployment.deployment_id, deployment) != deployment:
            raise VsfgError(
                f"{rows[deployment.deployment_id]} and {row}: both are '{deployment.deployment_id}'. "
                "Correct the dates, camera or deployment_id."
            )
        rows[deployment.deployment_id] = row
        if fields.get("sensitive") is False and lake.store.get_record(
            SENSITIVE_STATION_RECORD, deployment.camera_key[0]
        ):
            plan.public_stations.add(deployment.station.lower())
        plan.removed |= {source.deployment_id: deployment.deployment_id for source in match.sources}

    plan.removed = {old_id: new_id for old_id, new_id in plan.removed.items() if old_id not in plan.deployments}
    for old_id, new_id in plan.removed.items():
        periods = [match.stated for match in matches_by_source[old_id]]
        old = plan.previous[old_id]
        is_renamed = _get_start_date(old) == _get_start_date(plan.deployments[new_id])
        if old_id in packaged_ids or not (is_renamed or _is_covered(old, periods)):
            raise VsfgError(
                f"{rows[new_id]}: the period overlaps the stored deployment '{old_id}', which it cannot replace. "
                "Add a row for that deployment, or remove it with `vsfg deployments remove`."
            )
    return plan


def apply_plan(lake: Lake, plan: DeploymentPlan) -> None:
    with lake.store.transaction():
        # Their replacements inherit `sensitive`, so the stations need no record of it.
        lake.store.put_records(DEPLOYMENT_RECORD, dict.fromkeys(plan.removed))
        store_deployments(lake, plan.deployments.values())
        lake.store.put_records(SENSITIVE_STATION_RECORD, dict.fromkeys(plan.public_stations))


class _DeploymentMatch(NamedTuple):
    update: DeploymentUpdate
    stated: Deployment
    """The stated fields alone."""
    sources: list[Deployment]
    """The stored deployments that the row updates, merges or splits."""


def _match_updates(
    updates: Sequence[DeploymentUpdate], stored: dict[str, Deployment], packaged_ids: Collection[str]
) -> list[_DeploymentMatch]:
    stated_ids = {update.fields.get("deployment_id") for update in updates}
    by_station = defaultdict(list)
    for deployment in sorted(stored.values(), key=lambda deployment: deployment.start or datetime.min):
        if deployment.deployment_id not in stated_ids:
            by_station[deployment.station.lower()].append(deployment)

    matches = []
    for update in updates:
        stated = _build_deployment(_localize_times(update, None))
        _validate_row(update.row, stated)
        if stated.deployment_id in stored:
            target = stored[stated.deployment_id]
            absorbed = [
                source
                for source in by_station[target.camera_key[0]]
                if (stated.camera_key[1] or target.camera_key[1]) in ("", source.camera_key[1])
                and stated.start
                and stated.end
                if _is_overlapping(source, stated) and not _is_overlapping(source, target)
            ]
            matches.append(_DeploymentMatch(update, stated, [target, *absorbed]))
            continue
        is_undated = not (stated.start or stated.end)
        by_camera = defaultdict(list)
        for source in by_station[stated.station.lower()]:
            if is_undated or _is_overlapping(source, stated):
                by_camera[source.camera_key[1]].append(source)
        groups = [by_camera[stated.camera_key[1]] or by_camera[""]] if stated.camera else list(by_camera.values())
        if stated.deployment_id:
            # Unnamed cameras may run concurrently under different ids, so an overlap alone does not match a new id.
            sources = [
                source
                for source in (groups[0] if len(groups) == 1 else ())
                if source.deployment_id not in packaged_ids and (not is_undated or len(groups[0]) == 1)
                if stated.camera or _has_generated_id(source) or _is_covered(source, [stated])
            ]
            matches.append(_DeploymentMatch(update, stated, sources))
        elif is_undated and any(groups):
            matches += [_DeploymentMatch(update, stated, [source]) for group in groups for source in group]
        else:
            matches += [_DeploymentMatch(update, stated, group) for group in groups or [[]]]
    return matches


def _merge_fields(
    match: _DeploymentMatch, siblings: Sequence[Deployment], sensitive_stations: Collection[str]
) -> Deployment:
    """Return the stated fields over those of the sources. `siblings` are the rows that share a source with `match`."""
    sources, stated = match.sources, match.stated
    values: dict[str, Any] = {
        name: next((getattr(source, name) for source in sources if getattr(source, name) is not None), None)
        for name in _INHERITED_FIELDS
    }
    values["outages"] = tuple(dict.fromkeys(outage for source in sources for outage in source.outages))
    values["sensitive"] = any(source.sensitive for source in sources)
    if not sources or sources[0].camera_key[0] != stated.camera_key[0]:
        values["sensitive"] |= stated.camera_key[0] in sensitive_stations
    if sources:
        starts = [other.start for other in siblings if other.start and other.camera_key == stated.camera_key]
        is_last = not any(start > (stated.start or datetime.min) for start in starts)
        values |= {"start": sources[0].start, "end": sources[-1].end if is_last else None}
        values["end_planned"] = is_last and sources[-1].end_planned
    fields = _localize_times(match.update, values["time_zone"])
    if "end" in fields:
        values["end_planned"] = fields["end"] is not None and fields["end"].date() > date.today()
    deployment = _build_deployment(values | fields)
    if any(other != stated for other in siblings):
        deployment = replace(deployment, outages=_select_outages(deployment))
    return deployment


def _build_deployment(fields: dict[str, Any]) -> Deployment:
    """Return a Deployment whose id is empty unless `fields` has one."""
    defaults: dict[str, Any] = {"deployment_id": ""}
    return Deployment(**defaults | fields)


def _localize_times(update: DeploymentUpdate, stored_zone: str | None) -> dict[str, Any]:
    """Convert times with an offset to the stated zone, else to a stored IANA zone, else to the first time's offset."""
    fields = update.fields
    times = [fields.get("start"), fields.get("end"), *(time for outage in fields.get("outages", ()) for time in outage)]
    offsets = [time.isoformat()[-6:] for time in times if time and time.tzinfo]
    if not offsets:
        return fields
    named_zone = stored_zone if stored_zone and not isinstance(parse_time_zone(stored_zone), timezone) else None
    zone_name = fields.get("time_zone") or named_zone or offsets[0]

    def localize_time(time: datetime) -> datetime:
        try:
            return time.astimezone(parse_time_zone(zone_name)).replace(tzinfo=None) if time.tzinfo else time
        except (ValueError, OverflowError) as error:
            raise VsfgError(f"{update.row}: cannot convert {time.isoformat()} to local time: {error}") from error

    localized = {name: localize_time(fields[name]) for name in ("start", "end") if fields.get(name)}
    outages = {"outages": tuple(tuple(map(localize_time, outage)) for outage in fields.get("outages", ()))}
    return fields | localized | (outages if "outages" in fields else {}) | {"time_zone": zone_name}


def _select_outages(deployment: Deployment) -> tuple[TimeRange, ...]:
    """Return the outages that intersect the deployment's period."""
    start, end = deployment.start or datetime.min, deployment.end or datetime.max
    return tuple(outage for outage in deployment.outages if outage[0] <= end and outage[1] >= start)


def _validate_row(row: str, deployment: Deployment) -> None:
    try:
        deployment.validate()
    except ValueError as error:
        raise VsfgError(f"{row}: {error}") from error


def _get_start_date(deployment: Deployment) -> date | None:
    return deployment.start.date() if deployment.start else None


def _format_camera_name(deployment: Deployment) -> str:
    return "/".join(filter(None, (deployment.station, deployment.camera)))


def _has_generated_id(deployment: Deployment) -> bool:
    return deployment.deployment_id == deployment.station or deployment.deployment_id.startswith(
        f"{_format_camera_name(deployment)} "
    )


def _choose_id(deployment: Deployment, sources: Sequence[Deployment], plan: DeploymentPlan) -> str:
    """Return the id of the first source that no other row has claimed, or else a new id."""
    for source in sources:
        if source.deployment_id not in plan.deployments:
            return source.deployment_id
    name = _format_camera_name(deployment)
    base_id = candidate = f"{name} {deployment.start:%Y-%m-%d}" if deployment.start else name
    suffix = 1
    while candidate in plan.deployments or candidate in plan.previous:
        suffix += 1
        candidate = f"{base_id} ({suffix})"
    return candidate


def _is_overlapping(left: Deployment, right: Deployment) -> bool:
    """Return whether the periods overlap by more than a card change. An open end stops at the next start."""
    first, second = sorted((left, right), key=lambda deployment: deployment.start or datetime.min)
    if first.start == second.start:
        return True
    if first.end and second.start:
        return first.end - second.start >= _CARD_CHANGE_TOLERANCE
    return first.start is None


def _is_covered(deployment: Deployment, periods: Sequence[Deployment]) -> bool:
    """Return whether `deployment` lies between the first start and the last end of `periods`."""
    start = min(period.start or datetime.min for period in periods)
    end = max(period.end or datetime.max for period in periods)
    return max(start - (deployment.start or start), (deployment.end or end) - end) < _CARD_CHANGE_TOLERANCE


def _format_value(value: object) -> str:
    if isinstance(value, tuple):
        return ", ".join(f"{start} to {end}" for start, end in value) or "empty"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "empty" if value is None else str(value)
