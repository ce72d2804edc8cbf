"""Wraps each `BuildSpec` in a Dagster asset, and builds the metadata that the UI shows for it."""

import base64
import io
from typing import Any

import dagster as dg
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from vsfg_pipeline.defs.resources import BATCH_PARTITIONS
from vsfg_pipeline.lake.build_spec import BuildSpec
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.manifests import Manifest
from vsfg_pipeline.lake.tables import TableSpec
from vsfg_pipeline.planner.executor import BuildResult, execute_build
from vsfg_pipeline.planner.graph import list_lineage_parents
from vsfg_pipeline.stages.ingest import assets as ingest_assets
from vsfg_pipeline.stages.labels.privacy import WITHHELD_CATEGORIES, read_privacy
from vsfg_pipeline.utils.hashing import compute_digest

_DATA_VERSION_TAG = "dagster/data_version"
_PREVIEW_ROW_COUNT = 5
_PREVIEW_CROP_COUNT = 8


def build_asset_definition(spec: BuildSpec, batches_per_run: int) -> dg.AssetsDefinition:
    @dg.asset(
        name=spec.name,
        description=spec.description,
        group_name=spec.group,
        deps=list_lineage_parents(spec),
        partitions_def=BATCH_PARTITIONS if spec.is_partitioned else None,
        backfill_policy=dg.BackfillPolicy.multi_run(batches_per_run)
        if spec.is_partitioned
        else dg.BackfillPolicy.single_run(),
        code_version=str(spec.code_version),
        metadata=build_schema_metadata(spec),
    )
    def materialize(context: dg.AssetExecutionContext, lake: dg.ResourceParam[Lake]) -> dg.MaterializeResult:
        if spec.is_partitioned:
            return _materialize_batches(context, lake, spec)
        try:
            result = execute_build(lake, spec, None, context.run.run_id)
        except Exception as error:
            raise dg.Failure(str(error)) from error
        version = dg.DataVersion(result.manifest.version)
        return dg.MaterializeResult(metadata=build_materialization_metadata(lake, spec, result), data_version=version)

    return materialize


def _materialize_batches(context: dg.AssetExecutionContext, lake: Lake, spec: BuildSpec) -> dg.MaterializeResult:
    """Build every partition of the run. If one fails, the others are still published and reported."""
    results: dict[str, BuildResult] = {}
    errors: dict[str, Exception] = {}
    for batch in context.partition_keys:
        try:
            results[batch] = execute_build(lake, spec, batch, context.run.run_id)
        except Exception as error:
            context.log.exception(f"{spec.name} failed for the batch '{batch}'")
            errors[batch] = error
    for batch, result in results.items():
        metadata = build_materialization_metadata(lake, spec, result)
        if errors:
            tags = {_DATA_VERSION_TAG: result.manifest.version}
            context.log_event(dg.AssetMaterialization(spec.name, partition=batch, metadata=metadata, tags=tags))
        else:
            context.add_asset_metadata(metadata, partition_key=batch)
    if errors:
        raise dg.Failure("\n".join(f"{batch}: {error}" for batch, error in errors.items()))
    # Dagster accepts one data version for all partitions of a step. Each partition's version is in its metadata.
    versions = [result.manifest.version for result in results.values()]
    return dg.MaterializeResult(data_version=dg.DataVersion(compute_digest(versions) if versions[1:] else versions[0]))


def build_schema_metadata(spec: BuildSpec) -> dict[str, Any]:
    if not spec.tables:
        return {}
    columns = [
        dg.TableColumn(name, str(column_type), description) for name, column_type, description in spec.tables[0].columns
    ]
    tables = "\n".join(f"- `{spec.name}.{table.name}`: {table.description}" for table in spec.tables)
    return {"dagster/column_schema": dg.TableSchema(columns), "tables": dg.MetadataValue.md(tables)}


def build_materialization_metadata(lake: Lake, spec: BuildSpec, result: BuildResult) -> dict[str, Any]:
    manifest = result.manifest
    metadata: dict[str, Any] = {**manifest.counts, "recomputed": result.recomputed, "version": manifest.version}
    metadata["seconds"] = round(manifest.seconds, 2) if result.recomputed else 0.0
    metadata["dagster/uri"] = dg.MetadataValue.path(lake.layout.get_output_directory(spec.name, manifest.batch))
    if manifest.skipped:
        metadata["skipped"] = manifest.skipped
    if manifest.notes:
        metadata["notes"] = "\n".join(manifest.notes)
    if spec.tables:
        metadata |= _build_row_preview(lake, spec.tables[0], manifest)
    if manifest.preview:
        metadata["preview"] = dg.MetadataValue.md(manifest.preview)
    if spec.name == ingest_assets.crops.name:
        metadata["pictures"] = _build_crop_preview(lake, manifest)
    return metadata


def _build_row_preview(lake: Lake, table: TableSpec, manifest: Manifest) -> dict[str, Any]:
    with pq.ParquetFile(manifest.get_path(lake.layout, f"{table.name}.parquet")) as file:
        row_count = file.metadata.num_rows
        rows = next(file.iter_batches(_PREVIEW_ROW_COUNT)).to_pylist() if row_count else []
    names = [column.name for column in table.columns if column.type != pa.binary()]
    records = [dg.TableRecord({name: _format_cell(row[name]) for name in names}) for row in rows]
    schema = dg.TableSchema([dg.TableColumn(name) for name in names])
    return {"dagster/row_count": row_count, "preview": dg.MetadataValue.table(records, schema)}


def _format_cell(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_format_cell, value[:4])) + (f", ... ({len(value)})" if value[4:] else "")
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def _build_crop_preview(lake: Lake, manifest: Manifest) -> dg.MetadataValue:
    from PIL import Image

    from vsfg_pipeline.lake.archive import iter_crop_images

    crops = manifest.read_table(lake.layout, "crops", ["crop_id", "picture_id", "status"])
    # The ledger does not include this batch's new boxes yet.
    detected = crops.filter(pc.field("status").isin(WITHHELD_CATEGORIES))["picture_id"].to_pylist()
    withheld = {*detected, *read_privacy(lake).withheld}
    kept = crops.filter(pc.field("status") == "kept").slice(0, 1000).to_pylist()
    crop_ids = [crop["crop_id"] for crop in kept if crop["picture_id"] not in withheld]
    markdown_images = []
    for jpeg in iter_crop_images(lake, crop_ids[:_PREVIEW_CROP_COUNT]):
        image, thumbnail = Image.open(io.BytesIO(jpeg)), io.BytesIO()
        image.thumbnail((112, 112))
        image.save(thumbnail, "JPEG")
        markdown_images.append(f"![crop](data:image/jpeg;base64,{base64.b64encode(thumbnail.getvalue()).decode()})")
    return dg.MetadataValue.md(" ".join(markdown_images) or "No crop can be shown.")
