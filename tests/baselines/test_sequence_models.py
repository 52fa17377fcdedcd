"""AD, DT, Prompt-DT and Meta-DT."""

from dataclasses import replace

import pytest
import torch
from line_world import GOALS, STEPS, STRIDE, make_line_dataset, probe_then_move, train_line_policy
from support import make_buffer, make_random_dataset

from t2da.baselines.prompt_dt import build_rows
from t2da.baselines.sampling import ReturnIndex
from t2da.features import STATE
from t2da.policies.base import Step

SMALL_SETTINGS = {"layers": 1, "learning_rate": 1e-2, "batch": 48}


def replay_episode(learner, episode, memory=None, make_noise=torch.zeros):
    """Feed a logged episode to the policy. Returns its (steps, A) actions and the next episode's memory."""
    buffer, policy, actions = learner.dataset.buffer, learner.policy, []
    batch = buffer.get_batch(buffer.starts[episode, None], chunk=int(buffer.lengths[episode]))
    memory = torch.zeros(1, policy.memory_size) if memory is None else memory
    task = last_action = reward = torch.zeros(1, 1)
    for time, row in enumerate(batch.rows[0]):
        condition, noise = learner.dataset.conditions[row].view(1, 1), make_noise(1, policy.noise_size)
        step = Step({STATE: batch.states[:, time]}, task, last_action, reward, condition, noise)
        action, memory = policy.select_action(step, memory)
        actions.append(action)
        last_action, reward = batch.actions[:, time], batch.rewards[:, time, None]
    return torch.cat(actions), policy.finish_episode(memory, batch.next_states[:, -1], last_action, reward)


def predict_actions(policy, prompt, window):
    return policy.action_head(policy.compute_hidden(prompt, window))


def test_history_has_distinct_episodes_of_one_task_by_ascending_return():
    data = make_random_dataset([3, 5, 2, 4, 4, 6, 1], [0, 0, 0, 0, 0, 1, 1])
    episodes, mask = ReturnIndex(make_buffer(data)).sample_histories(torch.tensor([0, 1] * 50), 4)
    returns = torch.from_numpy(data.episodes.compute_returns())[episodes]
    assert (returns[::2].diff() > 0).all() and episodes[::2].unique().tolist() == [0, 1, 2, 3, 4]
    assert mask[1].tolist() == [False, False, True, True]
    assert (returns[1::2, 2] < returns[1::2, 3]).all() and (episodes[1::2] >= 5).all()


def test_ad_improves_over_episodes_on_new_goals_only_with_its_memory():
    data = make_line_dataset([-1, -0.8, -0.6, -0.4, 0.4, 0.6, 0.8, 1])
    learner = train_line_policy("ad", data, steps=400, episodes=3, learning_rate=1e-2, batch=12)
    returns, memoryless = (
        learner.compute_returns([-0.9, -0.7, 0.7, 0.9], 3, reset_memory=reset) for reset in (False, True)
    )
    assert returns[-1] > returns[0] + 1
    assert memoryless[-1] == memoryless[0] == returns[0]


@pytest.mark.parametrize("lengths", [[5, 5, 5], [5, 3, 4]])
def test_ad_has_the_same_history_in_acting_and_training(lengths):
    data = make_random_dataset(lengths)
    learner, memory, errors = train_line_policy("ad", data, trained=False, episodes=3, batch=1), None, []
    for episode in data.episodes.compute_returns().argsort().tolist():
        actions, memory = replay_episode(learner, episode, memory)
        logged = torch.from_numpy(data.episodes[episode].actions)
        errors.append((actions - learner.dataset.buffer.normalizer.normalize_actions(logged)).square())
    loss = learner.policy(learner.policy.sample_batch(learner.dataset))["loss"]
    assert loss.item() == pytest.approx(torch.cat(errors).mean().item())


def test_dt_follows_its_target_return():
    learner = train_line_policy("dt", make_line_dataset([1]), steps=250, **SMALL_SETTINGS)
    assert learner.compute_returns([1]) > learner.compute_returns([1], target=-2.0) + 2


@pytest.mark.parametrize("tokens", [1, 3])
def test_prompt_dt_ignores_a_masked_prompt_and_later_steps(tokens):
    policy = train_line_policy("prompt-dt", make_line_dataset(), trained=False, tokens_per_step=tokens).policy
    prompt, window = torch.rand(2, 3, 5, 5)  # rows of return-to-go, state, action, time and mask
    actions, masked = predict_actions(policy, prompt, window), prompt * torch.tensor([1, 1, 1, 1, 0])
    assert actions.shape == (3, 5, 1)  # so the prompt adds nothing to the loss
    assert not torch.allclose(predict_actions(policy, 2 * prompt, window), actions)
    torch.testing.assert_close(*(predict_actions(policy, each, window) for each in (masked, 2 * masked)))
    window[:, 2, 2] += 1
    window[:, 3:, :3] += 1
    torch.testing.assert_close(predict_actions(policy, prompt, window)[:, :3], actions[:, :3])


