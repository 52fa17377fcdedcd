"""Each ablation leaves out, or joins, what the paper says that it does."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import POINT_ROBOT, SMOKE_SETTINGS, make_point_robot_dataset, merge_settings, read_agent_files

import t2da
from t2da.files import read_json
from t2da.instructions.number_parser import spell_digits
from t2da.language.alignment import Alignment
from t2da.pipeline.settings import parse_overrides, resolve_settings
from t2da.training import trainer
from t2da.training.checkpoint import read_tensors
from t2da.training.loggers import read_metrics
from t2da.training.updaters import MultiOptimizerUpdater

DATA = make_point_robot_dataset(tasks=6, episodes=4)
INSTRUCTIONS = [task.instruction for task in DATA.tasks[:6]]
SETTINGS = merge_settings(SMOKE_SETTINGS, language={"suite_captions": 0}, evaluation={"report": False})


@pytest.fixture
def train(tmp_path, tiny_bert, empty_cache):
    def train_run(name, data=DATA, suite="point-robot", **stages):
        empty_cache()
        options = {
            "preset": "small",
            "text_encoder": tiny_bert,
            "settings": merge_settings(SETTINGS, **stages),
        }
        t2da.train(data, tmp_path / name, suite=suite, **options)
        return tmp_path / name

    return train_run


def read_stage_weights(run, stage, pattern):
    weights = read_tensors(run / "stages" / f"{stage}.safetensors")[0]
    return torch.cat([weights[name].flatten() for name in sorted(weights) if pattern in name])


def test_without_text_no_text_model_is_loaded(train):
    run = train("a", language={"enabled": False}, evaluation={"report": True})
    assert list(read_metrics(run)) == ["policy"]
    agent = t2da.load(run)
    assert agent.instruction_processor.encoder is None
    actions = agent.instruct(INSTRUCTIONS).act(np.zeros((6, 2)))
    np.testing.assert_allclose(actions, actions[:1].repeat(6, 0), atol=1e-6)
    assert "Embeddings" not in (run / "report.html").read_text()


def test_without_text_or_environment_agent_is_unchecked(train):
    run = train("a", suite=None, language={"enabled": False}, evaluation={"report": True})
    assert read_json(run / "results.json")["trust"]["outcome"] == "unchecked"


def test_without_alignment_embeddings_are_standardized_pretrained_ones(train):
    run = train("a", language={"align": False})
    assert list(read_metrics(run)) == ["policy"]
    pretrained = load_file(run / "embeddings.safetensors")
    assert list(pretrained) == ["text_before"]
    agent = t2da.load(run)
    pooled = agent.instruction_processor.encoder.backbone.embed_pretrained(
        [spell_digits(text) for text in INSTRUCTIONS]
    ).numpy()
    centered = pooled - pooled.mean(0)
    np.testing.assert_allclose(agent.embed(INSTRUCTIONS), centered / np.sqrt((centered**2).mean()), atol=1e-3)


def test_without_world_model_contrastive_loss_trains_trajectory_encoder(train):
    short, long = (train(str(n), world={"enabled": False}, language={"steps": n}) for n in (1, 3))
    assert set(read_metrics(long)["joint"][-1]) == {"step", "contrastive", "loss"}
    for pattern, changes in {
        "world/weights/encoder": True,
        "lora": True,
        "world/weights/reward": False,
    }.items():
        assert (
            read_stage_weights(short, "joint", pattern).equal(read_stage_weights(long, "joint", pattern))
            != changes
        )


@pytest.mark.parametrize(("stages", "reaches_text"), [("ab", False), ("abc", True)])
def test_joint_training_sums_losses_and_only_abc_trains_text_encoder(
    train, monkeypatch, stages, reaches_text
):
    loss = Alignment.compute_loss
    monkeypatch.setattr(Alignment, "compute_loss", lambda *inputs: 0 * loss(*inputs))
    run = train("a", joint={"stages": stages})
    metrics = read_metrics(run)
    last = metrics["joint"][-1]
    assert list(metrics) == ["joint"] + ["policy"] * (stages == "ab")
    assert last["loss"] == pytest.approx(last["world"] + last.get("policy", 0))
    assert read_stage_weights(run, "joint", "lora_B").any() == reaches_text  # it starts at zero


def test_joint_training_resumes_exactly(train, monkeypatch):
    uninterrupted, update = train("a", joint={"stages": "abc"}), MultiOptimizerUpdater.update
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            MultiOptimizerUpdater, "update", lambda self, step: update(self, step) if step < 2 else 1 / 0
        )
        train("b", joint={"stages": "abc"})
    assert read_agent_files(train("b", joint={"stages": "abc"})) == read_agent_files(uninterrupted)


def test_instruction_style_applies_to_training_and_evaluation(train):
    run = train("a", language={"caption_style": "noisy"}, evaluation={"fresh": 2, "rephrased": 0})
    results = read_json(run / "results.json")
    scored = [results["scores"], results["fresh"], t2da.evaluate(run, split="validation", episodes=1)]
    instructions = [row["instruction"] for scores in scored for row in scores["tasks"]]
    assert all(text.startswith("Um, ") for text in (*t2da.load(run).metadata.instructions, *instructions))
    with pytest.raises(t2da.UserError, match="needs a suite"):
        train("b", suite=None, language={"caption_style": "noisy"})


def test_ablation_disables_dependent_settings_and_rejects_conflicts():
    settings = resolve_settings(
        "fast", simulator=POINT_ROBOT, overrides=[parse_overrides({"language.align": "false"})]
    )
    assert not (settings.language.quantities or settings.language.refusal or settings.world.enabled)
    with pytest.raises(t2da.UserError, match=r"joint.stages=ab cannot be used with language.enabled=false"):
        resolve_settings(overrides=[parse_overrides({"language.enabled": "false", "joint.stages": "ab"})])
