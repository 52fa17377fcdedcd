"""The first stage of collecting: SAC learns the tasks, and leaves checkpoints."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from t2da.collect.checkpoints import Checkpoints
from t2da.collect.replay_buffer import Replay, Transitions
from t2da.collect.rollout_worker import RolloutWorker, draw_seed
from t2da.collect.sac import Sac
from t2da.collect.scripted_policies import Scripts
from t2da.collect.settings import CollectSettings
from t2da.collect.task_sharing import Mode
from t2da.collect.vector_env import Environments, MeasuredEpisode
from t2da.training.device import DeviceSettings
from t2da.training.updaters import StateDict, add_prefix, strip_prefix

EXPERT_EPISODES = 3
BATCHES_AT_ONCE = 16  # preparing one small batch costs almost as much as preparing these


class Learning:
    """One update is a round: play whole episodes, then learn. So no simulator state needs saving."""

    def __init__(
        self, environments: Environments, mode: Mode, settings: CollectSettings, hardware: DeviceSettings
    ) -> None:
        device = torch.device(hardware.device)
        self.bounds, self.mode, self.settings = environments.bounds, mode, settings
        self.rounds = math.ceil(settings.steps / settings.round_steps)
        self.sac = Sac(mode.members, mode.input_size, environments.action_size, settings, hardware)
        self.player = RolloutWorker(environments, mode, self.sac.actor, device)
        most_steps = (settings.steps + settings.longest_episode) * mode.simulators // mode.members
        self.scripts = Scripts(environments, settings.script_noise) if settings.imitation else None
        actions = environments.action_size
        sizes = (
            environments.observation_size,
            actions,
            len(environments.measures),
            actions * bool(self.scripts),
        )
        self.replay = Replay(mode.members, min(settings.capacity, most_steps), *sizes, device)
        self.played = np.zeros(mode.simulators, dtype=np.int64)  # steps, which run ahead to an episode's end
        self.checkpoints = Checkpoints()
        shares = np.linspace(0, 1, settings.checkpoints + 1) ** settings.spacing
        self.checkpoint_steps = np.round(shares * settings.steps)
        self.expert_returns = np.zeros(len(environments.tasks))  # measured in the last round

    def update(self, step: int) -> dict[str, Tensor | float]:
        settings = self.settings
        start = step * settings.round_steps
        stop = min(start + settings.round_steps, settings.steps)
        metrics: dict[str, Tensor | float] = {}
        if step == 0:
            self._save_checkpoint(0)
        self._explore(stop, warming_up=start < settings.warmup)
        self.sac.set_rate(settings.compute_learning_rate(start))
        updates = range(max(start, settings.warmup) * settings.updates, stop * settings.updates)
        for update, batch in zip(updates, self._batches(len(updates)), strict=True):
            metrics |= self.sac.update_critic(batch)
            if update % settings.actor_every == 0:
                metrics |= self.sac.update_actor(batch, settings.imitation_weight(start))
        if ((start < self.checkpoint_steps) & (self.checkpoint_steps <= stop)).any():
            metrics["return"] = self._save_checkpoint(stop)
        if stop == settings.steps:
            experts = self.checkpoints.experts(self.mode.member_of)
            self.expert_returns = self.player.score(experts, EXPERT_EPISODES, explore=False)
        return metrics

    def get_state(self, finished: bool) -> StateDict:
        state = add_prefix("checkpoints", self.checkpoints.state())
        state["expert_returns"] = torch.from_numpy(self.expert_returns)
        if not finished:
            state |= add_prefix("sac", self.sac.state()) | add_prefix("replay", self.replay.state())
            state["played"] = torch.from_numpy(self.played)
        return state

    def load_state(self, state: StateDict, finished: bool) -> None:
        self.checkpoints.load_state(strip_prefix("checkpoints", state))
        self.expert_returns = state["expert_returns"].numpy()
        if not finished:
            self.sac.load_state(strip_prefix("sac", state))
            self.replay.load_state(strip_prefix("replay", state))
            self.played = state["played"].numpy()

    def _batches(self, count: int) -> Iterator[Transitions]:
        for done in range(0, count, BATCHES_AT_ONCE):
            sample = self.replay.sample(min(BATCHES_AT_ONCE, count - done) * self.settings.batch)
            yield from self.mode.prepare(sample).split(self.settings.batch)

    def _warm_up(self, tasks: np.ndarray, seed: Sequence[int]) -> list[MeasuredEpisode]:
        return self.scripts.play(tasks, seed) if self.scripts else self.player.play_randomly(tasks, seed)

    def _explore(self, until: int, warming_up: bool) -> None:
        """Play until every simulator has taken `until` steps, so that short episodes starve no learner."""
        play = self._warm_up if warming_up else self.player.play_current
        tasks, seed = self.mode.choose_tasks(), draw_seed()
        turn = 0
        while (behind := self.played < until).any():
            episodes = play(tasks[behind], (seed, turn))
            self.played[behind] += [len(episode.actions) for episode in episodes]
            for episode in episodes:
                self.replay.add(self.mode.member_of[episode.task], self._transitions(episode))
            turn += 1

    def _transitions(self, episode: MeasuredEpisode) -> Transitions:
        terminated = torch.zeros(len(episode.actions), 1)
        terminated[-1] = episode.terminated
        seen = episode.observations[:-1]
        advice = self.scripts.advise(np.full(len(seen), episode.task), seen) if self.scripts else seen[:, :0]
        return Transitions(
            observations=torch.as_tensor(seen),
            actions=torch.as_tensor(self.bounds.to_unit(episode.actions)),
            rewards=torch.as_tensor(episode.rewards)[:, None],
            next_observations=torch.as_tensor(episode.observations[1:]),
            terminated=terminated,
            tasks=torch.full_like(terminated, episode.task),
            measured=torch.as_tensor(episode.measured),
            advice=torch.as_tensor(advice),
        )

    def _save_checkpoint(self, steps: int) -> float:
        """Score the actor as it would record, with drawn actions. Returns the mean over tasks."""
        weights = self.sac.actor.state_dict()
        returns = self.player.score(weights, self.settings.evaluations)
        self.checkpoints.add(weights, steps, returns)
        return float(returns.mean())
