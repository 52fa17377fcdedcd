"""`t2da export`."""

from pathlib import Path
from typing import Annotated

import typer

from t2da.cli import options
from t2da.errors import UserError

BOUND_METAVAR = "[ACTION=]VALUE"


def export(
    run: options.Run,
    out: Annotated[Path | None, typer.Option(help="The directory to export to.")] = None,
    low: Annotated[
        list[str] | None,
        typer.Option(metavar=BOUND_METAVAR, help="Raise the lower bound of one action, or of all."),
    ] = None,
    high: Annotated[
        list[str] | None,
        typer.Option(metavar=BOUND_METAVAR, help="Lower the upper bound of one action, or of all."),
    ] = None,
    bundle: Annotated[
        bool,
        typer.Option(
            "--bundle-text-model",
            help="Copy the base text model into the agent's directory, for use offline.",
        ),
    ] = False,
    policy_only: Annotated[
        bool,
        typer.Option("--policy-only", help="Omit the text encoder. Instructions then need `t2da embed`."),
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Export an agent that the checks flagged.")] = False,
) -> None:
    """Write the agent as ONNX graphs that run without PyTorch, checked against the agent."""
    if out is None and (low or high or policy_only or not bundle):
        raise UserError("Give --out, the directory to export to.")
    from t2da.agent.serialization import bundle_text_model, load
    from t2da.export import export_onnx

    if out is not None:
        agent = load(run)
        names, period = agent.signals.actions, agent.signals.period
        agent = agent.with_bounds(_parse_bounds(low, names, "--low"), _parse_bounds(high, names, "--high"))
        typer.echo("Tracing and checking the graphs...", err=True)
        check = export_onnx(agent, out, force=force, policy_only=policy_only)
        typer.echo(
            f"Wrote policy.onnx and policy.json{'' if policy_only else ', with text/,'} to {out}\n"
            f"Largest difference from the agent in {check.steps} steps: {check.largest_difference:.1e}\n"
            f"Step time on one thread: median {1000 * check.median_seconds:.3f} ms, "
            f"worst {1000 * check.worst_seconds:.3f} ms"
        )
        if period and check.worst_seconds > period:
            typer.echo(f"Warning: the worst step exceeds the control period, {1000 * period:g} ms.", err=True)
    if bundle:
        typer.echo(f"Text model: {bundle_text_model(run.expanduser())}")


def _parse_bounds(values: list[str] | None, actions: tuple[str, ...], option: str) -> dict[str, float]:
    """A value that names an action overrides one that does not."""
    bounds: dict[str, float] = {}
    for text in sorted(values or (), key=lambda text: "=" in text):
        name, _, value = text.rpartition("=")
        try:
            bounds |= dict.fromkeys([name.strip()] if name else actions, float(value))
        except ValueError:
            raise UserError(f"{option} takes a number or ACTION=NUMBER, not {text!r}.") from None
    return bounds
