"""Run directories: isolation from test tasks, resuming, caching and settings."""

import errno
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import (
    SMOKE_SETTINGS,
    make_point_robot_dataset,
    make_random_dataset,
    merge_settings,
    read_agent_files,
)

import t2da
from t2da.data.episodes import Episodes
from t2da.data.tasks import Task
from t2da.files import lock_directory
from t2da.pipeline import train as train_module
from t2da.pipeline.holdout import hold_out_episodes
from t2da.pipeline.offline_evaluation import OfflineEvaluation
from t2da.pipeline.results import write_results
from t2da.pipeline.settings import parse_overrides, read_config, resolve_settings
from t2da.training import trainer
from t2da.training.checkpoint import compute_checksum
from t2da.training.loggers import read_metrics
from t2da.training.updaters import GradientUpdater, TrainingSettings

DATA = make_point_robot_dataset(tasks=4, episodes=4, splits=("train", "validation", "test"))


@pytest.fixture
def train(tmp_path, tiny_bert, empty_cache, monkeypatch):
    """Trains from an empty cache, unless told to keep it. Reports have their own tests, and take seconds."""
    monkeypatch.setattr(train_module, "write_results", lambda *_: None)

    def train_run(name, data=DATA, cached=False, **options):
        if not cached:
            empty_cache()
        t2da.train(
            data,
            tmp_path / name,
            **{"suite": "point-robot", "text_encoder": tiny_bert, "settings": SMOKE_SETTINGS} | options,
        )
        return tmp_path / name

    return train_run


@pytest.mark.parametrize("options", [{}, {"preset": "small"}, {"suite": None}], ids=str)
def test_test_and_validation_tasks_do_not_affect_agent(train, options):
    tasks = tuple(
        task
        if task.split == "train"
        else Task(task.name, task.split, ("go 90 up",), {"goal_x": 5, "goal_y": 5})
        for task in DATA.tasks
    )
    episodes = [
        episode
        if tasks[episode.task].split == "train"
        else replace(
            episode,
            observations=episode.observations * 9,
            actions=-episode.actions,
            rewards=episode.rewards + 50,
        )
        for episode in DATA.episodes
    ]
    other = replace(DATA, tasks=tasks, episodes=Episodes.concatenate_episodes(episodes[:-3]))
    options |= {"settings": merge_settings(SMOKE_SETTINGS, evaluation={"watched": 2})}
    files = [read_agent_files(train(name, data, **options)) for name, data in (("a", DATA), ("b", other))]
    for each in files:  # the verdict does cover the test tasks
        each["agent.json"] = json.loads(each["agent.json"]) | {"verdict": None}
    assert files[0] == files[1]


def test_seed_and_training_instructions_affect_agent(train):
    renamed = replace(DATA, tasks=(replace(DATA.tasks[0], captions=("go to (0.1, 0.2)",)), *DATA.tasks[1:]))
    runs = train("a"), train("b", seed=1, cached=True), train("c", renamed, cached=True)
    assert len({read_agent_files(run)["weights.safetensors"] for run in runs}) == 3


@pytest.mark.parametrize("policy", ["transformer", "diffuser"])
def test_interrupted_run_resumes_to_identical_weights(train, monkeypatch, policy):
    uninterrupted, update, calls, starts = train("a", policy=policy), GradientUpdater.update, [], 0

    def update_or_interrupt(self, step):
        calls.append(step)
        if len(calls) % 5 == 0:
            raise KeyboardInterrupt
        return update(self, step)

    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(GradientUpdater, "update", update_or_interrupt)
    for starts in range(1, 20):  # noqa: B007
        try:
            resumed = train("b", policy=policy)
            break
        except KeyboardInterrupt:
            continue
    assert starts > 3
    assert read_agent_files(resumed) == read_agent_files(uninterrupted)
    assert read_metrics(resumed) == read_metrics(uninterrupted)


def test_full_disk_loses_no_state(train, monkeypatch):
    uninterrupted, write = train("a"), Path.write_bytes

    def write_to_full_disk(path, content):
        if "policy" not in path.name:
            return write(path, content)
        write(path, content[:9])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "write_bytes", write_to_full_disk)
        train("b")
    assert read_agent_files(train("b")) == read_agent_files(uninterrupted)


def test_second_policy_reuses_cache_unless_source_changed(train, capsys, monkeypatch):
    train("a")
    capsys.readouterr()
    shared = train("b", policy="reflex", cached=True)
    trained = [line.split()[0] for line in capsys.readouterr().err.splitlines() if "━" in line]
    assert trained == ["policy"]
    assert read_agent_files(shared) == read_agent_files(train("c", policy="reflex"))
    monkeypatch.setattr("t2da.pipeline.stages.hash_source", lambda *_: "edited")
    train("d", policy="reflex", cached=True)
    assert "already trained" not in capsys.readouterr().err


