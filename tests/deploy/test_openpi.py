"""openpi's WebSocket protocol, on an agent with a history and no cameras."""

import socket

import msgpack
import numpy as np
import pytest
from deploy.conftest import TIMEOUT_SECONDS, wait_until
from deploy.websocket_client import ServerError, encode_numpy, make_array_map
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect
from websockets.exceptions import ConnectionClosedError, InvalidStatus

import t2da
from t2da.agent import Actor
from t2da.serve import Access, Limits, create_app
from t2da.serve.msgpack_codec import decode_message

PROMPT = "Please navigate to the goal position of (0.30, -0.40)"
OTHER_PROMPT = "Please navigate to the goal position of (-0.50, 0.50)"
REFUSED_PROMPT = "Please navigate to the goal position of (30.00, 0.00)"
REQUEST = {"state": np.float32([0.1, -0.1]), "prompt": PROMPT}
TOKEN = "a-token-for-the-tests"
HANDSHAKE = (
    b"GET / HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)


@pytest.fixture(scope="module")
def agent(quick_run):
    return t2da.load(quick_run())


def count_episodes(client):
    return client.get("/health").json()["episodes"]


def get_denial_status(connect, client, **options):
    with pytest.raises(InvalidStatus) as error:
        connect(client, **options)
    return error.value.response.status_code


def pack_request(**fields):
    return msgpack.packb(REQUEST | fields, default=encode_numpy)


def test_episode_begins_with_a_connection_a_new_prompt_or_reset(connect, client, agent):
    def assert_steps_match(policy, actor, **first_fields):
        for step, state in enumerate(np.float32([[0, 0], [0.1, -0.1], [0.2, -0.3]])):
            fields = {key: value for key, value in first_fields.items() if not step or key == "prompt"}
            actions = policy.infer_actions({"observation/state": state, "prompt": PROMPT} | fields)
            np.testing.assert_array_equal(actions, actor.act(state)[None], strict=True)

    policy, actor = connect(client), agent.instruct(PROMPT)
    assert (policy.metadata["observations"], policy.metadata["action_horizon"]) == (["x", "y"], 1)
    assert_steps_match(policy, actor)
    assert_steps_match(connect(client), agent.instruct(PROMPT))
    assert_steps_match(policy, actor)  # the episode continues
    assert_steps_match(policy, agent.instruct(PROMPT), reset=np.True_)
    assert_steps_match(policy, agent.instruct(OTHER_PROMPT), prompt=OTHER_PROMPT)
    assert_steps_match(policy, agent.instruct(REFUSED_PROMPT, force=True), prompt=REFUSED_PROMPT, force=True)


@pytest.mark.parametrize(
    "fields",
    [
        {"state": [0.25, 0.5], "prompt": PROMPT.encode()},
        {"observation.state": np.array([0.25, 0.5], ">f8"), "prompt": np.array(PROMPT)},
        {"observation": {"state": np.float16([0.25, 0.5])}, "prompt": np.array([PROMPT.encode()])},
        {"x": np.float32(0.25), b"y": 0.5, "prompt": PROMPT, "images": {"top": np.zeros((3, 8, 8), "uint8")}},
    ],
)
def test_request_forms_give_the_same_action(connect, client, agent, fields):
    assert (connect(client).infer_actions(fields)[0] == agent.instruct(PROMPT).act([0.25, 0.5])).all()


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        ("text", "binary msgpack"),
        (b"", "not valid msgpack"),
        (b"\xc1", "not valid msgpack"),
        (pack_request()[:-3], "not valid msgpack"),
        (b"\xdd\xff\xff\xff\xff", "not valid msgpack"),
        (b"\x91" * 5000, "not valid msgpack"),
        (msgpack.packb({1: 2}), "not valid msgpack"),
        (msgpack.packb([1]), "must be a map"),
        (pack_request(state=make_array_map(bytes(16), "|O", [2])), r"dtype '\|O'"),
        (pack_request(state=make_array_map(bytes(16), "f8,O", [1])), "dtype 'f8,O'"),
        (pack_request(state=make_array_map(bytes(6), "<f3", [2])), "dtype '<f3'"),
        (pack_request(state={b"__npgeneric__": True, b"dtype": "O", b"data": 1}), "dtype 'O'"),
        (pack_request(state=make_array_map(bytes(8), "<f4", [2**40, 2**40])), "but has 8"),
        (pack_request(state=make_array_map(bytes(8), "<f4", [-1])), "`shape`"),
        (pack_request(state=make_array_map(b"", "<f4", [0, 2**63])), "not valid msgpack"),
        (pack_request(state=np.float32([0, np.nan]), prompt=OTHER_PROMPT), "y is nan"),
        (pack_request(state=np.zeros(3), reset=True), "3 values"),
        (pack_request(state=msgpack.ExtType(1, b"x")), "not an array of numbers"),
        (pack_request(prompt=REFUSED_PROMPT), "Refused: .*\nNearest training instructions:\nPlease"),
        (pack_request(prompt=None), "--default-prompt"),
        (pack_request(prompt=7), "must be text"),
        (pack_request(prompt=b"\xff"), "not valid UTF-8"),
        (pack_request(prompt="go " * 400), "limit is 1000"),
        (pack_request(reset="yes"), "true or false"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_names_cause_and_keeps_the_episode(connect, client, agent, payload, cause):
    policy, actor = connect(client), agent.instruct(PROMPT)
    policy.infer_actions(REQUEST)
    with pytest.raises(ServerError, match=cause):
        policy.send_payload(payload)
    actor.act(REQUEST["state"])
    assert (policy.infer_actions(REQUEST)[0] == actor.act(REQUEST["state"])).all()


@settings(max_examples=50, derandomize=True, deadline=None)
@given(
    numpy_strategies.arrays(
        numpy_strategies.integer_dtypes() | numpy_strategies.floating_dtypes(),
        numpy_strategies.array_shapes(min_dims=0, min_side=0, max_side=3),
    ),
    st.integers(0, 100),
    st.integers(0, 255),
)
def test_codec_restores_arrays_and_raises_only_user_errors(array, index, byte):
    payload = bytearray(msgpack.packb({"x": array}, default=encode_numpy))
    np.testing.assert_array_equal(decode_message(bytes(payload))["x"], array, strict=True)
    payload[index % len(payload)] = byte
    try:
        assert isinstance(decode_message(bytes(payload)), dict)
    except t2da.UserError as error:
        assert "array" in str(error) or "message" in str(error)


def test_default_prompt_and_renamed_key_are_used(connect, serve, quick_run, agent):
    client = serve(
        quick_run(), playground=False, default_prompt=PROMPT, renames={"observation/qpos": "state"}
    )
    actions = connect(client).infer_actions({"observation/qpos": np.zeros(2)})
    assert (actions[0] == agent.instruct(PROMPT).act([0, 0])).all()
    with pytest.raises(t2da.RefusedInstruction):
        create_app(quick_run(), playground=False, default_prompt=REFUSED_PROMPT)


def test_reward_and_applied_action_reach_the_actor(connect, serve, quick_run):
    run = quick_run(preset="small")
    policy, actor = connect(serve(run, playground=False)), t2da.load(run).instruct(PROMPT)
    assert (policy.infer_actions(REQUEST)[0] == actor.act(REQUEST["state"])).all()
    with pytest.raises(ServerError, match="needs each step's reward"):
        policy.infer_actions(REQUEST)
    actions = policy.infer_actions(REQUEST | {"reward": np.float32(-3), "applied": np.ones(2)})
    assert (actions[0] == actor.act(REQUEST["state"], -3, applied=[1, 1])).all()


def test_internal_error_hides_traceback(connect, client, monkeypatch):
    monkeypatch.setattr(Actor, "act", lambda *_, **__: {}["a secret"])
    with pytest.raises(ServerError, match=r"^Internal server error. See the server's log.$"):
        connect(client).infer_actions(REQUEST)


def test_handshake_checks_token_and_origin_on_every_path(connect, serve, quick_run):
    client = serve(quick_run(), playground=False, access=Access(token=TOKEN))
    for path in ("", "/page/main.js"):  # over HTTP, these need no token
        for headers in ({}, {"Authorization": f"Api-Key {TOKEN}x"}):
            assert get_denial_status(connect, client, path=path, additional_headers=headers) == 401
    headers = {"Authorization": f"Api-Key {TOKEN}"}
    assert (
        get_denial_status(connect, client, additional_headers=headers, origin="http://other.example") == 403
    )
    assert connect(client, additional_headers=headers).infer_actions(REQUEST).shape == (1, 2)
    assert client.get("/healthz", headers=headers).text == "OK\n"


def test_large_message_closes_the_connection(connect, client):
    with pytest.raises(ConnectionClosedError, match="1009"):
        connect(client).send_payload(bytes(Limits().request_bytes + 1))


def test_host_and_size_are_checked_under_any_asgi_server(quick_run):
    """TestClient calls the app in this process, and opens no socket."""
    client = TestClient(create_app(quick_run(), playground=False, limits=Limits(request_bytes=100)))
    with pytest.raises(WebSocketDisconnect) as denial, client.websocket_connect("ws://other.example/"):
        pass
    assert denial.value.status_code == 400
    with client.websocket_connect("ws://localhost/") as websocket:
        websocket.receive_bytes()
        websocket.send_bytes(bytes(101))
        assert websocket.receive()["code"] == 1009


def test_both_protocols_share_the_episode_limit(connect, serve, quick_run):
    client = serve(quick_run(), playground=False, limits=Limits(episodes=2))
    first, second = connect(client), connect(client)
    first.infer_actions(REQUEST)
    assert client.post("/episodes", json={"instruction": PROMPT}).status_code == 201
    assert client.post("/episodes", json={"instruction": PROMPT}).status_code == 429
    assert get_denial_status(connect, client) == 429
    with pytest.raises(ServerError, match="Too many active episodes"):
        second.infer_actions(REQUEST)
    first.infer_actions(REQUEST | {"prompt": OTHER_PROMPT})  # it replaces its own episode
    first.websocket.close()
    wait_until(lambda: count_episodes(client) == 1)
    assert second.infer_actions(REQUEST).shape == (1, 2)


def test_idle_connection_stays_open_and_stalled_one_is_closed(connect, serve, quick_run, agent):
    client = serve(quick_run(), playground=False, limits=Limits(read_seconds=1, idle_seconds=0.1))
    policy = connect(client)
    policy.infer_actions(REQUEST | {"state": [-0.5, 0.5]})
    with socket.create_connection(("127.0.0.1", client.base_url.port), TIMEOUT_SECONDS) as stalled:
        stalled.sendall(HANDSHAKE)
        assert stalled.recv(12) == b"HTTP/1.1 101"
        stalled.sendall(b"\x82\xff")  # the start of a message
        assert b"ping timeout" in b"".join(iter(lambda: stalled.recv(4096), b""))
    assert count_episodes(client) == 0  # it expired, so the next request begins another
    assert (policy.infer_actions(REQUEST)[0] == agent.instruct(PROMPT).act(REQUEST["state"])).all()
