"""The camera encoders and action chunks of the three T2DA policies."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import SYNCHRONIZING_OPS, make_buffer, make_random_dataset, write_tiny_backbone

from t2da.agent.inference_model import InferenceModel
from t2da.agent.torch_backend import TorchBackend
from t2da.data import device_frames
from t2da.data.frame_cache import store_frames
from t2da.errors import UserError
from t2da.pipeline.policy_training import build_policy
from t2da.policies import find_policy
from t2da.policies.base import Step
from t2da.policies.components import ContinuousHead, HeadSettings
from t2da.policies.dataset import PolicyDataset, TaskEmbeddings
from t2da.policies.image_backbone import ImageBackbone
from t2da.policies.image_encoder import shift_frames
from t2da.runtime import Actor
from t2da.schema import build_settings
from t2da.training.trainer import Trainer

CAMERAS = {"top": (18, 23), "wrist": (9, 7)}
POLICIES = ["transformer", "diffuser", "reflex"]


def make_dataset(state_size=2, cameras=CAMERAS):
    data, rng = make_random_dataset([6, 3, 5], [0, 0, 1], state_size, actions=2), np.random.default_rng(1)
    row_count = len(data.episodes.observations)
    frames = {
        key: store_frames(rng.integers(0, 256, (row_count, *size, 3), np.uint8))
        for key, size in cameras.items()
    }
    signals = replace(data.signals, images=tuple(cameras.items()))
    return replace(data, episodes=replace(data.episodes, frames=frames), signals=signals)


def make_policy(name, data, **settings):
    """With random weights in place of those that start at zero."""
    buffer, policy_class = make_buffer(data), find_policy(name)
    embeddings = TaskEmbeddings(torch.eye(2), torch.arange(2), word_count=2)
    dataset = PolicyDataset(buffer, embeddings, torch.zeros(buffer.step_count))
    defaults = {"width": 8, "image_width": 8, "batch": 4, "chunk": 3, "condition": "rank"}
    defaults |= {"transformer": {"context": 1}, "diffuser": {"levels": 2}, "reflex": {}}[name]
    policy = build_policy(policy_class, policy_class.Settings(**defaults | settings), dataset, Trainer())
    generator = torch.Generator().manual_seed(0)
    for weight in policy.parameters():
        if weight.requires_grad and not weight.any():
            weight.data.normal_(std=0.2, generator=generator)
    return policy.eval(), dataset


def make_actor(policy, dataset, data, batch_size=None):
    metadata = SimpleNamespace(condition_start=0.0, condition_per_reward=0.0, signals=data.signals)
    model = InferenceModel(metadata, dataset.buffer.normalizer, policy)
    embeddings = np.float32([[1, 0]] * batch_size if batch_size else [1, 0])
    return Actor(TorchBackend(model, batch_size or 1), None, embeddings, 0)


def get_observation(data, row):
    frames = {key: camera.gather_frames(row) for key, camera in data.episodes.frames.items()}
    return dict(zip(data.signals.observations, data.episodes.observations[row], strict=True)) | frames


def test_shift_is_a_crop_of_the_edge_padded_frame():
    frames = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (200, 5, 7, 3), np.uint8))
    with Trainer().fork_rng("shift"):
        shifted = shift_frames(frames, 2).numpy()
    padded = np.pad(frames.numpy(), ((0, 0), (2, 2), (2, 2), (0, 0)), "edge")
    crops = np.lib.stride_tricks.sliding_window_view(padded, (5, 7, 3), (1, 2, 3))[:, :, :, 0]
    matches = (crops == shifted[:, None, None]).all((3, 4, 5))
    assert (matches.sum((1, 2)) == 1).all() and matches.any(0).all()


def test_chunks_are_the_next_actions_and_are_masked_past_the_episode():
    buffer = make_buffer(make_dataset(cameras={}))
    actions, mask = buffer.get_batch(torch.tensor([4]), context=2, chunk=3).get_action_chunks(3)
    normalized = buffer.normalizer.normalize_actions(buffer.actions)
    torch.testing.assert_close(actions[0], normalized[torch.tensor([[3, 4, 5], [4, 5, 5]])])
    assert mask[0].tolist() == [[True] * 3, [True, True, False]]


@pytest.mark.parametrize("capacity", [0, 1 << 20], ids=["from the cache", "on the device"])
def test_batch_has_the_frames_of_its_steps(capacity, monkeypatch):
    monkeypatch.setattr(device_frames, "get_frame_capacity", lambda device: capacity)
    monkeypatch.setattr(device_frames, "UPLOAD_ROWS", 5)
    data = make_dataset()
    batch = (
        make_buffer(data).select_episodes(torch.tensor([False, True, True])).get_batch(torch.tensor([5]), 2)
    )
    np.testing.assert_array_equal(
        batch.gather_frames("top")[0], data.episodes[2].frames["top"].gather_frames([1, 2])
    )


@pytest.mark.parametrize("state_size", [0, 2])
@pytest.mark.parametrize("name", POLICIES)
def test_loss_trains_every_camera_weight(name, state_size):
    policy, dataset = make_policy(name, make_dataset(state_size))
    with Trainer().fork_rng("loss"):
        policy.train()(policy.sample_batch(dataset))["loss"].backward()
    assert all(weight.grad.any() for weight in policy.cameras.parameters())


@pytest.mark.parametrize("cameras", [CAMERAS, {}], ids=["cameras", "state"])
@pytest.mark.parametrize("name", POLICIES)
def test_skipping_the_policy_within_a_chunk_changes_no_action(name, cameras, monkeypatch):
    data = make_dataset(cameras=cameras)
    policy, dataset = make_policy(name, data)
    skipping = make_actor(policy, dataset, data)
    monkeypatch.setattr(InferenceModel, "can_skip_policy", False)
    complete = make_actor(policy, dataset, data)
    for row in range(5):
        observation = get_observation(data, row)
        np.testing.assert_array_equal(skipping.act(observation), complete.act(observation))


def test_act_reads_an_observation_only_to_replan():
    data = make_dataset()
    policy, dataset = make_policy("transformer", data, chunk=4, replan=3)
    actor, planner = make_actor(policy, dataset, data), make_actor(policy, dataset, data)
    actions = [actor.act(get_observation(data, row)) for row in range(4)]
    first, second = (planner.predict_chunk(get_observation(data, row)) for row in (0, 3))
    np.testing.assert_array_equal(actions, [*first[:3], second[0]])
    actor.reset()
    np.testing.assert_array_equal(actor.act(get_observation(data, 0)), first[0])


def test_acting_with_a_history_of_frames_matches_training():
    policy, dataset = make_policy("transformer", make_dataset(), context=3)
    batch = dataset.add_conditioning(dataset.buffer.get_batch(torch.tensor([2]), context=3))
    memory, last_action = torch.zeros(1, policy.memory_size), torch.zeros(1, 2)
    for time, expected in enumerate(policy.action_head(policy.compute_hidden(batch)).unbind(1)):
        frames = tuple(batch.gather_frames(key)[:, time] for key in CAMERAS)
        zeros, observations = torch.zeros(1, 1), {"state": batch.states[:, time]}
        step = Step(observations, batch.task_embeddings, last_action, zeros, zeros, zeros[:, :0], frames)
        (actions, memory), last_action = policy.select_action(step, memory), batch.actions[:, time]
        torch.testing.assert_close(actions, expected)


@pytest.mark.parametrize("name", POLICIES)
def test_bfloat16_step_on_uploaded_frames_uses_no_synchronizing_op(name, monkeypatch):
    monkeypatch.setattr(device_frames, "get_frame_capacity", lambda device: 1 << 20)
    policy, dataset = make_policy(name, make_dataset(cameras={"wrist": CAMERAS["wrist"]}))
    assert dataset.buffer.frames["wrist"].is_on_device
    with torch.profiler.profile() as profile, torch.autocast("cpu", torch.bfloat16):
        loss = policy.train()(policy.sample_batch(dataset))["loss"]
    loss.backward()
    assert loss.isfinite() and not SYNCHRONIZING_OPS & {event.name for event in profile.events()}


def test_absolute_error_is_zero_past_a_bound_that_the_target_reaches():
    head = ContinuousHead(
        make_buffer(make_dataset(cameras={})).schema.action, 1, HeadSettings(loss="absolute")
    )
    errors = head.compute_errors(torch.tensor([1.5, 1.5, -1.5, 0.0]), torch.tensor([1.0, 0.5, 1.0, -1.0]))
    assert errors.tolist() == [0, 1, 2.5, 1]


def test_replan_cannot_exceed_the_chunk():
    with pytest.raises(UserError, match="replan 3 must be at most chunk, 2"):
        build_settings(HeadSettings, "policy", {"chunk": 2, "replan": 3})


@pytest.mark.parametrize("model_type", ["dinov2", "resnet"])
def test_frozen_backbone_trains_on_cached_maps_of_its_frames(model_type, tmp_path, monkeypatch):
    data = make_dataset()
    policy, dataset = make_policy(
        "reflex", data, image_encoder=str(write_tiny_backbone(tmp_path, model_type))
    )
    batch, backbone = policy.sample_batch(dataset), policy.cameras.backbone
    expected = [backbone(batch.gather_frames(key).flatten(0, 1)) for key in CAMERAS]
    policy.cameras.gather_inputs(batch)
    monkeypatch.delattr(ImageBackbone, "forward")
    cached = [maps.flatten(0, 1) for maps in policy.train().cameras.gather_inputs(batch)]
    torch.testing.assert_close(cached, expected, atol=1e-2, rtol=1e-2)
    assert expected[0].shape[1:3] == backbone.get_map_size(CAMERAS["top"])
    assert not backbone.training and not any(weight.requires_grad for weight in backbone.parameters())


def test_tuned_backbone_gets_gradients(tmp_path):
    settings = {"image_encoder": str(write_tiny_backbone(tmp_path, "resnet")), "image_tuning": "full"}
    policy, dataset = make_policy("reflex", make_dataset(), **settings)
    policy.train()(policy.sample_batch(dataset))["loss"].backward()
    assert next(policy.cameras.backbone.parameters()).grad.any()


def test_text_model_is_refused_as_a_backbone(tiny_bert):
    with pytest.raises(UserError, match="unsupported model type 'bert'"):
        ImageBackbone.from_pretrained(str(tiny_bert))
