import json
import shutil

import pytest
from PIL import Image

from testkit.workspace import build_asset, create_test_lake
from tests.formats.support import dump_store, fetch_rows, import_file
from vsfg_pipeline.utils.errors import VsfgError


@pytest.fixture
def cub(tmp_path, shared_data):
    """A lake with the first four photos of cub-30, and the data set's root with its complete text files."""
    source, root = shared_data / "cub-30", tmp_path / "cub"
    shutil.copytree(source, root, ignore=shutil.ignore_patterns("*.jpg"), copy_function=shutil.copyfile)
    for line in (root / "images.txt").read_text().splitlines()[:4]:
        file = f"images/{line.split()[1]}"
        (root / file).parent.chmod(0o755)
        shutil.copyfile(source / file, root / file)
    lake = create_test_lake(tmp_path / "workspace")
    lake.batches.add(root / "images")
    return lake, root


def test_import_reads_boxes_parts_and_split(cub):
    lake, root = cub
    report = import_file(lake, root)
    assert (report.imported, len(report.skipped)) == (4, 1697)
    before = dump_store(lake)
    import_file(lake, root / "images.txt")
    assert dump_store(lake) == before

    build_asset(lake, "splits")
    query = "SELECT path, x, y, w, h, species, parts, split FROM crops JOIN labels USING (crop_id)"
    query += " JOIN splits USING (crop_id)"
    crops = {path.rsplit("_", 2)[1]: (path, *rest) for path, *rest in fetch_rows(lake, query)}
    path, *box, species, parts, split = crops["0046"]
    with Image.open(path) as photo:
        width, height = photo.size
    assert box == pytest.approx([60 / width, 27 / height, 325 / width, 304 / height], abs=2e-4)
    assert species == "Black footed Albatross"
    assert json.loads(parts)["beak"] == pytest.approx([312 / width, 182 / height], abs=1e-4)
    assert "back" not in json.loads(parts)
    assert (len(crops), split, crops["0009"][-1]) == (4, "query", "train")


def test_error_names_invalid_line(cub):
    lake, root = cub
    (root / "bounding_boxes.txt").write_text("1 60.0 27.0 325.0 304.0\n2 139.0 30.0\n")
    with pytest.raises(VsfgError, match=r"bounding_boxes\.txt, line 2"):
        import_file(lake, root)
