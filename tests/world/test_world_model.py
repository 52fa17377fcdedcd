import numpy as np
import pytest
import torch
from support import make_buffer, make_point_robot_dataset, make_random_dataset

from t2da.training.trainer import Trainer
from t2da.world_model import WorldSettings, build_world_model, train_world_model

SMALL_SETTINGS = {"width": 32, "layers": 1, "decoder_width": 32, "batch": 16, "learning_rate": 1e-2}


def compute_task_accuracy(buffer):
    """How often a trajectory's embedding lies nearest to its own task's mean."""
    embeddings = train_world_model(buffer, WorldSettings(steps=250, **SMALL_SETTINGS), Trainer()).embed_tasks(
        buffer, 20
    )
    nearest = torch.cdist(embeddings, embeddings.mean(1)[None]).argmin(2)
    return (nearest == torch.arange(len(embeddings))[:, None]).float().mean()


def test_embeddings_separate_tasks_that_differ_in_reward():
    assert compute_task_accuracy(make_buffer(make_point_robot_dataset(tasks=4).split("train"))) > 0.8


@pytest.mark.parametrize("differ_in", ["dynamics", "demonstrated actions"])
def test_embeddings_separate_tasks_without_an_informative_reward(differ_in):
    data = make_random_dataset(
        [10] * 40, [0] * 20 + [1] * 20, observations=1, rewards=differ_in == "dynamics"
    )
    for episode in data.episodes:
        sign = 2 * episode.task - 1
        if differ_in == "dynamics":
            episode.observations[1:] = episode.observations[0] + sign * episode.actions.cumsum(0)
        else:
            episode.actions[:] = sign * np.tanh(episode.observations[:-1])
    assert compute_task_accuracy(make_buffer(data)) > 0.95


def test_loss_equals_equation_2():
    data = make_random_dataset([5] * 4)
    buffer = make_buffer(data)
    model = build_world_model(buffer, WorldSettings(**SMALL_SETTINGS), Trainer())
    for decoder in (model.reward, model.transition):  # each now predicts 0.5
        torch.nn.init.zeros_(decoder.network[-1].weight)
        torch.nn.init.constant_(decoder.network[-1].bias, 0.5)
    losses = model((buffer.get_batch(torch.tensor([0]), chunk=5), buffer.get_batch(torch.arange(5, 10))))
    rewards, decoded = data.episodes.rewards, data.episodes[1]
    reward = np.mean(((decoded.rewards - rewards.mean()) / rewards.std() - 0.5) ** 2)
    delta = (
        np.diff(decoded.observations, axis=0) / data.episodes.observations.std(0) / model.delta_scale.numpy()
    )
    assert losses["loss"].item() == pytest.approx(reward + np.mean((delta - 0.5) ** 2), rel=1e-4)


@pytest.mark.parametrize(
    "lengths", [[4, 1, 7, 2], [30], [2]], ids=["other episodes", "one episode", "two steps"]
)
def test_encoded_steps_are_never_decoded(lengths):
    buffer = make_buffer(make_random_dataset([3, *lengths, 3], [0, *[1] * len(lengths), 2]))
    model = build_world_model(buffer, WorldSettings(**SMALL_SETTINGS | {"batch": 200}), Trainer())
    encoded, decoded = model.sample_batch(buffer)
    assert decoded.tasks.view(200, -1).eq(encoded.tasks[:, None]).all()
    overlap = (encoded.rows[:, :, None] == decoded.rows.view(200, 1, -1)) & encoded.mask[..., None]
    assert not overlap.any()
    if len(lengths) > 1:
        assert decoded.episodes.view(200, -1).ne(encoded.episodes[:, None])[encoded.tasks == 1].all()


@pytest.mark.parametrize("tokens", [1, 3])
def test_padding_does_not_change_an_embedding(tokens):
    buffer = make_buffer(make_random_dataset([3, 9]))
    model = build_world_model(buffer, WorldSettings(tokens_per_step=tokens, **SMALL_SETTINGS), Trainer())
    exact, padded = (
        model.encoder(buffer.get_batch(torch.tensor([0]), chunk=size), model.delta_scale) for size in (3, 9)
    )
    torch.testing.assert_close(exact, padded)
