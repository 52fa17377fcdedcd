import os
import re
import signal
import subprocess
import sys

import httpx
import psutil
import pytest
from starlette.responses import Response
from starlette.testclient import TestClient
from typer.testing import CliRunner

from t2da import UserError
from t2da.cli import app
from t2da.serve import Access, Limits
from t2da.serve.middleware import AccessMiddleware

TOKEN = "a-token-for-the-tests"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "robot.example", "localhost.example"])
def test_non_loopback_host_requires_token(host):
    for exposed in ({"host": host}, {"names": (host,)}):
        with pytest.raises(UserError, match="needs a token"):
            Access(**exposed)
        assert TOKEN not in repr(Access(**exposed, token=TOKEN))


@pytest.mark.parametrize("token", ["", "short", "sixteen and more, with spaces", "é" * 20])
def test_weak_or_non_ascii_token_is_rejected(token):
    with pytest.raises(UserError, match="at least 16"):
        Access(token=token)


def test_command_validates_options_before_binding(monkeypatch):
    monkeypatch.delenv("T2DA_TOKEN", raising=False)
    monkeypatch.setattr("t2da.serve.server.bind_socket", lambda *_: pytest.fail("bind_socket was called"))
    invalid_options = {
        "--host=0.0.0.0": "needs a token",
        "--limit=episode=1": "limit.episodes",
        "--limit=steps=0": "Bad",
    }
    for option, cause in invalid_options.items():
        with pytest.raises(UserError, match=cause):
            CliRunner().invoke(app, ["serve", "run", option], catch_exceptions=False)


def test_port_in_use_is_reported(client):
    with pytest.raises(UserError, match="another --port"):
        CliRunner().invoke(app, ["serve", "run", f"--port={client.base_url.port}"], catch_exceptions=False)


def test_token_is_required_on_every_route(serve, quick_run):
    client = serve(quick_run(), playground=False, access=Access("0.0.0.0", TOKEN, ("Robot.example",)))
    schema = client.get("/openapi.json", headers=BEARER).json()
    assert schema["components"]["securitySchemes"]["HTTPBearer"]["scheme"] == "bearer"
    routes = [(method, path) for path, methods in schema["paths"].items() for method in methods]
    for method, path in [*routes, ("get", "/openapi.json")]:
        for credentials in ("", TOKEN, f"Basic {TOKEN}", f"Bearer {TOKEN}x", "Bearer é".encode()):
            assert client.request(method, path, headers={"Authorization": credentials}).status_code == 401
    hosts = {"robot.example:8000": 200, "192.0.2.1": 200, "other.example": 400}
    assert {h: client.get("/health", headers=BEARER | {"Host": h}).status_code for h in hosts} == hosts


@pytest.mark.parametrize(
    ("local_address", "token", "expected_status"),
    [("127.0.0.1", None, 200), ("192.0.2.1", None, 403), ("192.0.2.1", TOKEN, 200)],
)
def test_non_loopback_interface_requires_token_under_any_asgi_server(local_address, token, expected_status):
    """TestClient calls the app in this process, and opens no socket."""
    app = AccessMiddleware(Response(), Access(token=token), 100)
    client = TestClient(app, base_url=f"http://{local_address}")
    assert client.get("/health", headers=BEARER | {"Host": "localhost"}).status_code == expected_status


def test_unknown_host_is_rejected(client):
    allowed = ["localhost:8000", "LOCALHOST", "127.0.0.1", "[::1]:8000", "0.0.0.0:8000"]
    rejected = ["other.example", "localhost.example", "192.0.2.1", "other.example@localhost", "[", ""]
    for path in ("/", "/health"):
        statuses = [client.get(path, headers={"Host": host}).status_code for host in allowed + rejected]
        assert statuses == [200] * len(allowed) + [400] * len(rejected)


def test_cross_origin_request_is_rejected(client):
    allowed = str(client.base_url)
    origins = {
        allowed: 404,
        "http://other.example": 403,
        "null": 403,
        "http://127.0.0.1:1": 403,
        f"{allowed}0": 403,
    }
    assert {o: client.delete("/episodes/x", headers={"Origin": o}).status_code for o in origins} == origins


def test_large_body_is_rejected_with_or_without_content_length(client):
    max_bytes, headers = Limits().request_bytes, {"Content-Type": "application/json"}
    body = b'{"instruction": "go"}'.ljust(max_bytes)
    assert client.post("/playground/interpret", content=body, headers=headers).status_code == 200
    for content in (body + b" ", iter([body, b" "])):
        response = client.post("/playground/interpret", content=content, headers=headers)
        assert response.status_code == 413 and f"{max_bytes:,} bytes" in response.json()["detail"]


def test_missing_extra_is_reported():
    script = "import sys; sys.modules['fastapi'] = None; from t2da.cli import main; main()"
    process = subprocess.run([sys.executable, "-c", script, "serve", "run"], capture_output=True, text=True)
    assert process.returncode and "t2da[serve]" in process.stderr and "Traceback" not in process.stderr


@pytest.mark.slow
@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL])
def test_command_serves_on_loopback_and_leaves_no_subprocess(quick_run, stop_signal):
    command = [sys.executable, "-m", "t2da", "serve", quick_run(), "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"T2DA_TOKEN": TOKEN}, **pipes) as server:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", server.stdout.readline())[0]
            with httpx.Client(base_url=url, headers=BEARER, timeout=120, trust_env=False) as client:
                example = client.get("/playground").json()["examples"][0]
                assert client.post("/playground/rollout", json=example).json()["episode_return"] < 0
                assert client.get("/health", headers={"Authorization": ""}).status_code == 401
            assert psutil.Process(server.pid).children()
        finally:
            server.send_signal(stop_signal)
        # The worker shares these pipes, so they close only when it has ended too.
        assert "Traceback" not in server.communicate(timeout=60)[1]
