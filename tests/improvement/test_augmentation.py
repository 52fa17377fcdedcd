import numpy as np
import pytest
import torch
from support import make_buffer, make_random_dataset

from t2da.errors import UserError
from t2da.improvement.augmentation import augment_episodes
from t2da.improvement.filtering import filter_dataset
from t2da.improvement.settings import ImproveSettings
from t2da.policies.dataset import PolicyDataset, TaskEmbeddings
from t2da.training.trainer import Trainer

TRANSLATION = {"copies": 40, "points": (0, 4), "shift": 0.5}


def test_copy_preserves_geometry_and_actions():
    (original,) = make_random_dataset([5], observations=8, actions=2).episodes
    first, *copies = augment_episodes([original], ImproveSettings(**TRANSLATION), seed=0)
    np.testing.assert_array_equal(first.observations, original.observations)
    changes = [copy.observations - original.observations for copy in copies]
    for copy, change in zip(copies, changes, strict=True):
        np.testing.assert_array_equal(copy.actions, original.actions)
        np.testing.assert_allclose(change, np.tile([*change[0, :3], 0], (6, 2)), atol=1e-5)
    assert np.std([change[0, :3] for change in changes]) == pytest.approx(0.5, rel=0.2)


def test_missing_column_is_named():
    with pytest.raises(UserError, match=r"improve\.points"):
        augment_episodes(
            list(make_random_dataset([3]).episodes), ImproveSettings(copies=1, points=(2,)), seed=0
        )


def test_copies_keep_conditions_and_are_not_clipped():
    data = make_random_dataset([3, 5, 4, 2], [0, 0, 1, 1], observations=8)
    buffer, embeddings = make_buffer(data), TaskEmbeddings.from_matrix(torch.eye(2))
    settings = ImproveSettings(**TRANSLATION | {"shift": 30})
    _, dataset = filter_dataset(
        data, PolicyDataset(buffer, embeddings, buffer.rewards), 0.5, settings, Trainer()
    )
    assert len(dataset.buffer.lengths) == 2 * 41
    assert torch.equal(dataset.conditions, dataset.buffer.rewards)
    normalizer, raw = dataset.buffer.normalizer, dataset.buffer.observations
    torch.testing.assert_close(
        normalizer.denormalize_observations(normalizer.normalize_observations(raw)), raw, atol=1e-3, rtol=0
    )
