"""Stores deployments: the station, period and outages of each camera."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, time

from pydantic import TypeAdapter

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.stages.curation.tables import DEPLOYMENT_RECORD, SENSITIVE_STATION_RECORD
from vsfg_pipeline.utils.errors import VsfgError, format_suggestion
from vsfg_pipeline.utils.time_zones import parse_time_zone

END_OF_DAY = time(23, 59, 59)
TimeRange = tuple[datetime, datetime]


@dataclass(frozen=True)
class Deployment:
    """Times are local and naive. The `visits` asset infers a missing `start` or `end` from the photos."""

    deployment_id: str
    station: str
    camera: str | None = None
    latitude: float | None = None
    longitude: float | None = None
    time_zone: str | None = None
    start: datetime | None = None
    end: datetime | None = None
    outages: tuple[TimeRange, ...] = ()
    sensitive: bool = False
    end_planned: bool = False
    """`end` was in the future when it was stated, so effort counts only up to the last photo."""

    @property
    def camera_key(self) -> tuple[str, str]:
        """Equal for the deployments of one camera at one station."""
        return self.station.lower(), (self.camera or "").lower()

    def validate(self) -> None:
        """Raise a ValueError that names the invalid field."""
        if self.time_zone is not None:
            parse_time_zone(self.time_zone)
        for name, degrees, limit in (("latitude", self.latitude, 90), ("longitude", self.longitude, 180)):
            if degrees is not None and not -limit <= degrees <= limit:
                raise ValueError(f"The {name} {degrees:g} is not between -{limit} and {limit}. Give decimal degrees.")
        for start, end in ((self.start, self.end), *self.outages):
            if start and end and end < start:
                raise ValueError(f"The end, {end}, comes before the start, {start}. Correct one of them.")


_DEPLOYMENT_ADAPTER = TypeAdapter(Deployment)


def store_deployments(lake: Lake, deployments: Iterable[Deployment]) -> None:
    """Add `deployments`, or replace those with the same ids."""
    with lake.store.transaction():
        previous = {deployment.deployment_id: deployment for deployment in load_deployments(lake)}
        for deployment in deployments:
            try:
                deployment.validate()
            except ValueError as error:
                raise VsfgError(f"Deployment '{deployment.deployment_id}': {error}") from error
            previous_deployment = previous.get(deployment.deployment_id)
            if previous_deployment and previous_deployment.camera_key[0] != deployment.camera_key[0]:
                _retain_sensitivity(lake, previous_deployment)
            if deployment != previous_deployment:
                value = _DEPLOYMENT_ADAPTER.dump_python(_mark_planned_end(deployment, date.today()), mode="json")
                lake.store.put_records(DEPLOYMENT_RECORD, {deployment.deployment_id: value})


def remove_deployments(lake: Lake, deployment_ids: Iterable[str]) -> None:
    """Remove stored deployments. A station that one of them made sensitive stays sensitive."""
    with lake.store.transaction():
        for deployment_id in deployment_ids:
            if not (value := lake.store.get_record(DEPLOYMENT_RECORD, deployment_id)):
                hint = format_suggestion(deployment_id, lake.store.get_records(DEPLOYMENT_RECORD))
                raise VsfgError(f"No imported deployment has the id '{deployment_id}'. {hint}")
            _retain_sensitivity(lake, _DEPLOYMENT_ADAPTER.validate_python(value))
            lake.store.put_records(DEPLOYMENT_RECORD, {deployment_id: None})


def load_deployments(lake: Lake) -> list[Deployment]:
    records = {record.key: record for record in lake.store.list_history(DEPLOYMENT_RECORD)}
    return [
        # A record without `end_planned` gets it from the date on which it was written.
        _mark_planned_end(_DEPLOYMENT_ADAPTER.validate_python(value), datetime.fromisoformat(made_at).date())
        if "end_planned" not in value
        else _DEPLOYMENT_ADAPTER.validate_python(value)
        for _, value, made_at, _ in records.values()
        if value
    ]


def read_sensitive_stations(lake: Lake, deployments: Iterable[Deployment]) -> set[str]:
    """Return the lower-case stations made sensitive by `deployments`, or by one that was removed or renamed."""
    flagged = {deployment.station.lower() for deployment in deployments if deployment.sensitive}
    return flagged.union(lake.store.get_records(SENSITIVE_STATION_RECORD))


def _retain_sensitivity(lake: Lake, deployment: Deployment) -> None:
    if deployment.sensitive:
        lake.store.put_records(SENSITIVE_STATION_RECORD, {deployment.station.lower(): True})


def _mark_planned_end(deployment: Deployment, stated_on: date) -> Deployment:
    return replace(deployment, end_planned=True) if deployment.end and deployment.end.date() > stated_on else deployment


def trim_changeover_days(deployments: Sequence[Deployment]) -> list[Deployment]:
    """Move each end at `END_OF_DAY` to the start of the camera's next deployment, if that is on the same day."""
    starts = {
        (deployment.camera_key, deployment.start.date()): deployment.start
        for deployment in deployments
        if deployment.start
    }

    def trim_end(deployment: Deployment) -> Deployment:
        if (
            deployment.end
            and deployment.end.time() == END_OF_DAY
            and (deployment.start is None or deployment.start.date() < deployment.end.date())
        ):
            return replace(deployment, end=starts.get((deployment.camera_key, deployment.end.date()), deployment.end))
        return deployment

    return [trim_end(deployment) for deployment in deployments]


def count_working_days(start: datetime, end: datetime, outages: Iterable[TimeRange]) -> float:
    """Return the days from `start` to `end` outside `outages`, which may overlap each other or either bound."""
    seconds, resumed_at = 0.0, start
    for outage_start, outage_end in sorted([*outages, (end, end)]):
        seconds += max((min(outage_start, end) - resumed_at).total_seconds(), 0)
        resumed_at = max(resumed_at, outage_end)
    return seconds / 86_400
