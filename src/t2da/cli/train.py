"""`t2da train`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from t2da.cli import options
from t2da.cli.evaluate import format_metrics
from t2da.files import read_json


def train(
    source: Annotated[str, typer.Argument(help="A suite's name, or a path to data.")],
    out: Annotated[Path, typer.Option(help="The run's directory.")],
    suite: options.SuiteName = None,
    env: options.Env = None,
    policy: Annotated[
        str | None,
        typer.Option(
            help="transformer (the default), diffuser or reflex; a baseline (csro, unicorn, ad, bc-z, baku, "
            "prompt-dt, meta-dt, meta-diffuser, dt, dd); or one that a package adds."
        ),
    ] = None,
    preset: options.Preset = "fast",
    text_encoder: Annotated[str | None, typer.Option(help="A Hugging Face name or a directory.")] = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    config: Annotated[Path | None, typer.Option(help="A TOML file of settings.")] = None,
    overrides: options.Overrides = None,
    initial_agent: Annotated[
        Path | None, typer.Option(help="A saved agent, or its run, to fine-tune on SOURCE.")
    ] = None,
) -> None:
    """Train an agent, evaluate it and write a report. The same command again resumes."""
    with options.handle_interrupt():
        from t2da.pipeline.run_directory import REPORT_FILE, RESULTS_FILE
        from t2da.pipeline.train import train as train_agent

        train_agent(
            source,
            out,
            suite=suite,
            env=env,
            policy=policy,
            preset=preset,
            text_encoder=text_encoder,
            seed=seed,
            device=device,
            config=config,
            settings=options.parse_key_values(overrides, "--set"),
            initial_agent=initial_agent,
        )
    if int(os.environ.get("RANK", 0)):  # of the processes of `accelerate launch`, only the first prints
        return
    results_path = out.expanduser() / RESULTS_FILE  # another version's run is not completed
    results = read_json(results_path) if results_path.exists() else {}
    for key, label in (("scores", results.get("split", "")), ("fresh", "fresh")):
        if key in results:
            typer.echo(format_metrics(results[key], label))
    if evaluation := results.get("trust"):
        typer.echo(format_offline_evaluation(evaluation))
    if (out.expanduser() / REPORT_FILE).exists():
        typer.echo(f"Report: {out / REPORT_FILE}")


def format_offline_evaluation(evaluation: dict[str, Any]) -> str:
    from t2da.evaluation.offline_checks import GROUPS

    lines = [f"No estimate of the return: {evaluation['no_estimate']}."] if evaluation["no_estimate"] else []
    lines += [
        f"Estimated return on {GROUPS[name]}: {estimate['mean_return']:.2f} ± {estimate['spread']:.2f} "
        f"(logs {estimate['logged_return']:.2f})"
        for name, group in evaluation["groups"].items()
        if (estimate := group["estimate"])
    ]
    return "\n".join([*lines, f"Verdict: {evaluation['outcome']}. {evaluation['reason']}"])
