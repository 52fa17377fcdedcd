"""`t2da inspect`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from t2da.cli.options import AsJson, Overrides, parse_key_values
from t2da.errors import UserError

MAX_ROW_COUNT = 60


def inspect(
    source: Annotated[
        Path, typer.Argument(help="A step log, a task table, a dataset or a directory of logs.")
    ],
    as_json: AsJson = False,
    overrides: Overrides = None,
    frames_path: Annotated[
        Path | None, typer.Option("--frames", help="Write sample frames of each camera to this PNG file.")
    ] = None,
) -> None:
    """Summarize a dataset, or list the problems that make it unreadable."""
    from t2da.data import ReadOptions, read_dataset
    from t2da.data.diagnostics import DataError
    from t2da.data.summary import summarize_dataset
    from t2da.schema import build_settings

    if frames_path and frames_path.suffix.lower() != ".png":
        raise UserError(f"--frames needs a path that ends in .png, not {frames_path}.")
    values = {}
    for name, value in parse_key_values(overrides, "--set").items():
        stage, _, key = name.lower().replace("-", "_").partition(".")
        if stage != "data" or not key:
            raise UserError(f"inspect takes only data settings, such as data.episode_length, not {name!r}.")
        values[key] = value
    try:
        dataset = read_dataset(source, build_settings(ReadOptions, "data", values))
    except DataError as error:
        if as_json:
            typer.echo(json.dumps({"problems": [vars(problem) for problem in error.problems]}, indent=2))
        raise
    summary = summarize_dataset(dataset)
    names = [task.name for task in dataset.tasks]
    typer.echo(json.dumps(summary, indent=2) if as_json else "\n".join(_format_summary(summary, names)))
    for warning in dataset.warnings:
        typer.echo(f"Warning: {warning}", err=True)
    if frames_path:
        from t2da.data.sample_frames import write_sample_frames

        write_sample_frames(dataset, frames_path)
        typer.echo(f"Wrote sample frames to {frames_path}.", err=True)


def _format_summary(summary: dict[str, Any], names: list[str]) -> Iterator[str]:
    splits = ", ".join(
        f"{counts['tasks']:,} {split}" for split, counts in summary["splits"].items() if counts["tasks"]
    )
    format_range = "{min:g} to {max:g}, median {median:g}".format_map
    yield f"Tasks     {summary['tasks']:,} ({splits})"
    yield f"Episodes  {summary['episodes']:,} ({summary['terminated']:,} terminated)"
    yield f"Steps     {summary['steps']:,}"
    yield f"Lengths   {format_range(summary['lengths'])}"
    if summary["returns"]:
        yield f"Returns   {format_range(summary['returns'])}, mean {summary['mean_return']:g}"
    if summary["period"]:
        gaps = "{count:,} gaps, the longest {longest:g} s".format_map(summary["gaps"])
        yield f"Period    {summary['period']:g} s, with {gaps if summary['gaps']['count'] else 'no gaps'}"
    format_size = "{0[1]} x {0[0]}".format
    yield from _format_table(
        ("camera", "source (width x height)", "stored", "frames"),
        [
            (
                camera["name"],
                format_size(camera["source_size"]),
                format_size(camera["size"]),
                camera["frames"],
            )
            for camera in summary.get("cameras", ())
        ],
    )
    for role in ("observation", "action"):
        yield from _format_table(
            (role, "min", "max"), [tuple(feature.values()) for feature in summary[f"{role}s"]]
        )
    fields = ("split", "episodes", "steps", "mean_return", "instruction")
    tasks = zip(names, summary["by_task"], strict=True)
    yield from _format_table(
        ("task", *fields), [(name, *(task[field] for field in fields)) for name, task in tasks]
    )


def _format_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> Iterator[str]:
    if not rows:
        return
    cells = [[_format_cell(value) for value in row] for row in (header, *rows[:MAX_ROW_COUNT])]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    yield ""
    yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    if len(rows) > MAX_ROW_COUNT:
        yield f"and {len(rows) - MAX_ROW_COUNT:,} more; --json lists all"


def _format_cell(value: Any) -> str:
    text = "-" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
    return "".join(character if character >= " " else " " for character in text)  # no terminal control codes
