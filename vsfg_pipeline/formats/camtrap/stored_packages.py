"""Load imported packages from the durable store, which holds every row since most media are not in the lake."""

from typing import Any, TypedDict

from vsfg_pipeline.lake.lake import Lake

PACKAGE_DEPLOYMENT_RECORD = "camtrap_deployment"
PACKAGE_DESCRIPTOR_RECORD = "camtrap_package"

Cells = dict[str, str]
"""The non-empty cells of a row, by the standard's column names."""


class StoredDeployment(TypedDict):
    """The record of one imported deployment. The field names are stored keys."""

    package: str
    deployment: Cells
    media: list[Cells]
    observations: list[Cells]
    held: dict[str, str]
    """The picture id of each media file that the lake had when the package was imported."""
    covers: dict[str, list[str]]
    """The ids of the pictures in `held` that each observation covers."""
    people: list[str]
    """The ids of the media files that show a person."""
    outside: list[str]
    """The keys of the deployment's `observations` records that cover no picture in `held`."""


def load_stored_deployments(lake: Lake) -> dict[str, StoredDeployment]:
    return lake.store.get_records(PACKAGE_DEPLOYMENT_RECORD)


def load_stored_descriptors(lake: Lake) -> dict[str, dict[str, Any]]:
    """Return each package's datapackage.json, without its three table resources, by package name."""
    return lake.store.get_records(PACKAGE_DESCRIPTOR_RECORD)