def test_changed_inputs_on_existing_run_raise_named_error(train):
    before = read_agent_files(run := train("a"))
    mistakes = {
        r"policy.steps: was 3, now 4": {"settings": merge_settings(SMOKE_SETTINGS, policy={"steps": 4})},
        r"seed: was 0, now 1": {"seed": 1},
        r"policy: was transformer, now reflex": {"policy": "reflex"},
        r"training data: was": {"data": make_point_robot_dataset(tasks=4, episodes=4, seed=1)},
    }
    for message, options in mistakes.items():
        with pytest.raises(t2da.UserError, match=message):
            train("a", **options)
    with lock_directory(run), pytest.raises(t2da.UserError, match="Another process"):
        train("a")
    assert read_agent_files(run) == before
    (run / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(t2da.UserError, match="Upgrade"):
        train("a")


def test_directory_with_other_files_is_not_modified(train, tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "report.html").write_text("mine")
    with pytest.raises(t2da.UserError, match="not a run"):
        train("a")
    assert [file.read_text() for file in (tmp_path / "a").iterdir()] == ["mine"]


@pytest.mark.parametrize("policy", ["transformer", "diffuser"])
def test_paper_preset_trains_every_stage(train, policy):
    few = {stage: {"steps": 2, "batch": 4} for stage in ("world", "language", "policy")}
    data = make_point_robot_dataset(tasks=2, episodes=4)  # embedding each task takes a second
    run = train("a", data, preset="paper", policy=policy, settings=few | {"evaluation": {"watched": 0}})
    assert {stage: len(rows) for stage, rows in read_metrics(run).items()} == dict.fromkeys(few, 2)
    agent = t2da.load(run)
    assert agent.needs_rewards
    assert agent.metadata.policy_settings["layers"] == {"transformer": 3, "diffuser": 4}[policy]
    assert abs(agent.instruct("anything").act([0, 0])).max() <= 1


EDGE_CASES = {
    "episodes of 1, 2 and 5,000 steps": lambda: make_random_dataset([1, 2, 5000] * 4, [0, 1, 2] * 4),
    "one episode per task": lambda: make_random_dataset([30] * 12, list(range(12))),
    "a single step": lambda: make_random_dataset([1]),
    "two tasks, no rewards": lambda: make_random_dataset([5] * 4, [0, 0, 1, 1], rewards=False),
    "2,000 tasks": lambda: make_random_dataset([2] * 2000, list(range(2000))),
    "one instruction on two tasks": lambda: replace(
        make_random_dataset([5] * 2, [0, 1]), tasks=(Task("a", "train", ("go",)), Task("b", "train", ("go",)))
    ),
}


@pytest.mark.parametrize("name", EDGE_CASES)
@pytest.mark.parametrize("policy", ["transformer", "diffuser"])
def test_edge_case_data_gives_report_and_valid_action(train, monkeypatch, name, policy):
    if policy == "transformer":
        monkeypatch.setattr(train_module, "write_results", write_results)
    else:
        evaluation = OfflineEvaluation({"outcome": "unchecked", "reason": ""}, {})
        monkeypatch.setattr(train_module, "evaluate_offline", lambda *_: evaluation)
    data = EDGE_CASES[name]()
    agent = t2da.load(train("a", data, suite=None, policy=policy))
    action = agent.instruct(data.tasks[0].instruction, force=True).act([0, 0])
    assert data.episodes.actions.min() <= action <= data.episodes.actions.max()
    assert np.isfinite(agent.embed([task.instruction for task in data.tasks[:5]], force=True)).all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"policy.learning_rat": 1}, "Did you mean 'policy.learning_rate'"),
        ({"wrld.steps": 1}, "Did you mean 'world'"),
        ({"diffuser.guidence": 1}, "Did you mean 'diffuser.guidance'"),
        ({"world.steps": "many"}, "world.steps=many"),
        ({"world.heads": 5}, "multiple of heads"),
        ({"steps": 5}, "needs its stage"),
    ],
)
def test_mistyped_setting_suggests_nearest_name(overrides, message):
    with pytest.raises(t2da.UserError, match=message):
        resolve_settings(overrides=[parse_overrides(overrides)])


def test_config_path_expands_home_directory(train, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "c.toml").write_text("[world]\nsteeps = 7")
    with pytest.raises(t2da.UserError, match="steeps"):
        train("run", config="~/c.toml")


