"""Time to the paper's return on the authors' Point-Robot data, against d3rlpy, which observes the goal."""

import json
import shutil
from collections.abc import Sequence

from benchmarks.markdown import Row, format_table
from benchmarks.speed.formatting import format_comparison, format_duration
from benchmarks.speed.runner import BenchmarkRunner, Json

ONE_THREAD = True
REQUIRED_OPTION = "data"
PEER_SECONDS = 1800
MINIMAL_EVALUATION = {"evaluation.fresh": 0, "evaluation.watched": 0, "evaluation.report": False}


def run_t2da(runner: BenchmarkRunner, preset: str, seed: int) -> Json:
    directory = runner.work_directory / "race"
    shutil.rmtree(directory, ignore_errors=True)
    options = ["--suite=point-robot", f"--preset={preset}", f"--seed={seed}", f"--out={directory / 'run'}"]
    options += runner.format_overrides(MINIMAL_EVALUATION)
    result = runner.run_command("t2da", "train", runner.data, *options, cache=directory)
    scores = json.loads((directory / "run" / "results.json").read_text())["scores"]
    return {"seconds": result["seconds"], "return": scores["mean_return"]}


def run_peer(runner: BenchmarkRunner, rate: float, target: float, timeout: float) -> Json:
    episodes = runner.work_directory / "race.npz"
    runner.call_job("episodes:write_with_goals", runner.data, episodes)
    return runner.call_job("peer_transformer:train_to_target", episodes, rate, target, timeout)["output"]


def run_race(
    runner: BenchmarkRunner, preset: str, seed_count: int, target: float, aim: float, rates: Sequence[float]
) -> Json:
    """Each later learning rate of the peer is stopped at the time of the fastest so far."""
    runs = [
        runner.run_cached(f"race, {preset}, seed {seed}", run_t2da, runner, preset, seed)
        for seed in range(runner.limit_count(seed_count))
    ]
    peers, timeout = {}, 1 if runner.tiny else PEER_SECONDS
    if runner.peer_limit:
        timeout = min(timeout, runner.peer_limit * max(_get_seconds(runs)))
    for rate in rates:
        arguments = runner, rate, target, timeout
        peers[f"{rate:g}"] = run = runner.run_cached(
            f"race to {target}, peer at {rate}", run_peer, *arguments
        )
        timeout = min(timeout, run["seconds"])
    return {"preset": preset, "target": target, "aim": aim, "ours": runs, "peer": peers}


def run_benchmark(runner: BenchmarkRunner) -> Json:
    return run_race(runner, "draft", seed_count=3, target=-7.2, aim=4, rates=(3e-3, 1e-2, 1e-3))


def _get_seconds(runs: list[Json]) -> list[float]:
    return [run["seconds"] for run in runs]


def format_summary(results: Json) -> list[Row]:
    target, runs, aim = results["target"], results["ours"], results["aim"]
    work = f"Reaching {target} with `{results['preset']}`"
    if any(run["return"] < target for run in runs):
        return [(work, "not in every seed", "", "", f"{aim}x, **missed**")]
    best = min(results["peer"].values(), key=lambda run: (run["return"] < target, run["seconds"]))
    return [format_comparison(work, _get_seconds(runs), [best["seconds"]], aim, best["return"] < target)]


def format_tables(results: Json) -> Sequence[str]:
    runs_by_name = {f"t2da, `--preset {results['preset']}`": results["ours"]}
    for rate, run in results["peer"].items():
        runs_by_name[f"d3rlpy, learning rate {rate}, {run['steps']} steps"] = [run]
    rows = [
        (name, format_duration(*_get_seconds(runs)), ", ".join(f"{run['return']:.2f}" for run in runs))
        for name, runs in runs_by_name.items()
    ]
    return [format_table(("", "Time", "Test return of each seed"), rows)]
