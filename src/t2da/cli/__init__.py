"""The command line: parsing and printing. Each subcommand imports its dependencies lazily."""

import errno
import gc
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from t2da.cli.collect import collect
from t2da.cli.embed import embed
from t2da.cli.evaluate import evaluate
from t2da.cli.export import export
from t2da.cli.import_authors import import_authors
from t2da.cli.inspect import inspect
from t2da.cli.play import play
from t2da.cli.serve import serve
from t2da.cli.settings import settings
from t2da.cli.study import study
from t2da.cli.train import train
from t2da.errors import UserError

GC_THRESHOLD = 50_000  # allocations between collections

app = typer.Typer(
    help="Trajectories with instructions in, an agent that follows a new instruction out.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
COMMANDS: dict[str, Callable[..., None]] = {
    "train": train,
    "eval": evaluate,
    "play": play,
    "collect": collect,
    "inspect": inspect,
    "settings": settings,
    "study": study,
    "import-authors": import_authors,
    "export": export,
    "embed": embed,
    "serve": serve,
}
for name, command in COMMANDS.items():
    app.command(name)(command)


def print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        typer.echo(f"t2da {version('t2da')}")
        raise typer.Exit


@app.callback()
def declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # PyTorch and transformers create many long-lived objects, which each collection would traverse.
    gc.set_threshold(GC_THRESHOLD)
    try:
        app()
    except UserError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        hint = " Free some space; the same command then resumes from the last checkpoint."
        sys.exit(f"Error: {error}.{hint if is_disk_full else ''}")
