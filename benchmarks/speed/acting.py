"""One action, compared with d3rlpy's; then batches and ONNX."""

from collections.abc import Sequence

from benchmarks.markdown import Row, format_table
from benchmarks.speed.commands import get_demo_run
from benchmarks.speed.formatting import format_comparison, format_duration, format_ratio
from benchmarks.speed.runner import BenchmarkRunner, Json

ONE_THREAD = False
ROUNDS, BATCH = 9, 100
PEER_SIZE = {"layers": 3, "width": 128, "heads": 1, "context": 20}
# Preset, policy, overrides, steps per training episode, and target speedup.
AGENTS = {
    "default `transformer`": ("fast", "transformer", {}, 20, 3),
    "3 x 128, context 20": ("fast", "transformer", PEER_SIZE, 20, 3),
    "3 x 128, context 20, three tokens a step": ("paper", "transformer", {}, 20, 3),
    "3 x 128, sliding context 20": ("fast", "transformer", PEER_SIZE, 200, 3),
    "3 x 128, sliding context 20, three tokens a step": ("paper", "transformer", {}, 200, 3),
    "default `diffuser`": ("fast", "diffuser", {}, 20, 3),
    "`reflex`": ("fast", "reflex", {}, 20, 20),
}
EXPORTED = [name for name, (_, _, overrides, steps, _) in AGENTS.items() if not overrides and steps == 20]


def run_benchmark(runner: BenchmarkRunner) -> Json:
    run, configs = get_demo_run(runner), {name: agent[:-1] for name, agent in AGENTS.items()}
    jobs = {"peer": ["peer_transformer:time_actions"], "ours": ["steps:time_actions", run, configs, BATCH]}
    exported = {name: configs[name] for name in EXPORTED[: runner.limit_count(len(EXPORTED))]}
    return runner.run_interleaved(jobs, ROUNDS) | {
        "onnx": runner.call_job("steps:time_onnx_steps", run, exported)["output"],
    }


def _get_seconds(results: Json, name: str, key: str = "alone") -> list[float]:
    return [sample[name][key] for sample in results["ours"]]


def format_summary(results: Json) -> list[Row]:
    return [
        format_comparison(f"One action: {name}", _get_seconds(results, name), results["peer"], agent[-1])
        for name, agent in AGENTS.items()
    ]


def format_tables(results: Json) -> Sequence[str]:
    peer, onnx = results["peer"], results["onnx"]

    def format_row(name: str) -> Row:
        alone, batch = _get_seconds(results, name), _get_seconds(results, name, "batch")
        return (
            name,
            format_duration(*alone),
            format_ratio(alone, peer),
            format_duration(*batch),
            format_duration(onnx[name]) if name in onnx else "",
        )

    header = "Agent", "`act`", "Ratio", f"`act` on {BATCH} tasks", "ONNX, one thread"
    return (format_table(header, [("d3rlpy", format_duration(*peer), "", "", ""), *map(format_row, AGENTS)]),)
