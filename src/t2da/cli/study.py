"""`t2da study`."""

from pathlib import Path
from typing import Annotated

import typer

from t2da.cli import options
from t2da.errors import UserError


def study(
    file: Annotated[Path, typer.Argument(help="A study file, in TOML.")],
    out: Annotated[
        Path | None, typer.Option(help="The directory of the results; runs/NAME by default.")
    ] = None,
    data: Annotated[Path | None, typer.Option(help="A dataset, or a directory with one per suite.")] = None,
    work: Annotated[Path | None, typer.Option(help="The directory of the runs; OUT/work by default.")] = None,
    preset: Annotated[str | None, typer.Option(help="Overrides the study file's preset.")] = None,
    overrides: options.Overrides = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE,...", help="Filter by suite, dataset, method, variant or seed."),
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Parallel runs. By default, enough to use all cores.")
    ] = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler to run on.")
    ] = None,
    device: options.Device = "auto",
    plan: Annotated[bool, typer.Option("--plan", help="Print what would be run, and stop.")] = False,
    again: Annotated[
        bool, typer.Option("--again", help="Discard the selected runs, and train them again.")
    ] = False,
    tables_only: Annotated[
        bool, typer.Option("--tables-only", help="Build the tables and report from OUT's CSV files alone.")
    ] = False,
) -> None:
    """Run a grid of suites, datasets, methods, settings and seeds. Repeat the command to resume."""
    if tables_only and (plan or again or only or preset or overrides):
        raise UserError("--tables-only cannot be used with --plan, --again, --only, --preset or --set.")
    out = out or Path("runs", file.stem)
    with options.handle_interrupt():
        from t2da.study.options import StudyOptions
        from t2da.study.spec import read_study

        spec, failure_count = read_study(file), 0
        settings = options.parse_key_values(overrides, "--set")
        study_options = StudyOptions(out, work, data, preset, settings, only or (), device)
        if tables_only:
            from t2da.study.output_directory import StudyDirectory

            directory = StudyDirectory(spec, study_options.output_directory, study_options.work_directory)
            results = directory.rebuild_reports()
        else:
            from t2da.study.runner import StudyRunner

            runner = StudyRunner(spec, study_options, again)
            typer.echo(runner.describe_plan(), err=not plan)
            if plan:
                return
            results, failure_count = runner.run_jobs(workers, cluster)
    from t2da.study.report import REPORT_FILE, render_markdown

    typer.echo(render_markdown(results), nl=False)
    typer.echo(f"Report: {out / REPORT_FILE}", err=True)
    if failure_count:
        raise UserError(f"{failure_count} of the runs failed. Repeat the command to retry them.")
