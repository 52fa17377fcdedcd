"""Extract a job's result from its finished run directory."""

from t2da.data.dataset import Dataset
from t2da.files import read_json
from t2da.pipeline.run_directory import RESULTS_FILE, Manifest, RunDirectory
from t2da.study.job import CurvePoint, EpisodeReturn, Job, JobResult, RunMetadata
from t2da.study.metrics import FRESH_PREFIX, extract_metrics
from t2da.suites import Suite, find_suite
from t2da.training.loggers import read_metrics


def extract_result(job: Job, dataset: Dataset) -> JobResult:
    directory = job.output_directory
    results, manifest = read_json(directory / RESULTS_FILE), RunDirectory(directory).read_manifest()
    assert manifest
    split, hardware, suite = results["split"], manifest.hardware, find_suite(job.suite)
    split_scores = {split: results["scores"]} | ({"fresh": results["fresh"]} if "fresh" in results else {})
    metadata = RunMetadata(
        preset=job.preset,
        split=split,
        given=", ".join(name.replace("_", " ") for name, used in results["scores"]["given"].items() if used),
        tasks=_describe_task_origin(manifest, suite, split),
        data=_describe_data_origin(manifest),
        data_digest=dataset.compute_digest()[:12],
        hardware=f"{hardware.device.partition(':')[0]} x{hardware.threads}{' bfloat16' * hardware.bfloat16}",
        code=job.code_hash,
    )
    metrics: dict[str, float] = {}
    for name, scores in split_scores.items():
        metrics |= extract_metrics(
            scores, suite.evaluation_spec.headline_tasks, FRESH_PREFIX if name == "fresh" else ""
        )
    metrics["seconds"] = results["seconds"]
    returns = [
        EpisodeReturn(split=name, task=task["task"], repeat=repeat, episode=episode, value=value)
        for name, scores in split_scores.items()
        for task in scores["tasks"]
        for repeat, trial in enumerate(task["trial_returns"])
        for episode, value in enumerate(trial)
    ]
    curve = [
        CurvePoint(split=name, step=int(row["step"]), value=row[f"{name}_return"])
        for rows in read_metrics(directory).values()
        for row in rows
        for name in ("validation", "test")
        if f"{name}_return" in row
    ]
    return JobResult(metadata=metadata, metrics=metrics, returns=returns, curve=curve)


def _describe_task_origin(manifest: Manifest, suite: Suite, split: str) -> str:
    suite_params = [task.params for task in suite.list_tasks()]
    evaluated_params = [task.params for task in manifest.tasks if task.split == split and task.params]
    return "the suite's" if all(params in suite_params for params in evaluated_params) else "supplied"


def _describe_data_origin(manifest: Manifest) -> str:
    if not (mode := manifest.origin.get("settings", {}).get("mode")):
        return "supplied"
    return f"collected by {'one shared learner' if mode == 'shared' else 'a learner a task'}"
