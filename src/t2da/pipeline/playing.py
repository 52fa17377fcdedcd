"""Run one instruction in a run's environment or dynamics model. The task is never inferred from it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from t2da.agent.serialization import load
from t2da.data.tasks import Params, Task
from t2da.errors import UserError, make_unknown_name_error
from t2da.evaluation.env_checker import check_spaces
from t2da.evaluation.model_rollouts import DYNAMICS_MODEL_FILE, DynamicsModel, load_dynamics_model
from t2da.evaluation.rollouts import Rollout, get_goals, make_action_function, run_rollouts
from t2da.pipeline.run_directory import RunDirectory
from t2da.suites import Suite
from t2da.training.progress import console


@dataclass(frozen=True)
class PlayResult:
    rollout: Rollout
    episode_return: float | None  # None where the task is unknown, so that the rewards are undefined
    optimum: float | None
    imagined: bool = False  # in the run's dynamics model, since there is no environment


class Player:
    def __init__(self, run: Path | str, suite: str | None = None, env: str | None = None) -> None:
        directory = RunDirectory(Path(run).expanduser())
        self.agent, manifest = load(directory.path), directory.read_manifest()
        self.simulator = directory.get_simulator(suite, env, self.agent.signals)
        self._directory = directory.path
        self.tasks = {task.name: task for task in (manifest.tasks if manifest else ())}

    def get_task_params(self, task: str | None, params: Mapping[str, str]) -> Params | None:
        """From a task's name, or from values as typed. None if neither is given."""
        if task is not None and task not in self.tasks:
            raise make_unknown_name_error("task", task, self.tasks)
        if isinstance(self.simulator, Suite):
            for key in params.keys() - (defaults := self.simulator.get_default_params()).keys():
                raise make_unknown_name_error("parameter", key, defaults)
        if task is None and not params:
            return None
        return {
            **(self.tasks[task].params if task else {}),
            **{key: _parse_value(params[key]) for key in params},
        }

    def play(
        self,
        instruction: str,
        params: Params | None = None,
        seed: int = 0,
        force: bool = False,
        video: Path | None = None,
    ) -> PlayResult:
        """With no environment, it runs in the dynamics model. Without a renderer, `video` gets a plot."""
        if video:  # importing matplotlib is slow
            from t2da.report.video import (
                can_render,
                check_video_path,
                save_rollout_animation,
                save_rollout_video,
            )

            video = check_video_path(video)
        simulator = self.simulator
        if simulator is None:
            return self._run_in_model(instruction, params, seed, force, video)
        goals = None if params is None else get_goals(self.agent, simulator, [params])
        policy = make_action_function(self.agent, [instruction], seed, force, goals)
        if params is None and self.agent.needs_rewards:
            raise UserError("This agent needs rewards while it acts, so specify the task: --task or --param.")
        if params is None and not simulator.evaluation_spec.has_one_scene:
            raise UserError(
                f"Each task of {simulator.name} has a scene of its own, so specify one: --task or --param."
            )
        # Any task's environment will do when the rewards are unused.
        default_params = next(
            (task.params for task in self.tasks.values() if task.params), simulator.get_default_params()
        )
        scene = default_params if params is None else params
        if params is None and default_params and not isinstance(simulator, Suite):
            console.print(
                f"The environment runs with {dict(scene)}. If these affect its dynamics, pass --task or "
                "--param."
            )
        check_spaces(simulator, [Task(instruction, "test", (instruction,), scene)], self.agent.signals)
        if video and can_render(simulator, scene):
            rollout = save_rollout_video(video, policy, simulator, scene, instruction, seed)
        else:
            rollout = run_rollouts(policy, simulator, [scene], seed)[0]
            if video:
                goal = None if params is None else simulator.evaluation_spec.get_goal_position(params)
                save_rollout_animation(
                    video, rollout, instruction, self.agent.signals, simulator.evaluation_spec.path_axes, goal
                )
        if params is None:
            return PlayResult(rollout, None, None)
        optimum = simulator.evaluation_spec.compute_optimal_return(params)
        return PlayResult(rollout, float(rollout.rewards.sum()), optimum)

    @cached_property
    def dynamics_model(self) -> DynamicsModel:
        """Raises UserError, with the reason, where the run has none."""
        return load_dynamics_model(self._directory / DYNAMICS_MODEL_FILE, self.agent)

    def _run_in_model(
        self, instruction: str, params: Params | None, seed: int, force: bool, video: Path | None
    ) -> PlayResult:
        dynamics_model = self.dynamics_model
        if params is not None:
            raise UserError(
                "Only an environment can score a task: pass --suite or --env, or drop --task and --param to "
                "run the dynamics model."
            )
        policy = make_action_function(
            self.agent, [instruction] * dynamics_model.ensemble.members, seed, force
        )
        rollout = dynamics_model.run_episode(policy, self.agent.embed(instruction, force=force), seed)
        if video:
            from t2da.report.video import save_rollout_animation

            save_rollout_animation(
                video, rollout, f"Model rollout, not real: {instruction}", self.agent.signals
            )
        return PlayResult(rollout, None, None, imagined=True)


def _parse_value(text: str) -> float | int | bool | str:
    with suppress(ValueError):
        return json.loads(text.lower()) if text.lower() in ("true", "false") else int(text)
    with suppress(ValueError):
        return float(text.replace("−", "-"))
    return text
