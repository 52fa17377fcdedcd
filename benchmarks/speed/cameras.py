"""One policy inference from a camera frame, compared with LeRobot's ACT."""

from collections.abc import Sequence

from benchmarks.markdown import Row, format_table
from benchmarks.speed.formatting import format_comparison, format_duration, format_number
from benchmarks.speed.runner import BenchmarkRunner, Json

ONE_THREAD = False
ROUNDS, TARGET_SPEEDUP = 5, 10
PEER_SIDE, STORED_SIDE = "480", "96"  # of LeRobot's Meta-World frames, and of t2da's


def run_benchmark(runner: BenchmarkRunner) -> Json:
    run, sides = runner.work_directory / "camera-agent", [int(PEER_SIDE), int(STORED_SIDE)]
    runner.call_job("camera_agent:train_agent", run)
    jobs = {"peer": ["peer_act:time_inference", sides], "ours": ["camera_agent:time_inference", run, sides]}
    return runner.run_interleaved(jobs, ROUNDS)


def _get_seconds(results: Json, model: str, side: str) -> list[float]:
    return [sample[side]["seconds"] for sample in results[model]]


def format_summary(results: Json) -> list[Row]:
    seconds = (_get_seconds(results, model, PEER_SIDE) for model in ("ours", "peer"))
    return [
        format_comparison(f"One inference from a {PEER_SIDE} x {PEER_SIDE} frame", *seconds, TARGET_SPEEDUP)
    ]


def format_tables(results: Json) -> Sequence[str]:
    def format_row(model: str, side: str) -> Row:
        sample, input_side = results[model][0][side], STORED_SIDE if model == "ours" else side
        return (
            "t2da" if model == "ours" else "ACT",
            f"{format_number(sample['weights'] / 1e6)}M",
            f"{side} x {side}",
            f"{input_side} x {input_side}",
            str(sample["chunk"]),
            format_duration(*_get_seconds(results, model, side)),
        )

    header = "Policy", "Parameters", "Frame", "Network input", "Actions predicted", "Time"
    rows = [format_row(model, side) for side in (PEER_SIDE, STORED_SIDE) for model in ("peer", "ours")]
    return (format_table(header, rows),)
