"""`t2da settings`."""

import typer

from t2da.cli import options


def settings(
    suite: options.SuiteName = None,
    policy: options.PolicyName = "transformer",
    preset: options.Preset = "fast",
) -> None:
    """Print every setting with its value and meaning, as a file that --config takes."""
    from t2da.pipeline.run_directory import resolve_simulator
    from t2da.pipeline.settings import resolve_settings

    typer.echo(resolve_settings(preset, policy, simulator=resolve_simulator(suite, None)).to_toml())
