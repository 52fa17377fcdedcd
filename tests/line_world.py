"""A one-dimensional navigation task with a hidden goal, which a policy learns in a second or two."""

from dataclasses import dataclass

import numpy as np
import torch
from support import make_buffer

from t2da.data.dataset import Dataset
from t2da.data.episodes import Episode, Episodes
from t2da.data.tasks import Task
from t2da.features import STATE, FeatureMetadata
from t2da.pipeline.policy_training import build_policy, train_policy
from t2da.policies import POLICIES
from t2da.policies.base import Policy, Step
from t2da.policies.dataset import PolicyDataset, TaskEmbeddings
from t2da.policies.return_conditioning import ReturnConditions, compute_returns_to_go
from t2da.training.trainer import Trainer

STEPS, STRIDE = 8, 0.25
GOALS = (-1.0, 1.0)


def move_towards_goal(goal, position, skill, rng):
    return skill * np.clip((goal - position) / STRIDE, -1, 1) + (1 - skill) * rng.uniform(-1, 1)


def probe_then_move(goal, position, skill, rng):
    """The first action is the same on every task, so that only its reward identifies the task."""
    return 0.7 if position == 0 else move_towards_goal(goal, position, skill, rng)


def make_line_dataset(goals=GOALS, episodes=40, behavior=move_towards_goal, steps=STEPS, seed=0):
    """Each task's episodes range from random to optimal."""
    rng, logged = np.random.default_rng(seed), []
    for task, goal in enumerate(goals):
        for skill in np.linspace(0, 1, episodes):
            path, actions = [0.0], []
            for _ in range(steps):
                actions.append(behavior(goal, path[-1], skill, rng))
                path.append(path[-1] + STRIDE * actions[-1])
            path, actions = np.array(path)[:, None], np.array(actions)[:, None]
            logged.append(Episode(path, actions, -abs(path[1:, 0] - goal), False, task))
    tasks = tuple(Task(str(goal), "train", (f"go to {goal}",)) for goal in goals)
    return Dataset(
        tasks, Episodes.concatenate_episodes(logged), FeatureMetadata(("x",), ("push",), None, (-1,), (1,))
    )


@dataclass
class TrainedLinePolicy:
    policy: Policy
    dataset: PolicyDataset
    conditions: ReturnConditions

    def normalize_positions(self, positions):
        raw = torch.as_tensor(positions).float().view(-1, 1)
        return self.dataset.buffer.normalizer.normalize_observations(raw)

    @torch.no_grad()
    def run_episodes(self, goals, episodes=1, memory=None, task=None, target=None, reset_memory=False):
        """(episodes, goals, STEPS) positions. Stores the final memory in `self.memory`."""
        goals, policy, paths = torch.as_tensor(goals).float()[:, None], self.policy, []
        normalizer, generator = self.dataset.buffer.normalizer, torch.Generator().manual_seed(0)
        self.memory = torch.zeros(len(goals), policy.memory_size) if memory is None else memory
        task = torch.zeros(len(goals), policy.dimensions.task_size) if task is None else task
        for _ in range(episodes):
            memory, (position, action, reward) = self.memory * (not reset_memory), [0 * goals] * 3
            condition = torch.full_like(goals, self.conditions.start if target is None else target)
            for _ in range(STEPS):
                noise = torch.randn(len(goals), policy.noise_size, generator=generator)
                step = Step(
                    {STATE: self.normalize_positions(position)}, task, action, reward, condition, noise
                )
                action, memory = policy.select_action(step, memory)
                paths.append(position := position + STRIDE * action)
                raw_reward = -(position - goals).abs()
                reward = normalizer.normalize_rewards(raw_reward)
                condition = condition - self.conditions.per_reward * raw_reward
            self.memory = policy.finish_episode(memory, self.normalize_positions(position), action, reward)
        return torch.cat(paths, 1).view(len(goals), episodes, STEPS).transpose(0, 1)

    def compute_returns(self, goals, episodes=1, **options):
        """(episodes,) means over the goals."""
        errors = self.run_episodes(goals, episodes, **options) - torch.tensor(goals)[:, None]
        return -errors.abs().sum(2).mean(1)


def train_line_policy(name, data, embeddings=None, trained=True, **settings):
    policy_class, buffer = POLICIES[name], make_buffer(data)
    embeddings = torch.zeros(len(data.tasks), 1) if embeddings is None else embeddings
    conditions = compute_returns_to_go(data.episodes, 0.9, buffer.device)
    dataset = PolicyDataset(buffer, TaskEmbeddings.from_matrix(embeddings), conditions.values)
    settings = policy_class.Settings(**{"width": 32, "warmup": 10, "bfloat16": False} | settings)
    policy = (train_policy if trained else build_policy)(policy_class, settings, dataset, Trainer())
    return TrainedLinePolicy(policy.eval(), dataset, conditions)
