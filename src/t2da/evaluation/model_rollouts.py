"""An agent's rollouts in the run's dynamics model, for runs with no environment."""

import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from t2da.agent import Agent
from t2da.agent.migrations import migrate_dynamics_weights
from t2da.data.processors import Normalizer
from t2da.data.trajectory_buffer import TrajectoryBuffer
from t2da.errors import UserError
from t2da.evaluation.rollouts import ActionFunction, Rollout
from t2da.improvement.ensemble import DELTA_INPUTS, REWARD_INPUTS, DynamicsEnsemble
from t2da.improvement.rollouts import ModelRollouts, run_model_rollouts
from t2da.training.checkpoint import read_tensors, write_tensors
from t2da.training.updaters import add_prefix, strip_prefix

DYNAMICS_MODEL_FILE = "imagination.safetensors"  # within a run
MAX_MODEL_STEPS = 200
STORED_INITIAL_STATES = 64


@torch.no_grad()
def run_agent_in_model(
    policy: ActionFunction,
    ensemble: DynamicsEnsemble,
    normalizer: Normalizer,
    initial_states: Tensor,
    tasks: Tensor,
    steps: int,
) -> ModelRollouts:
    """Each of M members rolls out (B, O) `initial_states` on (B, D) `tasks`. `policy` gets M * B rows."""
    tasks = tasks.expand(ensemble.members, -1, -1)
    previous: list[Tensor] = []  # the last states and actions

    def select_actions(states: Tensor, time: int) -> Tensor:
        rewards = None
        if previous:
            rewards = (
                normalizer.denormalize_rewards(ensemble.reward(*previous, states, tasks))
                .flatten()
                .cpu()
                .numpy()
            )
        observations = normalizer.denormalize_observations(states).flatten(0, 1).cpu().numpy()
        actions = torch.from_numpy(policy(observations, rewards)).to(states.device)
        previous[:] = states, normalizer.normalize_actions(actions).view(*tasks.shape[:2], -1)
        return previous[1]

    return run_model_rollouts(
        ensemble, normalizer, select_actions, initial_states, tasks, steps, stochastic=True
    )


@dataclass(frozen=True)
class DynamicsModel:
    ensemble: DynamicsEnsemble
    normalizer: Normalizer
    initial_observations: Tensor  # (n, O), in the data's units
    steps: int

    def run_episode(self, policy: ActionFunction, task: np.ndarray, seed: int) -> Rollout:
        """The rollout of the last member, which improvement never optimizes against."""
        normalizer, initial = self.normalizer, self.initial_observations
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            state = normalizer.normalize_observations(initial[torch.randint(len(initial), (1,))])
            tasks = torch.from_numpy(task)[None]
            rollouts = run_agent_in_model(policy, self.ensemble, normalizer, state, tasks, self.steps)
        return Rollout(
            normalizer.denormalize_observations(rollouts.states[-1, 0]).numpy(),
            normalizer.denormalize_actions(rollouts.actions[-1, 0]).numpy(),
            normalizer.denormalize_rewards(rollouts.rewards[-1, 0]).numpy(),
            terminated=False,
        )


def save_dynamics_model(path: Path, ensemble: DynamicsEnsemble, buffer: TrajectoryBuffer, width: int) -> None:
    rows = buffer.first_observations[:: len(buffer.lengths) // STORED_INITIAL_STATES + 1]
    tensors = add_prefix("ensemble", ensemble.state_dict()) | {"starts": buffer.observations[rows]}
    tensors |= add_prefix("normalizer", buffer.normalizer.state_dict())  # augmentation refits the agent's
    steps = min(buffer.max_length, MAX_MODEL_STEPS)
    write_tensors(path, tensors, {"members": ensemble.members, "width": width, "steps": steps})


def save_missing_model_reason(path: Path, reason: str) -> None:
    write_tensors(path, {}, {"obstacle": reason})


def load_dynamics_model(path: Path, agent: Agent) -> DynamicsModel:
    """Raises UserError with the reason if the run has no model."""
    advice = "Pass --suite or --env to run in an environment."
    if not path.is_file():
        raise UserError(f"There is no environment, and no dynamics model at {path}. {advice}")
    tensors, metadata = read_tensors(path)
    if "obstacle" in metadata:
        raise UserError(
            f"This run has no environment and no dynamics model: {metadata['obstacle']}. {advice}"
        )
    normalizer, members = copy.deepcopy(agent.inference_model.normalizer), metadata["members"]
    normalizer.load_state_dict(strip_prefix("normalizer", tensors), strict=False)  # format 1 runs have none
    with torch.random.fork_rng(devices=[]):  # the input masks are loaded with the weights
        masks = REWARD_INPUTS[:1] * members, DELTA_INPUTS[:1] * members
        ensemble = DynamicsEnsemble(normalizer.schema, agent.metadata.task_size, metadata["width"], *masks)
    ensemble.load_state_dict(migrate_dynamics_weights(strip_prefix("ensemble", tensors)))
    return DynamicsModel(ensemble, normalizer, tensors["starts"], metadata["steps"])
