from dataclasses import replace

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import make_buffer, make_random_dataset

from t2da.data.batch import compute_masked_mean


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 9), min_size=2, max_size=6), st.integers(1, 6), st.booleans())
def test_chunk_is_a_slice_of_one_episode(lengths, chunk, use_subset):
    data = make_random_dataset(lengths)
    buffer, episodes = make_buffer(data), list(data.episodes)
    if use_subset:
        buffer, episodes = buffer.select_episodes(torch.arange(len(lengths)) % 2 == 1), episodes[1::2]
    batch, normalizer = buffer.get_batch(torch.arange(buffer.step_count), chunk=chunk), buffer.normalizer
    slices = [(episode, start) for episode in episodes for start in range(len(episode.actions))]
    assert len(slices) == buffer.step_count
    for row, (episode, start) in enumerate(slices):
        mask, stop = batch.mask[row], min(start + chunk, len(episode.actions))
        next_observations = normalizer.denormalize_observations(batch.next_states[row, mask])
        np.testing.assert_allclose(next_observations, episode.observations[start + 1 : stop + 1], atol=1e-5)
        rewards = normalizer.denormalize_rewards(batch.rewards[row, mask])
        np.testing.assert_allclose(rewards, episode.rewards[start:stop], atol=1e-5)


def test_context_never_includes_the_previous_episode():
    buffer = make_buffer(make_random_dataset([3, 6]))
    assert buffer.get_batch(torch.tensor([2, 3, 4, 8]), context=3).times[:, 0].tolist() == [0, 0, 0, 3]


def test_history_is_padded_on_the_left_and_padding_is_masked():
    batch = make_buffer(make_random_dataset([3, 6])).get_history(torch.tensor([1]), torch.tensor([1]), 4)
    assert batch.rows.tolist() == [[3, 3, 3, 4]]
    assert batch.mask.tolist() == batch.next_observed.tolist() == [[False, False, True, True]]
    assert compute_masked_mean(batch.rows[..., None].float(), batch.mask) == 3.5


def test_task_sampling_covers_exactly_the_task():
    buffer = make_buffer(make_random_dataset([3, 2, 4, 1], tasks=[0, 1, 1, 2]))
    torch.manual_seed(0)
    assert set(buffer.sample_task_indices(torch.ones(300, dtype=torch.long)).tolist()) == set(range(3, 9))


def test_missing_final_observation_is_masked():
    data = make_random_dataset([2, 2])
    episodes = replace(data.episodes, final_observed=np.array([False, True]))
    batch = make_buffer(replace(data, episodes=episodes)).get_batch(torch.arange(4))
    assert batch.next_observed[:, 0].tolist() == [True, False, True, True]
