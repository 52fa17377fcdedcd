import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance
from starlette.exceptions import HTTPException
from support import SMOKE_SETTINGS, make_point_robot_dataset

import t2da
from t2da.agent import Actor
from t2da.schema import build_settings
from t2da.serve import Limits, create_app
from t2da.serve.episode_store import EpisodeStore

JSON_HEADERS = {"Content-Type": "application/json"}
ZERO_STEP = {"observation": [0, 0]}


def format_instruction(x, y):
    return f"Please navigate to the goal position of ({x:.2f}, {y:.2f})"


def start_episode(client, instruction=None, **fields):
    response = client.post(
        "/episodes", json={"instruction": instruction or format_instruction(0.3, -0.4), **fields}
    )
    assert response.status_code == 201, response.text
    return f"/episodes/{response.json()['episode']}"


def post_step(client, episode, observation, **fields):
    response = client.post(f"{episode}/act", json={"observation": observation, **fields})
    assert response.status_code == 200, response.text
    return response.json()["action"]


def test_served_baseline_keeps_memory_across_episodes(serve, tmp_path):
    settings = {
        "policy": {"steps": 20, "gathering": 0},
        "evaluation": SMOKE_SETTINGS["evaluation"] | {"report": False},
    }
    agent = t2da.train(
        make_point_robot_dataset(2, 3), tmp_path, suite="point-robot", policy="unicorn", settings=settings
    )
    client, actor = serve(tmp_path, playground=False), agent.instruct("go")
    episode = start_episode(client, "go")
    first = post_step(client, episode, [0, 0])
    assert client.post(f"{episode}/finish", json={"observation": [0.1, 0], "reward": -1}).status_code == 204
    client.post(f"{episode}/reset")
    actor.act([0, 0])
    actor.finish([0.1, 0], -1)
    actor.reset()
    assert first != post_step(client, episode, [0, 0]) == actor.act([0, 0]).tolist()


def test_served_episode_matches_local_actor(client, quick_run):
    episode, actor = start_episode(client), t2da.load(quick_run()).instruct(format_instruction(0.3, -0.4))

    def matches_actor(observation, **fields):
        return post_step(client, episode, observation, **fields) == actor.act(observation, **fields).tolist()

    assert (
        matches_actor([0, 0])
        and matches_actor({"y": -0.1, "x": 0.1})
        and matches_actor([0.2, -0.1], applied=[1, 0])
    )

    refused = client.put(f"{episode}/instruction", json={"instruction": format_instruction(30, 0)})
    assert refused.status_code == 422 and refused.json()["refusal"] in refused.json()["detail"]
    assert len(refused.json()["nearest"]) == 3 and matches_actor([0.25, -0.2])

    assert (
        client.put(f"{episode}/instruction", json={"instruction": format_instruction(-0.5, 0.5)}).status_code
        == 204
    )
    actor.instruct(format_instruction(-0.5, 0.5))
    assert matches_actor([0.3, -0.3])

    assert client.post(f"{episode}/reset").status_code == 204
    actor.reset()
    assert matches_actor([0, 0])

    flags = [client.post(f"{episode}/act", json={"observation": [x, 0]}).json()["outside"] for x in (0, 50)]
    assert flags == [False, True]
    assert [client.delete(episode).status_code for _ in range(2)] == [204, 404]


def test_agent_route_returns_metadata(client):
    metadata = client.get("/agent").json()
    assert (metadata["observations"], metadata["actions"], metadata["period"]) == (
        ["x", "y"],
        ["dx", "dy"],
        0.1,
    )
    assert (metadata["policy"], metadata["needs_rewards"], metadata["action_high"]) == (
        "transformer",
        False,
        [1, 1],
    )
    assert metadata["limits"] == Limits().model_dump()


def test_interpretation_is_returned_before_any_step(client, quick_run):
    body = {"instruction": format_instruction(0.3, -0.4)}
    expected = t2da.load(quick_run()).interpret(body["instruction"])
    episode_count = client.get("/health").json()["episodes"]
    actual = client.post("/interpret", json=body).json()
    assert actual == {key: getattr(expected, key) for key in ("instruction", "values", "nearest")}
    assert list(actual["values"].values()) == pytest.approx([0.3, -0.4])
    assert client.get("/health").json()["episodes"] <= episode_count
    started = client.post("/episodes", json=body).json()
    assert (started["interpretation"], started["refusal"]) == (actual, None)

    body = {"instruction": format_instruction(30, 0)}
    refused = client.post("/interpret", json=body)
    assert (refused.status_code, refused.json()) == (422, client.post("/episodes", json=body).json())
    assert (
        client.post("/episodes", json=body | {"force": True}).json()["refusal"] == refused.json()["refusal"]
    )


