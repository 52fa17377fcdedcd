"""`t2da eval`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from t2da.cli import options

REFERENCE_LABELS = {
    "headline_return": "the paper's tasks",
    "tier_mean_return": "mean of tiers",
    "optimum": "optimum",
    "swapped_return": "swapped instructions",
    "blank_return": "blank images",
    "still_return": "zero actions",
}


def evaluate(
    run: options.Run,
    split: Annotated[str | None, typer.Option(help="test (the default), validation, train or fresh.")] = None,
    tasks: Annotated[
        Path | None, typer.Option(help="A task table to score instead of the run's own.")
    ] = None,
    episodes: Annotated[
        int | None, typer.Option(min=1, help="Independent repeats of each task; the run's own by default.")
    ] = None,
    trial: Annotated[
        int | None, typer.Option(min=1, help="Episodes in a repeat, for a baseline that learns across them.")
    ] = None,
    controls: Annotated[
        bool, typer.Option(help="Also run the controls, such as swapped instructions.")
    ] = True,
    suite: options.SuiteName = None,
    env: options.Env = None,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    as_json: options.AsJson = False,
) -> None:
    """Zero-shot returns, on the test tasks by default."""
    from t2da.pipeline.evaluate import evaluate as evaluate_run

    metrics = evaluate_run(
        run,
        split=split,
        tasks=tasks,
        episodes=episodes,
        trial=trial,
        seed=seed,
        suite=suite,
        env=env,
        device=device,
        controls=controls,
    )
    if as_json:
        typer.echo(json.dumps(metrics, indent=2))
        return
    for row in metrics["tasks"]:
        refused = " (would be refused)" if row["refusal"] else ""
        extra_metrics = "".join(f"{name} {row[name]:.2f}  " for name in metrics.get("reported", ()))
        typer.echo(f"{row['return']:10.2f}  {extra_metrics}{row['task']}  {row['instruction']!r}{refused}")
    typer.echo(format_metrics(metrics, metrics["split"] or "given"))


def format_metrics(metrics: dict[str, Any], label: str) -> str:
    names = {name: name for name in metrics.get("reported", ())} | REFERENCE_LABELS
    if metrics["trial"] > 1:
        names = {"first_episode_return": f"first of {metrics['trial']} episodes"} | names
    references = [f"{name} {metrics[key]:.2f}" for key, name in names.items() if metrics.get(key) is not None]
    references += [f"{tier} {value:.2f}" for tier, value in metrics.get("tier_returns", {}).items()]
    return (
        f"Mean return on {len(metrics['tasks'])} {label} tasks: {metrics['mean_return']:.2f} "
        f"({', '.join(references)}; {metrics['refused']} would be refused)"
    )
