"""BC-Z and BAKU."""

import numpy as np
import pytest
import torch
from line_world import STEPS, STRIDE, make_line_dataset, move_towards_goal, train_line_policy
from support import make_buffer

GOALS = [-1, -0.4, 0.4, 1]
TEXT_EMBEDDINGS = torch.eye(4) - 0.25


def make_expert(skill):
    return lambda goal, position, _, rng: move_towards_goal(goal, position, skill, rng)


@pytest.mark.parametrize(("weight", "aligned"), [(1, True), (0, False)])
def test_bc_z_trajectory_embedding_replaces_its_text_only_with_the_cosine_loss(weight, aligned):
    settings = {"encoder_width": 32, "encoder_layers": 1, "embedding": 16, "layers": 2, "batch": 64}
    settings |= {"steps": 200, "learning_rate": 1e-2, "cosine_weight": weight}
    data, held_out = (make_line_dataset(GOALS, 10, make_expert(0.8), seed=seed) for seed in (0, 1))
    learner = train_line_policy("bc-z", data, TEXT_EMBEDDINGS, **settings)
    policy, buffer = learner.policy, make_buffer(held_out)
    assert learner.run_episodes(GOALS, task=TEXT_EMBEDDINGS)[0, :, -1].tolist() == pytest.approx(
        GOALS, abs=0.15
    )
    encoded = policy.trajectory_encoder(buffer.get_batch(buffer.starts, chunk=STEPS), policy.delta_scale)
    nearest_tasks = (encoded @ policy.project_text(TEXT_EMBEDDINGS).T).argmax(1)
    assert (nearest_tasks.eq(buffer.tasks).float().mean() > 0.9) == aligned
    policy.project_text = lambda _: torch.nn.functional.normalize(encoded[::10])
    assert (learner.run_episodes(GOALS)[0, :, -1].tolist() == pytest.approx(GOALS, abs=0.2)) == aligned


def test_bc_z_cosine_loss_trains_the_text_projection():
    learner = train_line_policy("bc-z", make_line_dataset(GOALS, 2), TEXT_EMBEDDINGS, trained=False)
    learner.policy(learner.policy.sample_batch(learner.dataset))["cosine"].backward()
    assert learner.policy.projection.weight.grad.any()


def test_baku_executes_the_weighted_mean_of_the_episodes_chunks():
    learner = train_line_policy("baku", make_line_dataset(), trained=False, chunk=3, decay=0.5)
    chunks = np.random.default_rng(0).uniform(-1, 1, (STEPS, 3))
    predictions = iter([*chunks, *chunks])
    learner.policy.predict_chunks = lambda *_: torch.tensor(next(predictions)).float().view(1, 3, 1)
    actions = []
    for time in range(STEPS):
        overlapping = [chunks[start, time - start] for start in range(max(time - 2, 0), time + 1)]
        actions.append(np.average(overlapping, weights=np.exp(-0.5 * np.arange(len(overlapping)))))
    expected = [STRIDE * np.cumsum(actions)] * 2
    np.testing.assert_allclose(learner.run_episodes([0], 2)[:, 0], expected, atol=1e-6)


def test_baku_chunk_predicts_the_tasks_next_actions():
    embeddings, data = torch.tensor([[-1.0], [1.0]]), make_line_dataset([-0.6, 0.6], 2, make_expert(1))
    settings = {"steps": 200, "chunk": 4, "layers": 1, "batch": 32, "learning_rate": 3e-3}
    learner = train_line_policy("baku", data, embeddings, **settings)
    chunks = learner.policy.predict_chunks(embeddings, learner.normalize_positions([0, 0]))[..., 0]
    torch.testing.assert_close(chunks, embeddings * torch.tensor([1, 1, 0.4, 0]), atol=0.15, rtol=0)
