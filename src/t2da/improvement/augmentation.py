"""Translated copies of episodes, for dynamics that do not depend on where the scene is."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from t2da.data.episodes import Episode, Episodes
from t2da.errors import UserError
from t2da.improvement.settings import ImproveSettings


def augment_episodes(episodes: Sequence[Episode], settings: ImproveSettings, seed: int) -> Episodes:
    """Each episode, and then its translated copies."""
    if any(column + 3 > episodes[0].observations.shape[1] for column in settings.points):
        raise UserError(f"improve.points={settings.points} names a column that the data does not have.")
    rng, columns = np.random.default_rng(seed), np.array(settings.points, dtype=int)[:, None] + np.arange(3)

    def translate_episode(episode: Episode) -> Episode:
        observations = episode.observations.copy()
        observations[:, columns] += rng.normal(0, settings.shift, 3)
        return replace(episode, observations=observations)

    return Episodes.concatenate_episodes(
        [
            translate_episode(episode) if copy else episode
            for episode in episodes
            for copy in range(settings.copies + 1)
        ]
    )
