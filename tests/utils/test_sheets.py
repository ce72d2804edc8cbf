"""Reading of CSV files and workbooks."""

from datetime import datetime

import openpyxl
import pytest

from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.sheets.reader import read_sheet

COLUMNS = {"path": ("file",), "species": (), "sex": (), "station": ()}
FIRST_ROW = {"path": "a.jpg", "species": "Fish Crow", "sex": "F", "station": "007"}
SECOND_ROW = {"path": "b.jpg", "species": "NA", "sex": "F", "station": "007"}


def read_csv_content(tmp_path, content, **options):
    (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_sheet(tmp_path / "t.csv", COLUMNS, ["path"], **options)


@pytest.mark.parametrize(
    ("text", "row_numbers"),
    [
        ("path,species,sex,station\na.jpg,Fish Crow,F,007\nb.jpg,NA,F,007", [2, 3]),
        ("\ufeffPATH;Species ;SEX;Station\r\na.jpg;Fish Crow ;F;007\r\n\r\n;;;\r\nb.jpg;NA;F;007\r\n", [2, 5]),
        ("Crows, spring; 2024\n\nFile\tspecies\tsex\tstation\na.jpg\tFish Crow\tF\t007\nb.jpg\tNA\tF\t007\n", [4, 5]),
        ('sep=,\rstation, sex, species, path,\r"007", F, "Fish Crow", a.jpg,\r007,F,NA,b.jpg,\r', [3, 4]),
        ("File,crows.csv\npath,species,sex,station\na.jpg,Fish Crow,F,007\nb.jpg,NA,F,007", [3, 4]),
    ],
)
def test_csv_dialects_give_equal_rows(tmp_path, text, row_numbers):
    rows = read_csv_content(tmp_path, text).rows
    assert [row.values for row in rows] == [FIRST_ROW, SECOND_ROW]
    assert [row.location for row in rows] == [f"row {number}" for number in row_numbers]


def test_every_worksheet_with_the_header_is_read_as_text(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me first"])
    for title, values in (("May", FIRST_ROW), ("June", SECOND_ROW)):
        worksheet = workbook.create_sheet(title)
        for row in (
            ["Crows"],
            [],
            [*map(str.upper, COLUMNS), "n", "When"],
            [*values.values(), 3, datetime(2024, 5, 3, 6)],
        ):
            worksheet.append(row)
    workbook.save(tmp_path / "t.XLSX")
    rows = read_sheet(tmp_path / "t.XLSX", COLUMNS, ["path"]).rows
    assert [row.values for row in rows] == [FIRST_ROW, SECOND_ROW]
    assert (rows[1].location, rows[1].extra) == ("sheet 'June', row 4", {"n": "3", "When": "2024-05-03 06:00:00"})


def test_column_mapping_overrides_a_canonical_header(tmp_path):
    (row,) = read_csv_content(tmp_path, "Bild,species,Art\na.jpg,7,'=Krähe", mapping=["path=bild", "Species=Art"]).rows
    assert (row.values["path"], row.values["species"], row.extra) == ("a.jpg", "=Krähe", {"species": "7"})


def test_non_utf8_file_requires_the_encoding_option(tmp_path):
    content = "path,species\na.jpg,Krähe".encode("cp1252")
    with pytest.raises(VsfgError, match=r"t\.csv.*--encoding"):
        read_csv_content(tmp_path, content)
    assert read_csv_content(tmp_path, content, encoding="cp1252").rows[0].values["species"] == "Krähe"


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "is empty"),
        ("Bild,Art\na.jpg,x", {}, "no column 'path'.*Bild, Art.*--column path="),
        ("path,Art\na.jpg,x", {"mapping": ["species=Name"]}, "no column 'Name'"),
        ("path\na.jpg", {"mapping": ["specie=Art"]}, "Did you mean 'species'"),
        ("path,species,Species\na.jpg,x,y", {}, "two columns"),
        ('path,species\na.jpg,"Fish Crow\nb.jpg,x\n', {}, "row 2.*quotation mark"),
        ("path\na.jpg", {"encoding": "klingon"}, "not an encoding"),
    ],
)
def test_invalid_sheet_error_states_the_cause(tmp_path, text, options, message):
    with pytest.raises(VsfgError, match=message):
        read_csv_content(tmp_path, text, **options)


def test_row_with_extra_cells_has_a_problem(tmp_path):
    rows = read_csv_content(tmp_path, "path,species\na.jpg,Crow, Fish\nb.jpg").rows
    assert [bool(row.problem) for row in rows] == [True, False]
