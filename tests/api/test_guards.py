import pytest
from fastapi import Response
from starlette.testclient import TestClient

from vsgl.api.http.guards import check_origin

LISTED = ("https://app.example", "chrome-extension://abc")


def guarded(allowed, address):
    return check_origin(Response(), allowed, address, lambda message, status, _: Response(message, status))


@pytest.mark.parametrize(
    ("address", "host", "origin", "status"),
    [
        ("127.0.0.1", "localhost:1", "http://localhost:5173", 200),
        ("127.0.0.1", "localhost:1", "http://127.0.0.2", 200),
        ("::1", "localhost:1", "https://[::1]:8", 200),
        ("127.0.0.1", "localhost:1", "http://tauri.localhost", 200),
        ("127.0.0.1", "localhost:1", "https://app.example", 200),
        ("127.0.0.1", "localhost:1", "chrome-extension://abc", 200),
        ("127.0.0.1", "localhost:1", "http://app.example", 403),
        ("127.0.0.1", "localhost:1", "http://localhost.other.example", 403),
        ("127.0.0.1", "localhost:1", "http://127.0.0.1.other.example", 403),
        ("127.0.0.1", "localhost:1", "null", 403),
        ("127.0.0.1", "localhost:1", "http://[", 403),
        ("127.0.0.1", "other.example:1", "http://other.example:1", 403),
        ("0.0.0.0", "box.example:1", "http://box.example:1", 200),
        ("0.0.0.0", "box.example:1", "http://box.example:2", 403),
        ("0.0.0.0", "box.example:1", "http://localhost:1", 403),
        ("0.0.0.0", "", "null", 403),
    ],
)
def test_an_origin_must_be_listed_or_the_servers_own(address, host, origin, status):
    headers = {"Origin": origin, "Host": host}
    response = TestClient(guarded(LISTED, address)).post("/", headers=headers)
    assert response.status_code == status
    assert response.headers.get("Access-Control-Allow-Origin") == (origin if status == 200 else None)
    assert TestClient(guarded(("*",), address)).post("/", headers=headers).status_code == 200


def test_a_listed_public_site_may_reach_the_private_network():
    headers = {"Origin": LISTED[0], "Access-Control-Request-Method": "POST"}
    headers["Access-Control-Request-Private-Network"] = "true"
    response = TestClient(guarded(LISTED, "127.0.0.1")).options("/", headers=headers)
    assert (response.status_code, response.headers["Access-Control-Allow-Private-Network"]) == (200, "true")
