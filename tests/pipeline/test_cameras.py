"""Runs on data with cameras."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import shape_world
from support import SMOKE_SETTINGS, make_random_dataset, merge_settings, read_agent_files, write_tiny_backbone

import t2da
from t2da.errors import UserError
from t2da.pipeline import distillation
from t2da.pipeline.data_defaults import MAX_STEPS, get_data_defaults
from t2da.pipeline.settings import resolve_settings
from t2da.training.loggers import read_metrics

SIZE = 16
SETTINGS = merge_settings(
    SMOKE_SETTINGS,
    policy={"batch": 4, "chunk": 4, "image_width": 8},
    language={"refusal": False, "rewordings": False},
    evaluation={"report": False},
)
TARGETS = shape_world.COMBINATIONS["train"][:2]
INSTRUCTION = shape_world.write_instruction(TARGETS[0])


@pytest.fixture(scope="module")
def dataset():
    return shape_world.make_dataset(6, targets=TARGETS, size=SIZE)


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_bert, dataset):
    out = tmp_path_factory.mktemp("cameras")
    t2da.train(dataset, out, text_encoder=tiny_bert, settings=SETTINGS)
    return out


def make_frames(count, size=SIZE):
    return np.random.default_rng(0).integers(0, 256, (count, size, size, 3), np.uint8)


def test_saved_agent_executes_half_of_each_chunk(run):
    agent, frames = t2da.load(run), make_frames(6, size=40)
    assert (agent.chunk_size, agent.replan_interval) == (4, 2)
    actor, planner = agent.instruct(INSTRUCTION), agent.instruct(INSTRUCTION)
    actions = [actor.act({"camera": frame}) for frame in frames]
    chunks = np.stack([planner.predict_chunk({"camera": frame}) for frame in frames[::2]])
    np.testing.assert_array_equal(actions, chunks[:, :2].reshape(6, 2))
    assert not np.array_equal(chunks[0], chunks[1])


def test_offline_checks_swap_frames_and_fit_no_model(run):
    trust = json.loads((run / "results.json").read_text())["trust"]
    actions = trust["groups"]["known"]["actions"]
    assert "cameras" in trust["no_estimate"] and trust["outcome"] == "flagged"  # it trained for three steps
    assert actions["explained"] < 0.1 and "swapped_frames_explained" in actions


def test_repeated_run_keeps_its_agent(run, dataset, tiny_bert):
    files = read_agent_files(run)
    t2da.train(dataset, run, text_encoder=tiny_bert, settings=SETTINGS)
    assert read_agent_files(run) == files


@pytest.mark.parametrize("policy", ["dt", "baku", "dd"])
def test_baseline_refuses_cameras_by_name(policy, dataset, tmp_path):
    with pytest.raises(UserError, match=f"{policy} does not support the image feature 'camera'"):
        t2da.train(dataset, tmp_path, policy=policy)


def test_fine_tuning_distills_on_the_new_frames(run, tmp_path, monkeypatch):
    monkeypatch.setattr(distillation, "CAMERA_STEP_COUNT", 40)
    monkeypatch.setattr(distillation, "CAMERA_BATCH_SIZE", 4)
    data, settings = shape_world.make_dataset(2, targets=TARGETS[:1], size=SIZE), {"policy.steps": 2}
    agent = t2da.train(data, tmp_path, initial_agent=run, settings=settings | {"evaluation.report": False})
    assert len(agent.metadata.instructions) == 2 and agent.chunk_size == 4
    assert "distillation" in read_metrics(tmp_path)["policy"][0]


def test_fine_tuning_refuses_frames_of_another_size(run, tmp_path):
    data = shape_world.make_dataset(1, targets=TARGETS, size=24)
    with pytest.raises(UserError, match=r"'camera' has the size \(24, 24\).*image_size=16"):
        t2da.train(data, tmp_path, initial_agent=run)


def test_agent_loads_without_its_pretrained_backbone(tmp_path, tiny_bert):
    backbone = write_tiny_backbone(tmp_path / "backbone", "dinov2")
    settings = merge_settings(SETTINGS, policy={"image_encoder": str(backbone)})
    data, frame = shape_world.make_dataset(1, targets=TARGETS, size=SIZE), make_frames(1)[0]
    trained = t2da.train(data, tmp_path / "run", text_encoder=tiny_bert, settings=settings)
    shutil.rmtree(backbone)
    agent = t2da.load(tmp_path / "run")
    assert agent.metadata.image_backbone.name == str(backbone)
    single = trained.instruct(INSTRUCTION).act({"camera": frame})
    batched = agent.instruct([INSTRUCTION] * 2).act({"camera": [frame] * 2})
    np.testing.assert_allclose(batched, [single] * 2, atol=1e-5)


def test_defaults_follow_the_data_and_yield_to_the_user(dataset):
    def resolve_policy(data, **overrides):
        return resolve_settings(
            overrides=[{"policy": overrides}], data_defaults=get_data_defaults(data, "fast")
        ).policy

    longer = replace(dataset, episodes=replace(dataset.episodes, lengths=np.full(10**5, 80)))
    small, large = resolve_policy(dataset), resolve_policy(longer)
    assert small.steps < large.steps <= 2 * MAX_STEPS and small.chunk < large.chunk
    assert (small.context, small.loss) == (1, "absolute") and resolve_policy(longer, steps=7).steps == 7
    assert resolve_policy(make_random_dataset([5])) == resolve_settings().policy
