"""Record a suite's expert, in place of SAC."""

import hashlib
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import repeat
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
from gymnasium.spaces import Box
from joblib import Parallel, delayed

from t2da.collect.settings import CollectSettings
from t2da.data.dataset import Dataset
from t2da.data.episodes import Episode, Episodes
from t2da.data.frame_cache import FrameCache, store_frames
from t2da.data.frame_file import Frame
from t2da.data.tasks import Task
from t2da.errors import UserError
from t2da.files import write_atomically
from t2da.suites.base import Expert, Suite
from t2da.suites.gym_adapter import DefensiveCopy, split_observation
from t2da.training.progress import show_progress

EPISODES_PER_PART = 10
PART_ARRAYS = ("observations", "actions", "lengths", "terminated", "tasks")
NOISE_STREAM = 1  # separates the noise from an environment's generator with the same seed
MAX_ATTEMPTS = 50  # for each episode of a fixed task


class Recording(NamedTuple):
    episode: Episode
    frames: dict[str, np.ndarray]  # (T + 1, H, W, 3) for each camera


class Part(NamedTuple):
    """Some episodes of one task: the unit of parallel work and of resumption."""

    task: Task
    episodes: list[Episode]
    failure_count: int


def collect_demonstrations(
    suite: Suite,
    expert: Expert,
    tasks: Sequence[Task],
    settings: CollectSettings,
    seed: int,
    worker_count: int = 1,
    checkpoint_directory: Path | None = None,
) -> Dataset:
    """Record `settings.episodes` episodes of each training task, if the suite has fixed tasks.

    Otherwise, one of each training task or, if `tasks` has none, of `settings.demonstrations` sampled ones.
    Failed episodes are discarded, so rewards would carry no information and are not stored. Tasks with the
    same instructions are merged into the first. `checkpoint_directory` must be specific to the arguments.
    """
    if settings.quality != "expert":
        raise UserError(f"{suite.name} has only expert data, but collect.quality is {settings.quality!r}.")
    listed = [task for task in tasks if task.split == "train"]
    if suite.task_sampler.fixed_tasks:
        parts = _record_fixed_tasks(suite, expert, listed, settings, seed, worker_count, checkpoint_directory)
    else:
        parts = _record_sampled_tasks(suite, expert, listed, settings, seed)
    merged: dict[tuple[str, ...], tuple[Task, list[Episode]]] = {}
    failure_count = 0
    for part in parts:
        failure_count += part.failure_count
        if part.episodes:
            merged.setdefault(part.task.captions, (part.task, []))[1].extend(part.episodes)
    if not merged:
        raise UserError(f"The expert of {suite.name} failed all {failure_count} episodes.")
    episodes = [
        replace(episode, task=index) for index, (_, group) in enumerate(merged.values()) for episode in group
    ]
    table = *(task for task, _ in merged.values()), *(task for task in tasks if task.split != "train")
    count_setting = "episodes" if suite.task_sampler.fixed_tasks else "demonstrations"
    stored_settings = settings.model_dump(include={"quality", count_setting, "longest_episode"})
    origin = {"suite": suite.name, "settings": stored_settings, "seed": seed, "failed": failure_count}
    return Dataset(table, Episodes.concatenate_episodes(episodes), expert.features, origin)


def _record_sampled_tasks(
    suite: Suite, expert: Expert, listed: Sequence[Task], settings: CollectSettings, seed: int
) -> Iterator[Part]:
    count = len(listed) or settings.demonstrations
    with show_progress("record", count) as advance:
        for index, task in enumerate(listed or suite.iterate_tasks("train", "train", count, seed)):
            advance()
            if recording := _record_episode(suite, expert, task, settings.longest_episode, seed + index):
                frames = {camera: store_frames(pixels) for camera, pixels in recording.frames.items()}
                yield Part(task, [replace(recording.episode, frames=frames)], 0)
            else:
                yield Part(task, [], 1)