def test_default_episode_limit_bounds_memory(quick_run, monkeypatch):
    run = quick_run("transformer", "small")
    episode_bytes = 8 * t2da.load(run).inference_model.spec.memory_size
    monkeypatch.setattr("t2da.serve.app.DEFAULT_EPISODE_MEMORY_BYTES", 3 * episode_bytes)
    for overrides, expected in (({}, 3), ({"steps": "9"}, 3), ({"episodes": "50"}, 50)):
        app = create_app(run, limits=build_settings(Limits, "limit", overrides), playground=False)
        assert app.state.limits.episodes == expected


def test_refused_instruction_requires_force(client):
    assert client.post("/episodes", json={"instruction": format_instruction(30, 0)}).json()["refusal"]
    assert len(post_step(client, start_episode(client, format_instruction(30, 0), force=True), [0, 0])) == 2


def test_reward_conditioned_agent_receives_rewards(serve, quick_run):
    run = quick_run("transformer", "small")
    client, actor = serve(run, playground=False), t2da.load(run).instruct(format_instruction(0.3, -0.4))
    episode = start_episode(client)
    assert post_step(client, episode, [0, 0]) == actor.act([0, 0]).tolist()
    assert "reward" in client.post(f"{episode}/act", json=ZERO_STEP).json()["detail"]
    assert post_step(client, episode, [0.1, 0], reward=-3) == actor.act([0.1, 0], -3).tolist()
    assert client.get("/").status_code == 404


@pytest.mark.parametrize("policy", ["transformer", "diffuser"])  # one has a history, the other noise
def test_concurrent_clients_match_local_actors(serve, quick_run, policy):
    client, agent = serve(quick_run(policy), playground=False), t2da.load(quick_run(policy))
    instructions = [
        format_instruction(*goal) for goal in np.random.default_rng(0).uniform(-0.6, 0.6, (32, 2))
    ]
    barrier = threading.Barrier(32, timeout=120)

    def run_episode(select_action):
        position, actions = np.zeros(2), []
        for _ in range(10):
            actions.append(select_action(position.tolist()))
            position += 0.1 * np.array(actions[-1])
        return actions

    def run_remotely(seed):
        barrier.wait()
        episode = start_episode(client, instructions[seed], seed=seed, force=True)
        barrier.wait()
        return run_episode(lambda position: post_step(client, episode, position))

    def run_locally(seed):
        actor = agent.instruct(instructions[seed], seed, force=True)
        return run_episode(lambda position: actor.act(position).tolist())

    with ThreadPoolExecutor(32) as pool:
        remote_actions = list(pool.map(run_remotely, range(32)))
    assert remote_actions == [run_locally(seed) for seed in range(32)]
    assert len({str(actions) for actions in remote_actions}) == 32


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('{"observation": [0, 0, 0]}', "shape (3,); expected (2,): x, y"),
        ('{"observation": [0, NaN]}', "y is nan"),
        ('{"observation": [-Infinity, 0]}', "x is -inf"),
        ('{"observation": [1e300, 0]}', "not a finite float32"),
        ('{"observation": [0, null]}', "observation.1: Input should be a valid number"),
        ('{"observation": [0, "1"]}', "observation.1: Input should be a valid number"),
        ('{"observation": {"x": 0}}', "lacks y"),
        ('{"observation": {"x": ["1"], "y": 0}}', "must be numeric"),
        ('{"observation": {"x": null, "y": 0}}', "x is nan"),
        pytest.param('{"observation": ' + '{"x": ' * 100 + "0" + "}" * 101, "nesting", id="nested"),
        ('{"observation": {"x": [], "y": 0}}', "0 values"),
        ('{"observation": {"\\ud800": 0}}', "lacks x, y"),
        ('{"observation": [0, 0], "reward": NaN}', "reward is nan"),
        ('{"observation": [0, 0], "applied": [0]}', "applied action has shape"),
        ('{"observation": [0, 0], "rewards": 1}', "rewards: Extra inputs"),
        ("{}", "observation: Field required"),
        ("", "body: Field required"),
        ('{"observation": [0,', "not valid JSON"),
        pytest.param("[" * 100_000, "parsing the body", id="deep"),
    ],
)
def test_invalid_step_names_cause_and_keeps_state(client, body, cause):
    episode, reference = start_episode(client), start_episode(client)
    response = client.post(f"{episode}/act", content=body, headers=JSON_HEADERS)
    assert response.status_code in (400, 422) and cause in response.json()["detail"]
    assert post_step(client, episode, [0, 0]) == post_step(client, reference, [0, 0])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"instruction": ""}, "empty"),
        ({"instruction": "go " * 400}, "1000 characters"),
        ({"instruction": "\ud800"}, "unicode"),
        ({"instruction": ["go"]}, "string"),
        ({"instruction": "go", "seed": -1}, "seed"),
    ],
)
def test_invalid_start_names_cause(client, body, cause):
    response = client.post("/episodes", content=json.dumps(body), headers=JSON_HEADERS)
    assert response.status_code == 422 and cause in response.json()["detail"]


