"""Applies random mutations to a file's bytes, text cells, JSON values or zip members."""

import io
import json
import re
import zipfile
from contextlib import suppress

EDGE_CASE_STRINGS = [
    *("", " ", "0", "-1", "0.5", "1e-320", "1e308", "-1e308", "nan", "inf", "9" * 19, "9" * 400, "9" * 5000),
    *("²", "٣", "½", "\0", "\ud800", "\ufeff", "\u2028", "İß", "🐦", "x" * 300, "x" * 5000, "a/" * 3000),
    *('"', "'", "\\", "/", "..", "~nobody/x", "%", "{", "{}", "[", "*", "&", "|", ":", "=1+1", "'; --", "\n", "NA"),
    *("0001-01-01T00:00:00+14:00", "9999-12-31T23:59:59-12:00", "9999-12-31", "0001-01-01", "2025-02-30", "01/02/2025"),
    *(
        "2025-05-01T00:00:00+00:00:01",
        "+23:59",
        "Europe",
        "Europe/Amsterdam",
        "true",
        "blank",
        "person",
        "sp.",
        "utf-16",
    ),
    *("IMG_1.JPG", "CLIP.MP4", "broken.jpg", "&a [*a]", "!!binary x", "!!int x", "? [a]", "<<: 1", "[" * 50),
]
EDGE_CASE_JSON_VALUES = [
    None,
    True,
    0,
    -1,
    0.5,
    1e-320,
    1e308,
    float("nan"),
    2**63,
    10**400,
    [],
    {},
    [[]],
    [None],
    {"": {}},
]
_CELL_PATTERN = re.compile(r"[^,;\t\n<>]+|(?<=,)(?=[,\n])")
_TOKEN_PATTERN = re.compile(r"[^\s,;<>\"]+")


def mutate_content(content, rng):
    for _ in range(rng.choice((1, 1, 1, 2, 4))):
        content = _apply_mutation(content, rng)
    return content


def _apply_mutation(content, rng):
    if rng.random() < 0.85:
        for mutator in (_mutate_zip, _mutate_json, _mutate_text):
            with suppress(Exception):  # The content is not valid in this format.
                return mutator(content, rng)
    return _mutate_bytes(content, rng)


def _mutate_bytes(content, rng):
    offset = rng.randrange(len(content) + 1)
    span = rng.choice((1, 1, 2, 4, 40))
    source_offset = rng.randrange(len(content) + 1)
    replacement = rng.choice(
        (b"", rng.randbytes(span), b"\xff" * span, b"\0" * span, content[source_offset : source_offset + span])
    )
    return (
        content[:offset]
        if rng.random() < 0.1
        else content[:offset] + replacement + content[offset + rng.choice((span, span, 0)) :]
    )


def _mutate_text(content, rng):
    text = content.decode()
    cells = list(rng.choice((_CELL_PATTERN, _TOKEN_PATTERN)).finditer(text))
    cell, other_cell = rng.choice(cells), rng.choice(cells)
    replacement = rng.choice(
        (*[rng.choice(EDGE_CASE_STRINGS)] * 4, other_cell[0], cell[0] + rng.choice(EDGE_CASE_STRINGS))
    )
    return (text[: cell.start()] + replacement + text[cell.end() :]).encode(errors="surrogatepass")


def _mutate_json(content, rng):
    root = [json.loads(content)]
    slots = list(_iter_slots(root))
    (container, key), (source, source_key) = rng.choice(slots), rng.choice(slots)
    value = rng.choice(
        (rng.choice(EDGE_CASE_STRINGS), rng.choice(EDGE_CASE_JSON_VALUES), json.loads(json.dumps(source[source_key])))
    )
    if (draw := rng.random()) < 0.1:
        del container[key]
    else:
        container[rng.choice(EDGE_CASE_STRINGS) if draw < 0.2 and isinstance(container, dict) else key] = value
    return json.dumps(root[0]).encode()


def _iter_slots(container):
    for key in container if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from _iter_slots(container[key])


def _mutate_zip(content, rng):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = rng.choices(list(members), [8 if "sheet1" in name else 1 for name in members])[0]
    return build_zip(members | {name: _apply_mutation(members[name], rng)})


def build_zip(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return file.getvalue()
