"""SAC experts for all 45 Cheetah-Vel tasks, compared with Stable-Baselines3 on two of them."""

import shutil
from collections.abc import Sequence
from statistics import mean

from benchmarks.markdown import Row, format_table
from benchmarks.speed.formatting import format_comparison, format_duration
from benchmarks.speed.runner import BenchmarkRunner, Json

ONE_THREAD = True
PEER_TIME_FACTOR = 1.5  # the peer's budget for both tasks, as a multiple of t2da's time
TINY_SETTINGS = {"collect.steps": 220, "collect.checkpoints": 1, "collect.simulators": 2}


def run_t2da(runner: BenchmarkRunner) -> Json:
    directory = runner.work_directory / "experts"
    shutil.rmtree(directory, ignore_errors=True)
    settings = {"collect.episodes": 1} | (TINY_SETTINGS if runner.tiny else {})
    result = runner.call_job(
        "episodes:collect_cheetah_experts", directory / "data", settings, cache=directory
    )
    return result["output"] | {"seconds": result["seconds"]}


def run_benchmark(runner: BenchmarkRunner) -> Json:
    experts = runner.run_cached("experts, ours", run_t2da, runner)
    tasks, peers = sorted(experts["tasks"], key=lambda task: task["velocity"]), list[Json]()
    budget = 1 if runner.tiny else PEER_TIME_FACTOR * experts["seconds"]
    for task, fraction in (tasks[len(tasks) // 4], 0.5), (tasks[3 * len(tasks) // 4], 1):
        arguments = (task["velocity"], task["return"], experts["advice"], max(fraction * budget, 1))
        result = runner.run_cached(
            f"experts, peer at {task['velocity']}", runner.call_job, "peer_sac:train_to_target", *arguments
        )
        peers.append({"task": task} | result["output"])
        budget -= result["output"]["seconds"]
    returns = [task["return"] for task in tasks]
    return {"seconds": experts["seconds"], "tasks": len(tasks), "mean_return": mean(returns), "peer": peers}


def format_summary(results: Json) -> list[Row]:
    peers, count = results["peer"], results["tasks"]
    scaled = count * mean(run["seconds"] for run in peers)
    stopped = any(run["return"] < run["task"]["return"] for run in peers)
    return [
        format_comparison(
            f"SAC experts for {count} Cheetah-Vel tasks", [results["seconds"]], [scaled], 30, stopped
        )
    ]


def format_tables(results: Json) -> Sequence[str]:
    rows = [
        (
            *(f"{run['task']['velocity']:.2f} m/s", f"{run['task']['return']:.1f}", f"{run['return']:.1f}"),
            *(f"{run['steps']:,}", format_duration(run["seconds"])),
        )
        for run in results["peer"]
    ]
    return (
        f"t2da learns all {results['tasks']} tasks in {format_duration(results['seconds'])}, "
        f"to a mean return of {results['mean_return']:.1f}.",
        format_table(("Task", "t2da's return", "The peer's best", "Its steps", "Its time"), rows),
    )
