import json
import select
import socket
import time
from http.client import HTTPConnection

import pytest
from deploy.conftest import TIMEOUT_SECONDS, run_server

from t2da.agent import Actor
from t2da.serve import Limits

READ_SECONDS = 0.3
HEADERS = b"POST /episodes HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
COMPLETE_REQUEST = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture(scope="module")
def port(quick_run):
    with run_server(quick_run(), playground=False, limits=Limits(read_seconds=READ_SECONDS)) as client:
        yield client.base_url.port


@pytest.fixture
def connection(port):
    with socket.create_connection(("127.0.0.1", port), TIMEOUT_SECONDS) as connection:
        yield connection


def read_until_closed(connection):
    return b"".join(iter(lambda: connection.recv(4096), b""))


@pytest.mark.parametrize(
    "partial_request",
    [
        b"",
        HEADERS,
        HEADERS + b'Content-Length: 100\r\n\r\n{"instr',
        HEADERS + b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n",
    ],
    ids=["nothing", "headers", "body", "chunked"],
)
def test_incomplete_request_gets_408_and_is_closed(connection, partial_request):
    connection.sendall(partial_request)
    headers, _, body = read_until_closed(connection).partition(b"\r\n\r\n")
    assert headers.startswith(b"HTTP/1.1 408")
    assert "read_seconds is 0.3" in json.loads(body)["detail"]


def test_slow_second_request_does_not_extend_timeout(connection):
    connection.sendall(COMPLETE_REQUEST)
    response = b""
    while not response.endswith(b"}"):
        response += connection.recv(4096)
    connection.sendall(HEADERS + b"X-Padding: ")
    for _ in range(10 * TIMEOUT_SECONDS):
        if select.select([connection], [], [], 0.07)[0]:
            break
        connection.sendall(b"x")
    else:
        pytest.fail("the connection is still open")
    assert connection.recv(4096).startswith(b"HTTP/1.1 408")


def test_timeout_excludes_idle_time_and_processing_time(port, monkeypatch):
    act = Actor.act
    monkeypatch.setattr(Actor, "act", lambda *a, **k: time.sleep(2 * READ_SECONDS) or act(*a, **k))
    connection = HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS)

    def post_json(path, **body):
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        return json.load(connection.getresponse())

    episode = post_json("/episodes", instruction="go", force=True)["episode"]
    time.sleep(2 * READ_SECONDS)
    assert len(post_json(f"/episodes/{episode}/act", observation=[0, 0])["action"]) == 2
    connection.close()