def test_unknown_episode_and_form_body_are_reported(client):
    unknown = client.post("/episodes/nobody/act", json=ZERO_STEP)
    assert unknown.status_code == 404 and "Unknown episode" in unknown.json()["detail"]
    assert "Content-Type" in client.post("/episodes", data={"instruction": "go"}).json()["detail"]


def test_internal_error_hides_traceback(serve, quick_run, monkeypatch):
    client = serve(quick_run(), playground=False)
    monkeypatch.setattr(Actor, "act", lambda *_, **__: {}["a secret"])
    response = client.post(f"{start_episode(client)}/act", json=ZERO_STEP)
    assert (response.status_code, response.json()) == (
        500,
        {"detail": "Internal server error. See the server's log."},
    )


def test_episode_limit_rejects_new_and_keeps_active_episodes(serve, quick_run):
    client = serve(quick_run(), playground=False, limits=Limits(episodes=2))
    first, second = start_episode(client), start_episode(client)
    full = client.post("/episodes", json={"instruction": format_instruction(0, 0)})
    assert full.status_code == 429 and "limit is 2" in full.json()["detail"] and full.headers["Retry-After"]
    assert post_step(client, first, [0, 0]) == post_step(client, second, [0, 0])
    client.delete(first)
    start_episode(client)


def test_slow_step_blocks_only_other_steps(serve, quick_run, monkeypatch):
    client = serve(quick_run(), playground=False, limits=Limits(steps=1))
    entered, released = threading.Event(), threading.Event()
    monkeypatch.setattr(Actor, "act", lambda *_, **__: (entered.set(), released.wait(120), np.zeros(2))[-1])
    episode = start_episode(client)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(post_step, client, episode, [0, 0])
        try:
            assert entered.wait(120)
            assert client.post(f"{episode}/act", json=ZERO_STEP).status_code == 409
            assert client.post(f"{start_episode(client)}/act", json=ZERO_STEP).status_code == 429
            assert client.get("/health").json() == {"status": "ok", "episodes": 2, "rollouts": 0}
        finally:
            released.set()
        assert slow.result() == [0, 0]


def test_only_idle_episodes_expire():
    now = 0
    episodes = EpisodeStore(Limits(episodes=100, idle_seconds=50), clock=lambda: now)
    used, abandoned = episodes.add_actor("used"), episodes.add_actor("abandoned")
    for _ in range(10_000):
        now += 1
        episodes.add_actor("abandoned")
        with episodes.acquire_actor(used) as actor:
            assert actor == "used"
    assert len(episodes) == 51
    with pytest.raises(HTTPException, match="expired after 50 s"):
        episodes.pop_actor(abandoned)


@pytest.mark.parametrize("example_count", [4, pytest.param(40, marks=pytest.mark.slow)])
def test_schemathesis_finds_no_500(client, example_count):
    """Random ids, instructions and sizes fail validation, so each case is also sent with valid ones."""
    schema = schemathesis.openapi.from_dict(client.get("/openapi.json").json())
    checks = [not_a_server_error, status_code_conformance, response_schema_conformance]
    episode, statuses = start_episode(client).rpartition("/")[2], {}
    valid_fields = ZERO_STEP | {"instruction": format_instruction(0.3, -0.4)}

    def send_case(case):
        response = case.call_and_validate(base_url=str(client.base_url), checks=checks)
        statuses.setdefault(case.operation.label, set()).add(response.status_code)

    def send_random_and_valid(case):
        send_case(case)
        if "{episode}" in case.path:
            case.path_parameters = {"episode": episode}
        if isinstance(case.body, dict):
            case.body = {key: valid_fields.get(key, value) for key, value in case.body.items()}
        send_case(case)

    fuzz_settings = settings(
        max_examples=example_count, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
    )
    for operation in (result.ok() for result in schema.get_all_operations()):
        for mode in GenerationMode if operation.body else [GenerationMode.POSITIVE]:
            fuzz_settings(given(operation.as_strategy(generation_mode=mode))(send_random_and_valid))()
    assert len(statuses) == 13 and all(min(codes) < 300 for codes in statuses.values()), statuses
