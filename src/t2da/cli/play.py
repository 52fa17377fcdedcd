"""`t2da play`."""

from pathlib import Path
from typing import Annotated

import typer

from t2da.cli import options

MAX_ROWS, MAX_FEATURES = 10, 6


def play(
    run: options.Run,
    instruction: options.Instruction,
    task: Annotated[str | None, typer.Option(help="Score the episode as this task of the run.")] = None,
    param: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Score it with these environment parameters."),
    ] = None,
    video: Annotated[Path | None, typer.Option(help="Write the episode to this .mp4 or .gif.")] = None,
    suite: options.SuiteName = None,
    env: options.Env = None,
    seed: options.Seed = 0,
    force: options.Force = False,
) -> None:
    """Follow one instruction and show what happened."""
    from t2da.pipeline.playing import Player

    player = Player(run, suite, env)
    params = player.get_task_params(task, options.parse_key_values(param, "--param"))
    if not player.agent.metadata.with_goal:
        typer.echo(player.agent.interpret(instruction, force=force))
    result = player.play(instruction, params, seed, force, video)
    names = player.agent.signals.observations[:MAX_FEATURES]
    observations = result.rollout.observations
    if result.imagined:
        typer.echo("This episode is imagined: the run has no environment, so its dynamics model predicts it.")
    typer.echo(f"{'step':>6}" + "".join(f" {name:>12}" for name in names))
    for step in sorted({round(i * (len(observations) - 1) / MAX_ROWS) for i in range(MAX_ROWS + 1)}):
        typer.echo(f"{step:6}" + "".join(f" {value:12.4g}" for value in observations[step, : len(names)]))
    if result.episode_return is not None:
        optimum = "" if result.optimum is None else f" (optimum {result.optimum:.2f})"
        typer.echo(f"Return: {result.episode_return:.2f}{optimum}")
    if video:
        typer.echo(f"Video: {video}")
