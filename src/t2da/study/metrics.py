"""The metrics that a study stores for each run, under the names that a study file uses."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

RETURN_METRICS = {
    "return": "Return",
    "first_episode_return": "Return in the first episode",
    "all_tasks_return": "Return on all tasks",
    "regret": "Regret",
    "swapped_return": "Return with swapped instructions",
    "random_return": "Return of random actions",
}
PARAMETER_METRICS = {  # of the text encoder; these need no training
    "trainable_parameters": "Trainable parameters",
    "trainable_megabytes": "Trainable MB",
    "total_parameters": "All parameters",
    "total_megabytes": "All MB",
    "trainable_percent": "Trainable %",
}
FRESH_PREFIX = "fresh_"


def get_metric_title(metric: str) -> str:
    if metric.startswith(FRESH_PREFIX):
        return f"{get_metric_title(metric.removeprefix(FRESH_PREFIX))}, fresh tasks"
    return (RETURN_METRICS | PARAMETER_METRICS).get(metric, metric.replace("_", " ").capitalize())


def extract_metrics(scores: Mapping[str, Any], headline: Sequence[str], prefix: str = "") -> dict[str, float]:
    """If the suite names `headline` tasks, the returns are averaged over those only, as in the paper."""
    values = {name: scores.get(name) for name in (*RETURN_METRICS, *scores.get("reported", ()))}
    values |= {"return": scores["mean_return"], "regret": scores["mean_regret"]}
    if "headline_return" in scores:
        values |= {"return": scores["headline_return"], "all_tasks_return": scores["mean_return"]}
        tasks = [task for task in scores["tasks"] if task["task"] in headline]
        values["first_episode_return"] = fmean(trial[0] for task in tasks for trial in task["trial_returns"])
    return {prefix + name: value for name, value in values.items() if value is not None}


def compute_parameter_metrics(trainable: int, total: int) -> dict[str, float]:
    megabytes = 4 / 2**20  # per float32
    values = (trainable, trainable * megabytes, total, total * megabytes, 100 * trainable / total)
    return dict(zip(PARAMETER_METRICS, values, strict=True))