def _record_fixed_tasks(
    suite: Suite,
    expert: Expert,
    tasks: Sequence[Task],
    settings: CollectSettings,
    seed: int,
    worker_count: int,
    checkpoint_directory: Path | None,
) -> Iterator[Part]:
    """An episode depends only on `seed`, its task's name and its index, so not on `worker_count`."""
    cache, indices = FrameCache(), range(settings.episodes)
    jobs = [
        (task, indices[start:][:EPISODES_PER_PART])
        for task in tasks
        for start in indices[::EPISODES_PER_PART]
    ]
    with TemporaryDirectory() as temporary_directory:
        directory = checkpoint_directory or Path(temporary_directory)
        paths = [directory / f"{index}.npz" for index in range(len(jobs))]
        pending = [
            delayed(_record_part)(suite, expert, *job, settings.longest_episode, seed, path, cache)
            for job, path in zip(jobs, paths, strict=True)
            if _load_part(job[0], path, cache) is None
        ]
        with show_progress("record", len(jobs), len(jobs) - len(pending)) as advance:
            for _ in Parallel(worker_count, return_as="generator_unordered", batch_size=1)(pending):
                advance()
        for (task, _), path in zip(jobs, paths, strict=True):
            if (part := _load_part(task, path, cache)) is None:
                raise UserError(f"{path} or its cached frames were deleted. Run the command again.")
            yield part


def _record_part(
    suite: Suite,
    expert: Expert,
    task: Task,
    indices: range,
    max_steps: int,
    seed: int,
    path: Path,
    cache: FrameCache,
) -> None:
    """Write a successful episode for each of `indices` to `path`, and the frames to `cache`."""
    recordings, failure_count = list[Recording](), 0
    for index in indices:
        sequence = np.random.SeedSequence([seed, zlib.crc32(task.name.encode()), index])
        for episode_seed in sequence.generate_state(MAX_ATTEMPTS).tolist():
            if recording := _record_episode(suite, expert, task, max_steps, episode_seed):
                recordings.append(recording)
                break
            failure_count += 1
        else:
            raise UserError(
                f"The expert of {suite.name} failed the task {task.name} {MAX_ATTEMPTS} times in a row, with "
                f"collect.longest_episode={max_steps}."
            )
    cameras, frame_keys = list(recordings[0].frames), []
    for camera in cameras:
        pixels = np.concatenate([recording.frames[camera] for recording in recordings])
        frame_keys.append(f"{hashlib.sha256(pixels.data).hexdigest()}{pixels.shape}")
        cache.load_or_write_frames(frame_keys[-1], partial(map, Frame, pixels, repeat(pixels.shape[1:3])))
    episodes = Episodes.concatenate_episodes([recording.episode for recording in recordings])
    arrays = {name: getattr(episodes, name) for name in PART_ARRAYS}
    with write_atomically(path) as partial_path, partial_path.open("wb") as file:
        np.savez(file, cameras=cameras, frame_keys=frame_keys, failure_count=failure_count, **arrays)


def _load_part(task: Task, path: Path, cache: FrameCache) -> Part | None:
    """None if it is missing or corrupt, or if its frames are no longer cached."""
    try:
        with np.load(path) as file:
            arrays = dict(file)
    except (FileNotFoundError, BadZipFile, EOFError, ValueError):
        return None
    frames = {}
    for camera, key in zip(arrays["cameras"].tolist(), arrays["frame_keys"].tolist(), strict=True):
        if (cached := cache.find_frames(key)) is None:
            return None
        frames[camera] = cached
    episodes = Episodes(rewards=None, frames=frames, **{name: arrays[name] for name in PART_ARRAYS})
    return Part(task, list(episodes), int(arrays["failure_count"]))


def _record_episode(suite: Suite, expert: Expert, task: Task, max_steps: int, seed: int) -> Recording | None:
    """None if the expert fails."""
    rng = np.random.default_rng([seed, NOISE_STREAM])
    noise_scale = rng.uniform(0, expert.max_action_noise)
    with closing(DefensiveCopy(suite.make_env(task.params))) as env:
        observations, actions = [env.reset(seed=seed)[0]], list[object]()
        select_action, space = expert.make_policy(env), env.action_space
        while len(actions) < max_steps and (action := select_action()) is not None:
            actions.append(action)
            if noise_scale and isinstance(space, Box):
                action = rng.normal(action, noise_scale).clip(space.low, space.high)
            observation, _, terminated, truncated, info = env.step(action)
            observations.append(observation)
            if info[expert.success_key]:
                states, frames = zip(*map(split_observation, observations), strict=True)
                return Recording(
                    Episode(np.float32(states), np.float32(actions), None, bool(terminated), 0),
                    {camera: np.stack([step[camera] for step in frames]) for camera in frames[0]},
                )
            if terminated or truncated:
                break
    return None
