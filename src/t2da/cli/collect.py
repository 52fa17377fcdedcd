"""`t2da collect`."""

from pathlib import Path
from typing import Annotated

import typer

from t2da.cli import options


def collect(
    out: Annotated[Path, typer.Option(help="The dataset's directory.")],
    suite: Annotated[str | None, typer.Argument(help="A suite's name. Leave it out with --env.")] = None,
    env: options.Env = None,
    quality: Annotated[str | None, typer.Option(help="mixed (the default), medium or expert.")] = None,
    tasks: Annotated[
        Path | None, typer.Option(help="A task table, instead of the suite's own tasks.")
    ] = None,
    preset: options.Preset = "fast",
    seed: options.Seed = 0,
    device: options.Device = "auto",
    overrides: options.Overrides = None,
) -> None:
    """Make an offline dataset with SAC. The same command again resumes."""
    settings = options.parse_key_values(overrides, "--set") | (
        {"collect.quality": quality} if quality else {}
    )
    with options.handle_interrupt():
        from t2da.pipeline.collect import collect_data

        dataset = collect_data(
            suite, out=out, env=env, tasks=tasks, preset=preset, seed=seed, device=device, settings=settings
        )
    returns = dataset.episodes.compute_returns()
    summary = "" if returns is None else f" with mean return {returns.mean():.2f}"
    typer.echo(f"{len(dataset.episodes)} episodes{summary}: {out}")
