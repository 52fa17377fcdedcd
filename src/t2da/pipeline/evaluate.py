"""The tasks that a run is evaluated on, and `evaluate` for a saved one."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from random import Random

from t2da.agent import Agent
from t2da.agent.serialization import load
from t2da.data.task_table import read_tasks
from t2da.data.tasks import SPLITS, Split, Task
from t2da.errors import UserError, make_unknown_name_error
from t2da.evaluation.env_checker import check_spaces
from t2da.evaluation.metrics import Metrics, evaluate_paraphrases, evaluate_tasks
from t2da.evaluation.settings import EvaluationSettings
from t2da.pipeline.run_directory import RunDirectory
from t2da.suites import Simulator, Suite
from t2da.training.spin_waiting import limit_spin_waiting

FRESH = "fresh"


def get_split_tasks(split: str, table: Sequence[Task], simulator: Simulator) -> list[Task]:
    """The table's tasks of a split, or a suite's own where the table has none that it can simulate."""
    if split not in (*SPLITS, FRESH):
        raise make_unknown_name_error("split", split, (*SPLITS, FRESH))
    tasks = [task for task in table if task.split == split]
    if not isinstance(simulator, Suite):
        return tasks
    if split == FRESH:
        return simulator.sample_tasks(FRESH, "test", EvaluationSettings().fresh)
    return [task for task in tasks if task.params] or [
        task for task in simulator.list_tasks() if task.split == split
    ]


def apply_instruction_style(tasks: Sequence[Task], simulator: Simulator | None, style: str) -> list[Task]:
    """The tasks with one instruction each in a style of Appendix H, in place of their own."""
    if style == "standard":
        return list(tasks)
    generator = simulator.instruction_generator if isinstance(simulator, Suite) else None
    if not (generator and any(style in families for families in generator.families.values())):
        raise UserError(
            f"language.caption_style={style} needs a suite that can describe its tasks in that style."
        )
    for task in (task for task in tasks if not task.params):
        raise UserError(f"language.caption_style={style} needs parameters for the task {task.name}.")
    return [
        replace(task, captions=(generator.write_paraphrase(task.params, style, Random(task.name)),))
        for task in tasks
    ]


def get_evaluation_tasks(
    table: Sequence[Task], simulator: Simulator, settings: EvaluationSettings
) -> tuple[Split, list[Task]]:
    """A table with no held-out tasks is scored on its training tasks, and the report says so."""
    order: tuple[Split, ...] = (settings.split, "validation", "train")
    return next((split, tasks) for split in order if (tasks := get_split_tasks(split, table, simulator)))


def compute_final_metrics(
    agent: Agent, simulator: Simulator, table: Sequence[Task], settings: EvaluationSettings
) -> Metrics:
    split, tasks = get_evaluation_tasks(table, simulator, settings)
    style = agent.metadata.language.caption_style
    tasks = apply_instruction_style(tasks, simulator, style)
    metrics: Metrics = {
        "split": split,
        "scores": evaluate_tasks(
            agent, simulator, tasks, settings.episodes, controls=settings.controls, trial=settings.trial
        ),
    }
    if isinstance(simulator, Suite) and settings.fresh:
        fresh = simulator.sample_tasks(
            FRESH if settings.split == "test" else settings.split, settings.split, settings.fresh
        )
        metrics["fresh"] = evaluate_tasks(
            agent,
            simulator,
            apply_instruction_style(fresh, simulator, style),
            controls=settings.controls,
            trial=settings.trial,
        )
        if settings.rephrased and agent.metadata.language.enabled:
            metrics["phrasings"] = evaluate_paraphrases(
                agent, simulator, fresh[: settings.rephrased], settings.split, trial=settings.trial
            )
    return metrics


@limit_spin_waiting()
def evaluate(
    run: Path | str,
    *,
    split: str | None = None,
    tasks: Path | str | Sequence[Task] | None = None,
    episodes: int | None = None,
    trial: int | None = None,
    seed: int = 0,
    suite: str | None = None,
    env: str | None = None,
    device: str = "cpu",
    controls: bool = True,
) -> Metrics:
    """Zero-shot returns on the test tasks: the run's, or those of `tasks` (all of them, if it has none)."""
    directory, defaults = RunDirectory(Path(run).expanduser()), EvaluationSettings()
    agent, manifest = load(directory.path, device), directory.read_manifest()
    stored = manifest.settings if manifest else {}
    episodes = stored.get("evaluation.episodes", defaults.episodes) if episodes is None else episodes
    trial = stored.get("evaluation.trial", defaults.trial) if trial is None else trial
    if min(episodes, trial) < 1 or seed < 0:
        raise UserError(
            f"Expected episodes >= 1, trial >= 1 and seed >= 0; got {episodes}, {trial} and {seed}."
        )
    simulator = directory.get_simulator(suite, env, agent.signals)
    if simulator is None:
        raise UserError(
            "Evaluation needs an environment: pass --suite or --env. Without one, see the run's report.html."
        )
    if tasks is None:
        split = split or "test"
        selected = get_split_tasks(split, manifest.tasks if manifest else (), simulator)
        selected = apply_instruction_style(selected, simulator, agent.metadata.language.caption_style)
    else:
        table = read_tasks(tasks) if isinstance(tasks, str | Path) else tasks
        split = split or ("test" if any(task.split == "test" for task in table) else None)
        selected = [task for task in table if split in (None, task.split)]
    if not selected:
        raise UserError(f"There are no {split} tasks. Choose another --split, or give --tasks.")
    check_spaces(simulator, selected, agent.signals)
    return {"split": split} | evaluate_tasks(agent, simulator, selected, episodes, seed, controls, trial)
