"""The episode state of an agent on one task, or on a batch of tasks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from t2da.errors import UserError
from t2da.runtime.backend import Backend
from t2da.runtime.observations import parse_observation
from t2da.runtime.validation import parse_rows

# (instructions, force, goal) -> (D,) for one instruction, or (B, D) for a list
EmbedFunction = Callable[[str | Sequence[str], bool, Any], np.ndarray]


class Actor:
    """A call that raises leaves the actor unchanged. An actor belongs to one thread at a time."""

    def __init__(
        self, backend: Backend, embed: EmbedFunction, task_embeddings: np.ndarray, seed: int | None
    ) -> None:
        """With (B, D) `task_embeddings` the actor takes and returns batches, and with (D,) single rows."""
        self._backend, self._spec, self._embed = backend, backend.spec, embed
        self._task_embeddings = np.atleast_2d(task_embeddings)
        self._batch_size = len(task_embeddings) if task_embeddings.ndim == 2 else None
        self._rng = np.random.default_rng(seed)
        self._zero_reward, self._empty_noise = self._create_zeros(1), self._create_zeros(0)
        self._initial_memory = self._create_zeros(self._spec.memory_size)
        self.reset()

    def reset(self) -> None:
        """Start a new episode of the same task. Only finished episodes can be remembered."""
        self._memory, self._started = self._initial_memory, False
        self._last_action = self._create_zeros(len(self._spec.action_names))
        self._out_of_range = np.zeros(len(self._memory), bool)

    def instruct(self, instruction: str | Sequence[str], *, force: bool = False, goal: Any = None) -> None:
        """Switch to a new task, and clear the memory."""
        embeddings, task_count = np.atleast_2d(self._embed(instruction, force, goal)), len(self._memory)
        if len(embeddings) not in (1, task_count):
            raise UserError(f"This actor has {task_count} tasks, but got {len(embeddings)} instructions.")
        self._task_embeddings = embeddings.repeat(task_count // len(embeddings), 0)
        self._initial_memory = np.zeros_like(self._initial_memory)
        self.reset()

    def act(self, observation: Any, reward: Any = None, *, applied: Any = None) -> np.ndarray:
        """The next action, in the data's units. Discrete actions are int64, and a single one has no axis.

        `observation` is array-like, or a dict by feature name with an RGB frame of any size for each camera.
        `reward` is the last step's. `applied` is the action executed in the last step, if it was not this
        actor's.
        """
        self._run_step(self._memory, observation, reward, applied)
        return self._format_actions(self._last_action)

    def predict_chunk(self, observation: Any, reward: Any = None, *, applied: Any = None) -> np.ndarray:
        """(chunk_size, A) the next actions, all predicted from `observation`, for the caller to execute.

        It takes the arguments of `act`. It discards the chunk that `act` was executing.
        """
        spec, memory = self._spec, self._memory.copy()
        if spec.chunk_size == 1:
            self._run_step(memory, observation, reward, applied)
            return self._format_actions(self._last_action[:, None])
        start = spec.memory_size - spec.chunk_size * len(spec.action_names)
        memory[:, start - 1] = 0
        self._run_step(memory, observation, reward, applied)
        self._memory[:, start - 1] = 0
        return self._format_actions(self._memory[:, start:].reshape(len(memory), spec.chunk_size, -1))

    def _run_step(self, memory: np.ndarray, observation: Any, reward: Any, applied: Any) -> None:
        spec, noise = self._spec, self._empty_noise
        transition, frames = self._parse_transition(observation, reward, applied, spec.needs_rewards)
        if spec.noise_size:
            noise = self._rng.standard_normal((len(noise), spec.noise_size), dtype=np.float32)
        action, memory, outside = self._backend.run_step(
            memory, self._task_embeddings, *transition, noise, *frames
        )
        if np.count_nonzero(np.isnan(action)):
            raise UserError(
                "The policy gave no valid action. `reward` is probably far outside the data's range."
            )
        self._last_action, self._memory, self._out_of_range, self._started = action, memory, outside, True

    def _format_actions(self, actions: np.ndarray) -> np.ndarray:
        if self._spec.has_discrete_actions:
            actions = (actions[..., 0] if actions.shape[-1] == 1 else actions).astype(np.int64)
        return (actions[0] if self._batch_size is None else actions).copy()

    def finish(self, observation: Any, reward: Any = None, *, applied: Any = None, ended: Any = None) -> None:
        """Report an episode's last step. A policy that learns across episodes keeps it through `reset`.

        In a batch whose episodes end at different steps, `ended` flags those that end now.
        """
        spec = self._spec
        transition, _ = self._parse_transition(
            observation, reward, applied, spec.remembers and spec.reads_rewards
        )
        mask = True if ended is None else parse_rows(ended, ("ended",), self._batch_size, "ended flag") > 0
        if spec.remembers:
            memory = self._backend.finish_episode(self._memory, *transition)
            self._initial_memory = np.where(mask, memory, self._initial_memory)

    @property
    def outside(self) -> bool | np.ndarray:
        """Whether the last observation was outside the training data's range."""
        return bool(self._out_of_range[0]) if self._batch_size is None else self._out_of_range

    def _parse_transition(
        self, observation: Any, reward: Any, applied: Any, needs_reward: bool
    ) -> tuple[tuple[np.ndarray, np.ndarray, np.ndarray], list[np.ndarray]]:
        """The observation vector, the action that led to it and that action's reward; then the frames."""
        spec, batch_size = self._spec, self._batch_size
        if reward is None and self._started and needs_reward:
            raise UserError(
                "This agent infers its task from rewards, so it needs each step's reward: pass `reward`."
                if spec.reads_rewards
                else "This agent is conditioned on the return-to-go, so it needs each step's reward: pass "
                "`reward` to act, or train a T2DA policy with the fast preset, which needs none."
            )
        vector, frames = parse_observation(observation, spec, batch_size)
        reward = (
            self._zero_reward if reward is None else parse_rows(reward, ("reward",), batch_size, "reward")
        )
        if applied is None:
            return (vector, self._last_action, reward), frames
        return (vector, parse_rows(applied, spec.action_names, batch_size, "applied action"), reward), frames

    def _create_zeros(self, size: int) -> np.ndarray:
        return np.zeros((len(self._task_embeddings), size), np.float32)
