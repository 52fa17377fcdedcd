"""t2da's default agent for MT10's sizes and instructions. Its time is independent of the weights."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

import t2da
from benchmarks.speed.jobs import time_action
from t2da.data.dataset import Dataset
from t2da.data.episodes import Episode, Episodes
from t2da.data.frame_cache import store_frames
from t2da.suites.metaworld_vision import CAMERA, FEATURES, IMAGE_SIZE, MT10

EPISODE_STEPS = 80  # about the median of MT10's demonstrations, which sets the default chunk


def train_agent(run: str) -> None:
    """One gradient step on random episodes."""
    rng, tasks = np.random.default_rng(0), tuple(task for task in MT10.list_tasks() if task.split == "train")
    frames = store_frames(
        rng.integers(256, size=(EPISODE_STEPS + 1, IMAGE_SIZE, IMAGE_SIZE, 3), dtype=np.uint8)
    )
    values = rng.uniform(-1, 1, (len(tasks), 2, EPISODE_STEPS + 1, 4)).astype(np.float32)
    episodes = [
        Episode(states, actions[1:], None, True, task, frames={CAMERA: frames})
        for task, (states, actions) in enumerate(values)
    ]
    settings = dict.fromkeys(("world.steps", "language.steps", "policy.steps"), 1)
    settings |= {"language.refusal": False, "language.rewordings": False, "evaluation.report": False}
    settings = {
        f"policy.{key}": value for key, value in MT10.defaults["fast"]["transformer"].items()
    } | settings
    t2da.train(Dataset(tasks, Episodes.concatenate_episodes(episodes), FEATURES), run, settings=settings)


def time_inference(run: str, sides: Sequence[int]) -> Iterator[dict[str, dict[str, float]]]:
    """`act` as the first step of an episode, which always runs the network. It includes resizing."""
    agent, rng = t2da.load(run), np.random.default_rng(0)
    actor = agent.instruct(agent.metadata.instructions[0], force=True)
    weights = sum(weight.numel() for weight in agent.inference_model.policy.parameters())

    def time_side(side: int) -> dict[str, float]:
        observation = {CAMERA: rng.integers(256, size=(side, side, 3), dtype=np.uint8), "state": np.zeros(4)}
        seconds = time_action(partial(actor.act, observation), actor.reset, 1, 50)
        return {"seconds": seconds, "weights": weights, "chunk": agent.spec.chunk_size}

    while True:
        yield {str(side): time_side(side) for side in sides}
