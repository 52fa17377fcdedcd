"""After training: evaluate the agent if there is an environment, and write the results and the report."""

import time
from collections.abc import Sequence

from safetensors.numpy import save

from t2da.data.dataset import Dataset
from t2da.evaluation.metrics import Metrics
from t2da.files import write_bytes, write_json
from t2da.pipeline.evaluate import apply_instruction_style, compute_final_metrics, get_evaluation_tasks
from t2da.pipeline.offline_evaluation import OfflineEvaluation
from t2da.pipeline.run_directory import EMBEDDINGS_FILE, REPORT_FILE, RESULTS_FILE, Manifest, RunDirectory
from t2da.pipeline.settings import Settings
from t2da.pipeline.stages import TrainingResult
from t2da.suites import Simulator
from t2da.training.loggers import read_metrics


def write_results(
    run: RunDirectory,
    manifest: Manifest,
    result: TrainingResult,
    data: Dataset,
    evaluator: Simulator | OfflineEvaluation,
    settings: Settings,
    warnings: Sequence[str],
    start_time: float,
) -> None:
    """`data` is the training data."""
    results: Metrics = {"improvement": result.improvement and result.improvement.model_dump()}
    if isinstance(evaluator, OfflineEvaluation):
        results["trust"], evaluators = evaluator
        simulator, tasks = None, []
    else:
        results |= compute_final_metrics(result.agent, evaluator, manifest.tasks, settings.evaluation)
        tasks = get_evaluation_tasks(manifest.tasks, evaluator, settings.evaluation)[1]
        simulator, tasks, evaluators = (
            evaluator,
            apply_instruction_style(tasks, evaluator, settings.language.caption_style),
            {},
        )
    write_bytes(
        run.path / EMBEDDINGS_FILE,
        save({name: values.copy() for name, values in result.plot_embeddings.items()}),
    )
    write_json(run.path / RESULTS_FILE, results | {"seconds": round(time.monotonic() - start_time, 1)})
    if not settings.evaluation.report:
        return
    from t2da.report.html import Report, write_report  # Matplotlib and scikit-learn take a second

    report = Report(
        name=run.path.resolve().name,
        agent=result.agent,
        results=results,
        run=manifest.model_dump(mode="json", exclude={"tasks"}),
        data=data,
        metrics=read_metrics(run.path),
        embeddings=result.plot_embeddings,
        warnings=warnings,
        simulator=simulator,
        scored=tasks,
        trials=evaluators,
    )
    write_report(run.path / REPORT_FILE, report)