def test_prompt_dt_stores_the_end_of_its_best_episode_and_follows_that_prompt():
    learner = train_line_policy("prompt-dt", data := make_line_dataset(), steps=300, **SMALL_SETTINGS)
    memory = None
    for episode in (10, 39, 0):
        _, memory = replay_episode(learner, episode, memory)
    prompt = learner.policy.layout.unpack_fields(memory)["prompt"][0]
    returns_to_go = data.episodes[39].rewards[::-1].cumsum()[::-1][-5:] / data.episodes.rewards.std()
    assert prompt[:, 0].tolist() == pytest.approx(returns_to_go.tolist(), abs=1e-4)
    assert prompt[:, 3].tolist() == [3, 4, 5, 6, 7]
    memories = torch.cat([replay_episode(learner, episode)[1] for episode in (20, 60)])
    left, right = learner.run_episodes([0, 0], memory=memories)[0, :, 0] / STRIDE
    assert left < -0.5 < 0.5 < right


@pytest.fixture(scope="module")
def meta_dt():
    settings = {"model_steps": 250, "model_width": 32, "model_rate": 1e-2, "history": 2, "prompt": 2}
    settings |= {"steps": 300, "prompt_dropout": 0.5} | SMALL_SETTINGS
    return train_line_policy("meta-dt", make_line_dataset(behavior=probe_then_move), **settings)


def perturb_reward(learner, row):
    data = make_line_dataset(behavior=probe_then_move)
    data.episodes.rewards[row] += 3
    buffer = make_buffer(data)
    buffer.normalizer = learner.dataset.buffer.normalizer
    return replace(learner, dataset=replace(learner.dataset, buffer=buffer))


def test_meta_dt_starts_identically_on_two_tasks_and_then_reaches_each_goal(meta_dt):
    paths = meta_dt.run_episodes(GOALS)[0]
    assert paths[0, 0] == paths[1, 0]
    assert paths[:, -1].tolist() == pytest.approx(GOALS, abs=0.35)


def test_meta_dt_has_the_same_window_and_latents_in_acting_and_training(meta_dt):
    policy, buffer = meta_dt.policy, meta_dt.dataset.buffer
    batch = buffer.get_history(*buffer.locate_steps(torch.arange(STEPS)), policy.context)
    window = build_rows(
        meta_dt.dataset.conditions[batch.rows, None], policy.get_training_states(batch), batch
    )
    expected = predict_actions(policy, torch.zeros(STEPS, 2, 5), window)[:, -1]
    torch.testing.assert_close(replay_episode(meta_dt, 0)[0], expected)


def test_meta_dt_latent_depends_only_on_the_preceding_history(meta_dt):
    def encode_step(learner):
        return learner.policy.context_model.encode_batch(learner.dataset.buffer.get_batch(torch.tensor([5])))

    unchanged = [
        encode_step(perturb_reward(meta_dt, time)).equal(encode_step(meta_dt)) for time in range(STEPS)
    ]
    assert unchanged == [time not in (3, 4) for time in range(STEPS)]


def test_meta_dt_samples_segments_of_equal_error_uniformly(meta_dt, monkeypatch):
    policy = meta_dt.policy
    monkeypatch.setattr(policy.context_model, "compute_error", lambda latent, *_: torch.ones(len(latent), 1))
    torch.manual_seed(0)
    memories = torch.cat([replay_episode(meta_dt, 0, make_noise=torch.randn)[1] for _ in range(150)])
    ends, counts = policy.layout.unpack_fields(memories)["prompt"][:, -1, 3].unique(return_counts=True)
    assert ends.tolist() == [3, 4, 5, 6, 7] and counts.min() > 15


@pytest.mark.parametrize("time", [2, 4, 7])
def test_meta_dt_prompt_covers_the_step_of_highest_error(meta_dt, time, monkeypatch):
    _, memory = replay_episode(perturb_reward(meta_dt, time), 0)
    assert time in meta_dt.policy.layout.unpack_fields(memory)["prompt"][0, :, 3]
    monkeypatch.setattr(meta_dt.policy, "errors", torch.eye(STEPS)[time])
    ends = meta_dt.policy.select_prompt_ends(meta_dt.dataset.buffer, torch.zeros(50, dtype=torch.long))
    assert set(ends.tolist()) == {time, time + 1} & {3, 4, 5, 6, 7}
