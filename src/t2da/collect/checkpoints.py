"""Actor checkpoints saved during SAC training, and their selection for each dataset quality."""

import numpy as np
import torch

from t2da.collect.settings import Quality
from t2da.training.updaters import StateDict, add_prefix, strip_prefix

MEDIUM_TOLERANCE = 0.2  # fraction of the range from the untrained return to the best


class Checkpoints:
    """K actors of M members, each evaluated on all T tasks. The first is untrained."""

    def __init__(self) -> None:
        self.weights: list[StateDict] = []  # each (M, ...), on the CPU
        self.steps: list[int] = []  # per environment
        self.returns: list[list[float]] = []  # (K, T)

    def add_checkpoint(self, weights: StateDict, steps: int, returns: np.ndarray) -> None:
        self.weights.append({name: weight.to("cpu", copy=True) for name, weight in weights.items()})
        self.steps.append(steps)
        self.returns.append(returns.tolist())

    def gather_weights(self, checkpoints: np.ndarray, members: np.ndarray) -> StateDict:
        """An actor whose i-th member is `members[i]` at `checkpoints[i]`; one member if all are equal."""
        pairs = list(zip(checkpoints, members, strict=True))
        pairs = pairs[:1] if len(set(pairs)) == 1 else pairs
        return {
            name: torch.stack([self.weights[checkpoint][name][member] for checkpoint, member in pairs])
            for name in self.weights[0]
        }

    def select_experts(self, task_members: np.ndarray) -> StateDict:
        """For each of (T,) tasks, its member at the checkpoint with that member's best mean return."""
        returns = np.array(self.returns)
        best = [returns[:, task_members == member].mean(axis=1).argmax() for member in task_members]
        return self.gather_weights(np.array(best), task_members)

    def get_state(self) -> StateDict:
        state = {"steps": torch.tensor(self.steps), "returns": torch.from_numpy(np.array(self.returns))}
        for index, weights in enumerate(self.weights):
            state |= add_prefix(str(index), weights)
        return state

    def load_state(self, state: StateDict) -> None:
        self.steps, self.returns = state["steps"].tolist(), state["returns"].tolist()
        self.weights = [strip_prefix(str(index), state) for index in range(len(self.steps))]


def plan_episodes(quality: Quality, returns: np.ndarray, episode_count: int) -> np.ndarray:
    """(K, T) learning curves -> (episode_count, T) checkpoint indices (the paper's Appendix B.2)."""
    checkpoint_count, task_count = returns.shape
    if quality == "mixed":  # equal fractions, in training order
        indices = np.linspace(0, checkpoint_count, episode_count).astype(np.int64)
        return np.tile(indices.clip(max=checkpoint_count - 1)[:, None], (1, task_count))
    if quality == "medium":
        return np.stack([_select_medium_checkpoints(curve, episode_count) for curve in returns.T], axis=1)
    return np.tile(returns.argmax(axis=0), (episode_count, 1))


def _select_medium_checkpoints(curve: np.ndarray, episode_count: int) -> np.ndarray:
    """(K,) -> (episode_count,). The target is the midpoint of the untrained and the best return."""
    gaps = curve - (curve[0] + curve.max()) / 2
    if abs(gaps).min() <= MEDIUM_TOLERANCE * (curve.max() - curve[0]):
        return np.full(episode_count, abs(gaps).argmin())
    # No checkpoint is near the midpoint, so mix the nearest on each side.
    below, above = np.where(gaps < 0, gaps, -np.inf).argmax(), np.where(gaps > 0, gaps, np.inf).argmin()
    below_count = round(episode_count * gaps[above] / (gaps[above] - gaps[below]))
    return np.where(np.arange(episode_count) < below_count, below, above)