@pytest.mark.parametrize("preset", ["fast", "small", "paper"])
def test_full_tuning_has_no_weight_decay_by_default(preset):
    def get_language(**more):
        return resolve_settings(preset, overrides=[{"language": {"tuning": "full", **more}}]).language

    assert (get_language().weight_decay, get_language(weight_decay=0.5).weight_decay) == (0, 0.5)
    assert get_language().learning_rate < 1e-3


def test_later_overrides_win_and_paper_presets_have_no_additions(tmp_path):
    (tmp_path / "c.toml").write_text(
        "\ufeff[World]\r\nsteps = 7\r\nlearning-rate = 0.5\r\n", encoding="utf-8"
    )
    world = resolve_settings(
        overrides=[read_config(tmp_path / "c.toml"), parse_overrides({"world.steps": "9"})]
    ).world
    assert (world.steps, world.learning_rate) == (9, 0.5)
    for preset in ("small", "paper"):
        settings = resolve_settings(preset)
        language = settings.language
        assert not (language.quantities or language.suite_captions or language.rewordings or language.refusal)
        assert (settings.improve.enabled, settings.policy.condition) == (False, "return")


def test_run_finished_by_other_version_is_not_retrained(train, monkeypatch, capsys):
    before = read_agent_files(run := train("a"))  # it has neither results nor a report
    monkeypatch.setattr(train_module, "hash_source", lambda *_: "newer")
    monkeypatch.setattr(train_module, "train_stages", None)
    assert read_agent_files(train("a")) == before
    assert "left as it is" in capsys.readouterr().err
    assert not (run / "results.json").exists()


@pytest.mark.parametrize("suite", ["point-robot", None])
def test_finished_agent_is_kept_when_stages_give_other_weights(train, monkeypatch, suite):
    before = read_agent_files(run := train("a", suite=suite))
    shutil.rmtree(run / "stages")
    monkeypatch.setattr(TrainingSettings, "compute_learning_rate", lambda *_: 0.1)  # as a GPU's rounding may
    train("a", suite=suite, settings=merge_settings(SMOKE_SETTINGS, evaluation={"watched": 1}))
    assert read_agent_files(run) == before


def test_corrupt_agent_is_written_again_and_its_files_are_kept(train):
    before = read_agent_files(run := train("a"))
    for name, content in before.items():
        (run / "agent" / name).write_bytes(content[:50])
        assert read_agent_files(train("a", cached=True)) == before
        assert content[:50] in [file.read_bytes() for file in run.glob(f"corrupt-agent-*/{name}")]


def test_agent_of_newer_format_is_not_replaced(train):
    run = train("a")
    (run / "agent/agent.json").write_text('{"format": 99}')
    before = read_agent_files(run)
    with pytest.raises(t2da.UserError, match="Upgrade"):
        train("a", cached=True)
    assert read_agent_files(run) == before


def test_only_delivered_agent_depends_on_held_out_episodes(train, monkeypatch):
    data, policies = make_point_robot_dataset(tasks=12, episodes=5), []
    held_out = hold_out_episodes(data)

    def record_policies(result, *_):
        agents = result.checked.agent, result.agent
        policies.append([compute_checksum(agent.inference_model.policy.state_dict()) for agent in agents])
        assert result.agent.metadata.instructions == tuple(task.instruction for task in data.tasks[:12])
        return OfflineEvaluation({"outcome": "unchecked", "reason": ""}, {})

    def reverse_actions(mask):  # which leaves the normalizer unchanged
        episodes = [
            replace(episode, actions=episode.actions[::-1]) if is_selected else episode
            for episode, is_selected in zip(data.episodes, mask, strict=True)
        ]
        return replace(data, episodes=Episodes.concatenate_episodes(episodes))

    monkeypatch.setattr(train_module, "evaluate_offline", record_policies)
    variants = data, reverse_actions(held_out.known_mask), reverse_actions(held_out.mask)
    for name, variant in zip("abc", variants, strict=True):
        train(name, variant, suite=None, policy="reflex")
    checked, delivered = zip(*policies, strict=True)
    assert checked[0] == checked[1]
    assert len(set(delivered)) == 3


def test_cache_key_covers_validation_tasks(train):
    far = tuple(
        replace(t, params={"goal_x": 50, "goal_y": 0}) if t.split == "validation" else t for t in DATA.tasks
    )
    settings = merge_settings(SMOKE_SETTINGS, evaluation={"watched": 2})
    runs = train("a", settings=settings), train("b", replace(DATA, tasks=far), cached=True, settings=settings)
    near_return, far_return = (read_metrics(run)["policy"][-1]["validation_return"] for run in runs)
    assert far_return < -900 < near_return
