"""Options that several commands share."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from t2da.errors import UserError


def _allow_local_module(env: str | None) -> str | None:
    """`--env my_sim:Tank-v0` finds my_sim.py in the current directory, as it would under `python -m`."""
    if env and ":" in env:
        sys.path.append(str(Path.cwd()))
    return env


Run = Annotated[Path, typer.Argument(help="A run's directory, or an agent's.")]
Instruction = Annotated[str, typer.Argument(help="What the agent should do.")]
SuiteName = Annotated[str | None, typer.Option("--suite", help="The suite that simulates the tasks.")]
Env = Annotated[
    str | None,
    typer.Option(help="Your Gymnasium environment: ID or module:ID.", callback=_allow_local_module),
]
PolicyName = Annotated[
    str,
    typer.Option(
        help="transformer, diffuser or reflex; a baseline (csro, unicorn, ad, bc-z, baku, prompt-dt, "
        "meta-dt, meta-diffuser, dt, dd); or one that a package adds."
    ),
]
Preset = Annotated[str, typer.Option(help="fast, draft, small or paper.")]
Seed = Annotated[int, typer.Option(min=0, help="One seed gives one result.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="STAGE.KEY=VALUE", help="Change one setting.")
]
Force = Annotated[bool, typer.Option("--force", help="Act even on an instruction that would be refused.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def parse_key_values(arguments: Sequence[str] | None, option: str) -> dict[str, str]:
    for pair in arguments or ():
        if "=" not in pair:
            raise UserError(f"{option} takes KEY=VALUE, not {pair!r}.")
    return {key.strip(): value.strip() for key, _, value in (pair.partition("=") for pair in arguments or ())}


@contextmanager
def handle_interrupt() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        typer.echo("\nInterrupted. The same command resumes from the last checkpoint.", err=True)
        raise typer.Exit(130) from None
