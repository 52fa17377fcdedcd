"""A policy follows a combination of words that it was not trained on."""

from itertools import product

import numpy as np
import pytest
import torch
from support import make_buffer, make_random_dataset

from t2da.pipeline.policy_training import train_policy
from t2da.policies import POLICIES, Step
from t2da.policies.dataset import PolicyDataset, TaskEmbeddings
from t2da.training.trainer import Trainer

# The first word selects the observation that the action copies, and the second an offset.
*TRAINED, HELD_OUT = product(range(3), (-0.4, 0.0, 0.4))
ALIGNED_SIZE = 4


def embed_task(column, offset):
    """The aligned embedding is arbitrary, so it cannot explain an unseen combination."""
    aligned = np.random.default_rng([column, round(10 * offset) + 4]).normal(size=ALIGNED_SIZE)
    words = [column == index for index in range(3)] + [offset == value for value in (-0.4, 0.0, 0.4)]
    return torch.tensor([*aligned, *words], dtype=torch.float32)


@pytest.mark.parametrize("name", ["reflex", "transformer", "diffuser"])
def test_policy_follows_unseen_word_combination(name):
    data = make_random_dataset([100] * len(TRAINED), list(range(len(TRAINED))), observations=3)
    for episode, (column, offset) in zip(data.episodes, TRAINED, strict=True):
        episode.actions[:, 0] = 0.2 * episode.observations[:-1, column] + offset
    buffer, values = make_buffer(data), torch.stack([embed_task(*task) for task in TRAINED])
    embeddings = TaskEmbeddings(values, torch.arange(len(TRAINED)), ALIGNED_SIZE, word_count=6)
    options = {
        "transformer": {"context": 1},
        "diffuser": {"predict": "plan", "guidance": 1, "condition_dropout": 0},
    }
    settings = POLICIES[name].Settings(
        steps=300, batch=64, width=32, layers=1, learning_rate=1e-2, **options.get(name, {})
    )
    policy = train_policy(
        POLICIES[name], settings, PolicyDataset(buffer, embeddings, torch.zeros(buffer.step_count)), Trainer()
    )

    observations, zeros = buffer.observations[:100], torch.zeros(100, 1)
    features = buffer.schema.split_state(buffer.normalizer.normalize_observations(observations))
    step = Step(
        features,
        embed_task(*HELD_OUT).expand(100, -1),
        zeros,
        zeros,
        zeros,
        torch.zeros(100, policy.noise_size),
    )
    with torch.no_grad():
        actions = buffer.normalizer.denormalize_actions(
            policy.select_action(step, torch.zeros(100, policy.memory_size))[0]
        )
    assert (actions[:, 0] - (0.2 * observations[:, HELD_OUT[0]] + HELD_OUT[1])).abs().mean() < 0.08
