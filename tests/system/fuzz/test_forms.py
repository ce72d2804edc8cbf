"""Mutated uploads to a server on loopback get a result or an error with details, never status 500."""

import random

import httpx
import pytest

from tests.maintenance.support import unpack_lake
from tests.system.fuzz.mutations import EDGE_CASE_STRINGS, mutate_content
from tests.web.support import serve_lake
from vsfg_pipeline.web.forms import SearchOptionsForm, SubjectForm

REQUEST_COUNT = 120
FORM_FIELDS = [*SearchOptionsForm.model_fields, *SubjectForm.model_fields]
FORM_VALUES = [
    *EDGE_CASE_STRINGS,
    "0,0,1,1",
    "1,1,0,0",
    "0.5,0.5,1e-400,1",
    "9,9,9,9",
    "2025-05-12",
    "2025-05-12T06:00",
    "pond-edge",
]


def build_mutated_request(photo, rng):
    fields = {rng.choice(FORM_FIELDS): rng.choice(FORM_VALUES).encode(errors="surrogatepass") for _ in range(2)}
    mutated_part = rng.choice(("fields", "fields", "photo", "body"))
    path, file_field = rng.choice([("/search", "image")] * 5 + [("/jobs", "images")])
    request = httpx.Request(
        "POST",
        path,
        data=fields if mutated_part == "fields" else {"k": "3"},
        files={file_field: ("bird.jpg", mutate_content(photo, rng) if mutated_part == "photo" else photo)},
        headers={"Content-Type": "multipart/form-data; boundary=between"},
    )
    return (
        path,
        mutate_content(request.read(), rng) if mutated_part == "body" else request.read(),
        request.headers["Content-Type"],
    )


@pytest.mark.slow
def test_mutated_form_never_causes_a_server_error(tmp_path):
    lake = unpack_lake(tmp_path)
    photo, statuses = (tmp_path / "visitor.jpg").read_bytes(), set()
    with serve_lake(lake) as client:
        for seed in range(REQUEST_COUNT):
            path, body, content_type = build_mutated_request(photo, random.Random(seed))
            response = client.post(path, content=body, headers={"Content-Type": content_type})
            assert response.status_code != 500, (seed, body[:300])
            assert response.is_success or response.json()["detail"]
            statuses.add(response.status_code)
    assert {200, 415, 422} <= statuses
