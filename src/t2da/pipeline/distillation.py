"""Episodes labeled by an agent, which stand in for the logs that it was trained on."""

import math

import numpy as np
import torch
from torch import Tensor

from t2da.agent import Agent
from t2da.data.episodes import Episodes
from t2da.data.frames import select_frames
from t2da.data.trajectory_buffer import TrajectoryBuffer
from t2da.evaluation.offline_metrics import build_observation

STEP_COUNT, CAMERA_STEP_COUNT = 60_000, 20_000
CAMERA_BATCH_SIZE = 128  # windows whose frames are encoded at once
MIN_EPISODE_STEPS = 4


def generate_teacher_episodes(
    teacher: Agent, task_embeddings: Tensor, buffer: TrajectoryBuffer
) -> tuple[Episodes, Tensor]:
    """The teacher's actions on its (tasks, D) `task_embeddings`, and each step's return condition.

    The observations are windows of `buffer`, perturbed unless they have frames. It uses torch's generator.
    """
    spec, metadata = teacher.inference_model.policy.batch_spec, teacher.metadata
    length = min(max(spec.context, spec.chunk, MIN_EPISODE_STEPS), buffer.max_length)
    count = math.ceil((CAMERA_STEP_COUNT if buffer.frames else STEP_COUNT) / length)
    batch = buffer.get_batch(buffer.sample_indices(count), context=length)
    logged, rows = buffer.observations[batch.observation_rows], batch.observation_rows.cpu().numpy()
    observations = (logged if buffer.frames else _perturb_observations(logged, teacher)).cpu().numpy()
    cameras = {key: camera.frames for key, camera in buffer.frames.items()}
    rewards = buffer.normalizer.denormalize_rewards(batch.rewards).cpu().numpy()
    tasks = torch.randint(len(task_embeddings), (count,)).sort().values

    def label_windows(windows: slice) -> np.ndarray:
        actor, actions = teacher.create_actor(task_embeddings[tasks[windows]].numpy(), seed=0), []
        for time in range(length):
            frames = {key: camera.gather_frames(rows[windows, time]) for key, camera in cameras.items()}
            observation = build_observation(teacher.signals, observations[windows, time], frames)
            actions.append(actor.act(observation, rewards[windows, time - 1] if time else None))
        return np.stack(actions, 1)

    size = CAMERA_BATCH_SIZE if cameras else count
    actions = np.concatenate([label_windows(slice(start, start + size)) for start in range(0, count, size)])
    episodes = Episodes(
        observations=np.concatenate([observations, observations[:, -1:]], 1).reshape(
            count * (length + 1), observations.shape[2]
        ),
        actions=actions.reshape(count * length, -1).astype(np.float32),
        rewards=rewards.ravel(),
        lengths=np.full(count, length),
        terminated=np.zeros(count, bool),
        tasks=tasks.numpy(),
        frames=select_frames(cameras, np.concatenate([rows, rows[:, -1:]], 1).ravel()),
    )
    conditions = metadata.condition_start - metadata.condition_per_reward * (rewards.cumsum(1) - rewards)
    return episodes, torch.from_numpy(conditions.ravel()).to(buffer.device)


def _perturb_observations(windows: Tensor, teacher: Agent) -> Tensor:
    """Shift some features of each (B, L, O) window to values from the teacher's training distribution.

    New logs may visit few of the states that the earlier instructions lead to.
    """
    normalizer, first = teacher.inference_model.normalizer, windows[:, :1]
    targets = normalizer.observation_mean + normalizer.observation_scale * torch.randn_like(first)
    shifted = (windows - first + targets).clamp(normalizer.observation_low, normalizer.observation_high)
    names = teacher.signals.observations
    for name, codes in teacher.signals.categories:
        if name in names:
            indices = torch.randint(len(codes), (len(windows), 1), device=windows.device)
            shifted[..., names.index(name)] = windows.new_tensor(codes)[indices]
    is_shifted = torch.rand_like(first) < 2 * torch.rand_like(first[..., :1])
    return torch.where(is_shifted, shifted, windows)
