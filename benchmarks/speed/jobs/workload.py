"""The episodes that both sides' training steps are timed on."""

import numpy as np

EPISODES, EPISODE_STEPS = 1000, 20


def sample_episodes(observation_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Observations (E, observation_count, 4), actions (E, T, 2) and rewards (E, T)."""
    random = np.random.default_rng(0)
    observations, actions, rewards = (
        random.uniform(-1, 1, (EPISODES, *shape)).astype(np.float32)
        for shape in ((observation_count, 4), (EPISODE_STEPS, 2), (EPISODE_STEPS,))
    )
    return observations, actions, rewards
