"""Compare a graph in onnxruntime with the PyTorch agent, and time it."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from t2da.agent import Agent
from t2da.errors import UserError
from t2da.runtime import Actor
from t2da.runtime.backend import BackendSpec
from t2da.runtime.images import resize_frame
from t2da.runtime.onnx_backend import OnnxBackend

TOLERANCE = 1e-4  # for actions within [-1, 1]; it scales with larger bounds, as float32 rounding does
EPISODE_COUNT, MAX_STEPS, MAX_CAMERA_STEPS = 3, 500, 100
NOISE_SHAPE = 8, 8, 3  # upscaled to a frame; pooling would average finer noise to a constant
OUTLIER_INTERVAL = 5  # steps between observations that are outside the data's range


@dataclass(frozen=True)
class VerificationResult:
    steps: int
    largest_difference: float  # between actions, in the data's units
    median_seconds: float  # of a step on one thread
    worst_seconds: float


class TimedBackend(OnnxBackend):
    """Records the duration of each step."""

    def __init__(self, graph: bytes, spec: BackendSpec) -> None:
        super().__init__(graph, spec)
        self.durations: list[float] = []

    def run_step(self, *inputs: np.ndarray) -> list[np.ndarray]:
        start = time.perf_counter()
        outputs = super().run_step(*inputs)
        self.durations.append(time.perf_counter() - start)
        return outputs


def verify_graph(graph: bytes, agent: Agent) -> VerificationResult:
    """Raises unless the two agree on synthetic episodes, twice as long as those in training."""
    backend, processor = TimedBackend(graph, agent.spec), agent.instruction_processor
    tolerance, differences = TOLERANCE * np.abs(agent.action_bounds).max(0).clip(min=1), []
    for seed, embedding in enumerate(processor.task_embeddings[:EPISODE_COUNT].numpy()):
        reference = agent.create_actor(embedding, seed)
        exported = Actor(backend, processor.embed_instructions, embedding, seed)
        steps = list(_generate_episode(agent, seed))
        expected_steps = list(_run_actor(reference, steps, agent.remembers))
        for (action, outside), (expected, expected_outside) in zip(
            _run_actor(exported, steps, agent.remembers), expected_steps, strict=True
        ):
            differences.append(abs(action - expected))
            if not (differences[-1] <= tolerance).all() or outside != expected_outside:
                raise UserError(
                    f"The graph disagrees with the agent, so nothing was written: it gave {action} "
                    f"(outside: {outside}) for {expected} (outside: {expected_outside}). "
                    "Try other versions of torch, onnxscript and onnxruntime."
                )
    durations = backend.durations
    return VerificationResult(
        len(durations), float(np.max(differences)), float(np.median(durations)), max(durations)
    )


def _run_actor(
    actor: Actor, steps: list[tuple[Any, float]], restart_midway: bool
) -> Iterator[tuple[np.ndarray, bool]]:
    for index, step in enumerate(steps):
        if restart_midway and index == len(steps) // 2:
            actor.finish(*step)
            actor.reset()
        yield actor.act(*step), bool(actor.outside)


def _generate_episode(agent: Agent, seed: int) -> Iterator[tuple[Any, float]]:
    """Random observations, frames and rewards on the data's scale."""
    normalizer = agent.inference_model.normalizer
    low, high = normalizer.observation_low.cpu().numpy(), normalizer.observation_high.cpu().numpy()
    categories = dict(agent.signals.categories)
    rng = np.random.default_rng([seed, 1])  # independent of the policy's noise
    max_steps = MAX_CAMERA_STEPS if agent.spec.image_shapes else MAX_STEPS
    for step in range(min(2 * agent.metadata.episode_steps + OUTLIER_INTERVAL, max_steps)):
        margin = 0.5 * (high - low) * ((step + 1) % OUTLIER_INTERVAL == 0)
        observation = rng.uniform(low - margin, high + margin)
        for index, name in enumerate(agent.signals.observations):
            if name in categories and not margin[index]:
                observation[index] = rng.choice(categories[name])
        frames = {
            key: resize_frame(rng.integers(0, 256, NOISE_SHAPE, np.uint8), shape)
            for key, shape in agent.spec.image_shapes.items()
        }
        entries = dict(zip(agent.signals.observations, observation, strict=True))
        reward = rng.normal(normalizer.reward_mean.item(), normalizer.reward_scale.item())
        yield entries | frames if frames else observation, reward
