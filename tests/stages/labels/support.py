"""A workspace for tests of label imports and label resolution."""

import json

from typer.testing import CliRunner

from testkit.workspace import build_asset, create_test_lake
from vsfg_pipeline.cli.labels import labels
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.lake.decisions import Decision
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.planner.graph import BUILD_SPECS
from vsfg_pipeline.planner.staleness import StalenessResolver
from vsfg_pipeline.stages.ingest.file_records import iter_file_records, sync_files

_FILES_QUERY = "SELECT DISTINCT picture_id, file FROM frames"


class LabelWorkspace:
    """A workspace and its cards. Each photo is one full-frame crop until `import_detections` gives it boxes."""

    def __init__(self, root):
        self.root = root
        self.lake = create_test_lake(root / "workspace")
        self._snapshot = None

    def draw_photos(self, *paths, birds=1, **options):
        return [draw_photo(self.root / path, ["Blue Tindle"] * birds, path, **options) for path in paths]

    def add_batch(self, directory, **options):
        return self.lake.batches.add(self.root / directory, **options)

    def import_decisions(self, kind, path, *statements, source="coco"):
        """Import a decision of `kind` on `path` for each (value, box) in `statements`."""
        name, file = path.split("/", 1)
        sync_files(self.lake, self.lake.batches.get(name))
        (picture_id,) = (record.picture_id for record in iter_file_records(self.lake, name) if record.file == file)
        self.lake.decisions.apply_import(
            [Decision(kind, picture_id, value, source, "x", box) for value, box in statements]
        )

    def import_detections(self, path, *scored_boxes):
        boxes = [({"category": "animal", "score": score}, box) for box, score in scored_boxes]
        self.import_decisions("box", path, *boxes or [({}, None)], source="megadetector")

    def write_sheet(self, name, *lines, encoding="utf-8"):
        (self.root / name).write_text("\n".join(lines) + "\n", encoding=encoding)
        return self.root / name

    def run_command(self, *arguments):
        return CliRunner().invoke(labels, list(map(str, arguments)), catch_exceptions=False).stdout

    def import_sheet(self, name, *lines, options=()):
        """Write and import a sheet, and return the JSON report."""
        return json.loads(self.run_command("import", self.write_sheet(name, *lines), "--json", *options))

    def build_labels(self):
        build_asset(self.lake, "labels")
        resolver = StalenessResolver(Lake(self.lake.layout.root))
        self.notes = resolver.get_manifest("labels").notes
        self._snapshot = resolver.create_snapshot([*BUILD_SPECS["labels"].upstream, "labels"])

    def query_rows(self, query):
        return self._snapshot.connection.execute(query).fetchall()

    def get_crop_labels(self, columns="species"):
        """Return, by file, the label `columns` of its kept crops from left to right."""
        query = (
            f"SELECT c.file, {columns} FROM crops c LEFT JOIN labels USING (crop_id) WHERE status = 'kept' ORDER BY x"
        )
        return self._group_by_file(query)

    def get_frame_labels(self, columns="taxon"):
        return self._group_by_file(
            f"SELECT file, {columns} FROM labels.frames l JOIN ({_FILES_QUERY}) USING (picture_id) ORDER BY taxon"
        )

    def get_review_items(self, columns="queue"):
        return self._group_by_file(
            f"SELECT file, {columns} FROM review JOIN ({_FILES_QUERY}) USING (picture_id) ORDER BY ALL"
        )

    def get_crop_ids(self, file):
        return self.get_crop_labels("crop_id")[file]

    def _group_by_file(self, query):
        values_by_file = {}
        for file, *values in self.query_rows(query):
            values_by_file.setdefault(file, []).append(tuple(values) if len(values) > 1 else values[0])
        return values_by_file


def create_label_workspace(tmp_path, monkeypatch):
    """Return a LabelWorkspace in `tmp_path` that the CLI also uses."""
    monkeypatch.setenv("VSFG_WORKSPACE", str(tmp_path / "workspace"))
    monkeypatch.chdir(tmp_path)
    return LabelWorkspace(tmp_path)
