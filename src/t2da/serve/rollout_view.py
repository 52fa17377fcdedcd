"""One rollout, reduced to what the page draws. A rollout runs in the worker process."""

from base64 import b64encode
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field

from t2da.agent import Actor
from t2da.data.tasks import Params
from t2da.errors import UserError
from t2da.pipeline.playing import Player, PlayResult
from t2da.suites import Simulator, Suite

View = Literal["path", "video", "plots", "chunk"]
MAX_POINTS, MAX_FEATURES = 400, 12
NullableFloats = list[float | None]  # a value that is not finite is sent as null


class Series(BaseModel):
    name: str
    kind: Literal["observation", "action", "reward"]
    values: NullableFloats


class Scene(BaseModel):
    steps: list[int] = Field(description="The step indices of `path` and `series`, subsampled if long.")
    series: list[Series]
    path: list[NullableFloats] | None = None
    goal: tuple[float, float] | None = None
    video: str | None = Field(None, description="A data URL.")
    note: str | None
    episode_return: float | None = Field(None, description="Only if the request names the task.")
    optimum: float | None = None
    imagined: bool = Field(False, description="Whether the learned dynamics model replaced an environment.")


def select_view(player: Player) -> View:
    """No model predicts frames, so an agent with cameras and no environment has no rollouts."""
    simulator = player.simulator
    if not simulator and player.agent.signals.images:
        return "chunk"
    if simulator and simulator.evaluation_spec.path_axes:
        return "path"
    return "video" if isinstance(simulator, Suite) and simulator.renders else "plots"


def load_rollout_function(run: Path, suite: str | None, env: str | None) -> Callable[..., Scene]:
    player = Player(run, suite, env)
    _ = player.agent.instruction_processor.encoder  # load it before the first request
    return partial(compute_rollout_view, player)


def compute_rollout_view(player: Player, instruction: str, params: Params | None, seed: int) -> Scene:
    play, simulator = partial(player.play, instruction, params, seed), player.simulator
    video, note = None, None
    if select_view(player) == "video":
        try:
            result, video = _record_video(play)
        except UserError as error:  # raised again unless rendering was the cause
            result, note = play(), f"No video: {error}"
    else:
        result = play()
    is_user_env = simulator and not isinstance(simulator, Suite)
    if is_user_env and params is None and any(task.params for task in player.tasks.values()):
        note = "No task is chosen, so the environment runs with the parameters of the run's first task."
    rollout, features = result.rollout, player.agent.signals
    length = len(rollout.actions)
    steps = np.linspace(0, length, min(length + 1, MAX_POINTS)).round().astype(int)
    columns = [
        ("observation", features.observations, rollout.observations[steps]),
        ("action", features.actions, rollout.actions[steps[:-1]]),
    ]
    if result.episode_return is not None:
        columns.append(("reward", ("reward",), rollout.rewards[steps[:-1], None]))
    spec = (simulator or Simulator).evaluation_spec
    axes = spec.path_axes
    return Scene(
        steps=steps.tolist(),
        series=[series for column in columns for series in _create_series(*column)],
        path=rollout.observations[steps][:, axes].tolist() if axes else None,
        goal=None if params is None else spec.get_goal_position(params),
        video=video,
        note=note,
        episode_return=result.episode_return,
        optimum=result.optimum,
        imagined=result.imagined,
    )


def compute_chunk_view(actor: Actor, observation: Any, action_names: Sequence[str]) -> Scene:
    """The actions that `actor` predicts from one observation. Each is drawn until the next step."""
    actions = actor.predict_chunk(observation).reshape(-1, len(action_names))
    return Scene(
        steps=list(range(len(actions) + 1)),
        series=_create_series("action", action_names, np.concatenate([actions, actions[-1:]])),
        note="The state is outside the training data's range." if actor.outside else None,
    )


def _create_series(kind: str, names: Sequence[str], values: np.ndarray) -> list[Series]:
    return [
        Series.model_validate({"name": name, "kind": kind, "values": values[:, index].tolist()})
        for index, name in enumerate(names[:MAX_FEATURES])
    ]


def _record_video(play: Callable[..., PlayResult]) -> tuple[PlayResult, str]:
    media_type, suffix = ("video", "mp4") if find_spec("imageio_ffmpeg") else ("image", "gif")
    with TemporaryDirectory() as directory:
        file = Path(directory, f"episode.{suffix}")
        return play(video=file), f"data:{media_type}/{suffix};base64,{b64encode(file.read_bytes()).decode()}"
