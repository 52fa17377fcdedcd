"""A training step of the paper's transformer, compared with d3rlpy's."""

from collections.abc import Sequence
from statistics import median

from benchmarks.markdown import Row, format_table
from benchmarks.speed.formatting import format_comparison, format_duration, format_number, format_ratio
from benchmarks.speed.runner import BenchmarkRunner, Json

ONE_THREAD = False
ROUNDS, STEPS = 9, 3
PEER = "d3rlpy, float32"


def run_benchmark(runner: BenchmarkRunner) -> Json:
    steps = runner.limit_count(STEPS)
    jobs = {PEER: ["peer_transformer:time_training_steps", steps]}
    rates = runner.call_job("flops:measure_peak_flops")["output"]
    jobs |= {f"t2da, {precision}": ["steps:time_training_steps", steps, precision] for precision in rates}
    return {"steps": runner.run_interleaved(jobs, ROUNDS), "rates": rates}


def _get_seconds(results: Json, name: str) -> list[float]:
    return [sample["seconds"] for sample in results["steps"][name]]


def format_summary(results: Json) -> list[Row]:
    peer = _get_seconds(results, PEER)
    return [
        format_comparison(
            f"A training step, in {precision}", _get_seconds(results, f"t2da, {precision}"), peer, 2
        )
        for precision in results["rates"]
    ]


def format_tables(results: Json) -> Sequence[str]:
    def format_row(name: str) -> Row:
        seconds, first = _get_seconds(results, name), results["steps"][name][0]
        fraction = first["flops"] / median(seconds) / results["rates"][name.partition(", ")[2]]
        work = f"{first['weights']:,}", format_number(first["flops"] / 1e9)
        return (
            name,
            *work,
            format_duration(*seconds),
            format_ratio(seconds, _get_seconds(results, PEER)),
            f"{fraction:.0%}",
        )

    rates = " and ".join(
        f"{format_number(rate / 1e9)} GFLOP/s in {name}" for name, rate in results["rates"].items()
    )
    header = "", "Weights", "GFLOP", "A step", "Ratio", "Of the product rate"
    return format_table(header, map(format_row, results["steps"])), f"The product rate is {rates}."
