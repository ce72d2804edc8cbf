"""Every request here goes to the test's own server on loopback."""

import io
import os
import socket

import pytest
from PIL import Image

from testkit.workspace import create_test_lake
from tests.web.support import post_search, serve_lake, update_settings
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.web.server import TOKEN_FILENAME, resolve_token, run_server

TOKEN = "0123456789abcdef"
USAGE_EVENT = {"search": "a", "action": "shown", "items": []}


@pytest.fixture(scope="module")
def limited_client(tmp_path_factory):
    limits = ["service.upload_megabytes=0.1", "service.upload_megapixels=1", "service.job_photos=2"]
    with serve_lake(create_test_lake(tmp_path_factory.mktemp("small"), *limits)) as client:
        yield client


@pytest.fixture(scope="module")
def token_client(station_lake):
    with serve_lake(station_lake, TOKEN) as client:
        yield client


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:8000", "127.0.0.1:1", "127.0.0.2", "[::1]:8000"])
def test_loopback_host_names_are_accepted(limited_client, host):
    assert limited_client.get("/health", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize("host", ["site.example", "127.0.0.1.site.example", "localhost.site.example", "a@localhost"])
def test_non_loopback_host_names_are_rejected(limited_client, host):
    for path in ("/health", "/search", "/static/api.js"):
        assert limited_client.get(path, headers={"Host": host}).status_code == 403


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://site.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"},
    ],
)
def test_cross_site_requests_are_rejected(limited_client, headers):
    for response in (
        limited_client.get("/health", headers=headers),
        limited_client.post("/api/usage", json=USAGE_EVENT, headers=headers),
    ):
        assert response.status_code == 403
        assert "access-control-allow-origin" not in response.headers


def test_cross_site_navigation_is_allowed_but_post_is_not(limited_client):
    navigation_headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert limited_client.get("/search", headers=navigation_headers).status_code == 200
    assert limited_client.post("/api/usage", json=USAGE_EVENT, headers=navigation_headers).status_code == 403
    assert (
        limited_client.post("/api/usage", json=USAGE_EVENT, headers={"Origin": limited_client.url}).status_code == 204
    )


@pytest.mark.parametrize("path", ["/search", "/health", "/static/api.js", "/nowhere", "/media/crops/none"])
def test_every_response_has_security_headers(limited_client, path):
    headers = limited_client.get(path).headers
    assert "frame-ancestors 'none'" in headers["content-security-policy"]
    assert "unsafe" not in headers["content-security-policy"]
    assert headers["cross-origin-resource-policy"] == "same-origin"
    assert headers["x-content-type-options"] == "nosniff"


def test_every_route_requires_the_token(token_client):
    paths = token_client.get("/openapi.json", headers={"Authorization": f"Bearer {TOKEN}"}).json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path]]
    assert ("post", "/search") in routes
    for method, path in [*routes, ("get", "/openapi.json"), ("get", "/overview")]:
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer é".encode()}):
            assert token_client.request(method, path, headers=headers).status_code == 401, path


def test_token_allows_any_host_name_but_no_other_origin(token_client):
    headers = {"Authorization": f"Bearer {TOKEN}", "Host": "station-pc:8000"}
    assert token_client.get("/health", headers=headers).json()["crops"] > 0
    assert token_client.get("/health", headers=headers | {"Origin": "http://site.example"}).status_code == 403


def test_sign_in_sets_an_httponly_samesite_cookie(token_client):
    assert token_client.post("/sign-in", json={"token": "wrong"}).status_code == 403
    cookie = token_client.post("/sign-in", json={"token": TOKEN}).headers["set-cookie"].lower()
    assert "httponly" in cookie and "samesite=lax" in cookie
    assert token_client.get("/health").status_code == 200
    token_client.cookies.clear()


def test_non_loopback_address_gets_a_persistent_token(tmp_path, monkeypatch):
    monkeypatch.delenv("VSFG_TOKEN", raising=False)
    lake = create_test_lake(tmp_path)
    assert resolve_token(lake, "127.0.0.1") is resolve_token(lake, "::1") is None
    tokens = {resolve_token(lake, address) for address in ("0.0.0.0", "::", "192.0.2.1")}
    assert [len(token) for token in tokens] == [32]
    assert os.name == "nt" or (lake.layout.lake / TOKEN_FILENAME).stat().st_mode & 0o077 == 0

    (lake.layout.lake / TOKEN_FILENAME).write_text("")
    with pytest.raises(VsfgError, match=TOKEN_FILENAME):
        resolve_token(lake, "0.0.0.0")
    monkeypatch.setenv("VSFG_TOKEN", TOKEN)
    assert resolve_token(lake, "127.0.0.1") == TOKEN


def test_port_in_use_error_names_the_port(limited_client):
    with pytest.raises(VsfgError, match=f"port {limited_client.base_url.port}.*--port"):
        run_server(limited_client.lake, "127.0.0.1", limited_client.base_url.port)


@pytest.mark.parametrize("chunked", [False, True])
def test_oversized_upload_is_rejected_before_the_body_ends(limited_client, chunked):
    request_head = b"POST /search HTTP/1.1\r\nHost: localhost\r\nContent-Type: multipart/form-data; boundary=b\r\n"
    part = b'--b\r\nContent-Disposition: form-data; name="image"; filename="a.jpg"\r\n\r\n' + b"x" * 150_000
    chunked_body = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n" % (len(part), part)
    with socket.create_connection(("127.0.0.1", limited_client.base_url.port), timeout=60) as connection:
        connection.sendall(request_head + (chunked_body if chunked else b"Content-Length: 9000000000\r\n\r\n"))
        assert connection.makefile("rb").readline().startswith(b"HTTP/1.1 413")


def test_oversized_upload_error_names_the_limit(limited_client):
    response = post_search(limited_client, b"x" * 5_000_000)
    assert response.status_code == 413
    assert "0.1 MB" in response.json()["detail"] and "service.upload_megabytes" in response.json()["detail"]


def test_pixel_limit_is_enforced_from_the_image_header(limited_client):
    Image.new("1", (8000, 8000)).save(png := io.BytesIO(), "PNG")
    response = post_search(limited_client, png.getvalue()[:200], "huge.png")
    assert response.status_code == 413
    assert response.json()["detail"].startswith("huge.png has more than 1 megapixels")


@pytest.mark.parametrize("content", [b"", b"species,count\n", b"<svg xmlns='http://www.w3.org/2000/svg'/>"])
def test_non_image_upload_error_names_the_file(limited_client, content):
    response = post_search(limited_client, content, "notes é.jpg")
    assert response.status_code == 415
    assert response.json()["detail"].startswith("notes é.jpg: ")


def test_settings_reload_without_restart_and_invalid_ones_are_reported(tmp_path):
    with serve_lake(create_test_lake(tmp_path)) as client:
        update_settings(client, "words.pages=[search]", "words.subject=garment")
        assert client.get("/").headers["location"] == "/search"
        assert client.get("/overview").status_code == 404

        client.lake.layout.config.write_text("words: {subjekt: x}")
        client.service.refresh()
        assert "subjekt" in client.get("/health").json()["problem"]
        assert "garment" in client.get("/search").text
