"""`t2da import-authors`."""

from pathlib import Path
from typing import Annotated

import typer


def import_authors(
    checkout: Annotated[Path, typer.Argument(help="A checkout of NJU-RL/T2DA, or its data directory.")],
    out: Annotated[Path, typer.Option(help="The output directory, which a study takes as --data.")],
) -> None:
    """Write the task tables of the paper's authors, and copy their Point-Robot data."""
    from t2da.study.paper_data import import_paper_data

    for directory in import_paper_data(checkout, out):
        typer.echo(directory)
