"""The main job: read or collect data, train, evaluate and report, in a resumable run directory."""

import copy
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from t2da.agent import Agent
from t2da.agent.metadata import Verdict
from t2da.agent.serialization import AGENT_DIRECTORY, load, save_agent
from t2da.data.dataset import Dataset
from t2da.data.tasks import Task
from t2da.errors import UserError
from t2da.evaluation.env_checker import check_data
from t2da.features import FeatureSchema, FeatureType
from t2da.files import get_cache_directory, lock_directory, remove_partial_writes
from t2da.language.corpus import has_non_latin_script
from t2da.language.settings import MULTILINGUAL_ENCODER
from t2da.language.training import load_backbone
from t2da.pipeline.data_defaults import get_data_defaults
from t2da.pipeline.evaluate import apply_instruction_style, get_evaluation_tasks, get_split_tasks
from t2da.pipeline.finished_agent import load_finished_agent
from t2da.pipeline.holdout import HeldOut, hold_out_episodes
from t2da.pipeline.initial_agent import (
    copy_bundled_text_model,
    get_inherited_settings,
    load_initial_agent,
    match_features,
    require_same_networks,
)
from t2da.pipeline.offline_evaluation import OfflineEvaluation, evaluate_offline
from t2da.pipeline.presets import Overrides
from t2da.pipeline.results import write_results
from t2da.pipeline.run_directory import STAGES_DIRECTORY, Manifest, RunDirectory
from t2da.pipeline.settings import Settings, parse_overrides, read_config, resolve_settings
from t2da.pipeline.source import resolve_source
from t2da.pipeline.stages import TrainingResult, ValidationCallback, train_stages
from t2da.policies import find_policy
from t2da.policies.base import CameraSettings
from t2da.policies.image_backbone import ImageBackbone
from t2da.suites import Simulator, Suite
from t2da.training.cache_keys import get_library_versions, hash_source
from t2da.training.device import DeviceSettings, choose_device
from t2da.training.distributed import ProcessGroup
from t2da.training.loggers import MetricsLogger
from t2da.training.progress import console
from t2da.training.spin_waiting import limit_spin_waiting
from t2da.training.trainer import Trainer

DEFAULT_POLICY = "transformer"


@limit_spin_waiting()
def train(
    source: str | Path | Dataset,
    out: str | Path,
    *,
    suite: str | None = None,
    env: str | None = None,
    policy: str | None = None,
    preset: str = "fast",
    text_encoder: str | Path | None = None,
    seed: int = 0,
    device: str = "auto",
    config: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    initial_agent: str | Path | None = None,
) -> Agent:
    """Train an agent on `source`, a suite's name, a path or a Dataset, and write the run to `out`.

    `settings` overrides single values, as in {"policy.steps": 500}. The same call again resumes, and
    never replaces a finished agent. `initial_agent` is the path of a saved agent to fine-tune. `policy`
    defaults to that agent's, or else to "transformer".
    """
    start_time, run = time.monotonic(), RunDirectory(Path(out).expanduser())
    overrides = [read_config(Path(config).expanduser())] if config else []
    overrides += [
        parse_overrides(settings or {}),
        {"language": {"encoder": str(text_encoder)} if text_encoder else {}},
    ]
    run.require_run_or_empty()
    stored = run.read_manifest()
    hardware = stored.hardware if stored else DeviceSettings.detect_device(device)
    choose_device(hardware.device)
    processes = ProcessGroup.join_processes(hardware.device)
    console.quiet |= not processes.is_main
    initial_path = Path(initial_agent).expanduser() if initial_agent else None
    initial = load_initial_agent(initial_path, run.path, policy, hardware.device) if initial_path else None
    if initial and initial_path:
        overrides.insert(0, get_inherited_settings(initial, initial_path))
    if stored:
        overrides.insert(0, parse_overrides(stored.find_former_defaults()))
    policy_name = initial.metadata.policy if initial else policy or DEFAULT_POLICY
    data_defaults: Overrides = stored.data_defaults if stored else {}

    def get_settings(simulator: Simulator | None) -> Settings:
        return resolve_settings(preset, policy_name, seed, simulator, overrides, data_defaults)

    def validate_settings(resolved: Settings) -> None:
        if initial:
            require_same_networks(initial, resolved)
        if stored:
            requested = {} if device == "auto" else {"device": str(choose_device(device))}
            run.require_same_settings(
                stored.settings | {"device": hardware.device}, resolved.to_flat_dict() | requested
            )

    with processes.run_main_first():  # it fills the caches
        dataset, simulator, suite = resolve_source(
            source, suite, env, get_settings, validate_settings, hardware
        )
    dataset = match_features(initial, dataset) if initial else dataset
    tasks = dataset.tasks
    if preset != "paper" and has_non_latin_script(
        [text for task in tasks if task.split == "train" for text in task.captions]
    ):
        overrides.insert(0, {"language": {"encoder": MULTILINGUAL_ENCODER}})  # the user's choice overrides it
    data = dataset.split("train")
    data_defaults = (
        data_defaults if stored else get_data_defaults(data, preset, has_final_stage=simulator is None)
    )
    validate_settings(resolved := get_settings(simulator))
    evaluator = simulator or _hold_out(dataset, resolved)
    data = replace(
        data, tasks=tuple(apply_instruction_style(data.tasks, simulator, resolved.language.caption_style))
    )
    warnings = list(dataset.warnings)
    if isinstance(simulator, Suite) and not all(task.params for task in data.tasks):
        warnings.append(f"Tasks without parameters get no generated instructions from {simulator.name}.")
    del dataset  # releases the other splits
    _validate_inputs(data, tasks, simulator, resolved)
    if not initial:
        _validate_image_encoder(data, resolved)
    for warning in warnings:
        console.print(f"Warning: {warning}")
    manifest = Manifest(
        settings=resolved.to_flat_dict(),
        suite=suite,
        env=env,
        data=data.compute_digest(),
        origin=data.origin,
        hardware=hardware,
        versions=get_library_versions(),
        code=hash_source(""),
        tasks=tasks,
        initial_agent=initial.fingerprint if initial else None,
        data_defaults={stage: dict(values) for stage, values in data_defaults.items()},
        processes=processes.size,
    )
    _execute_run(run, manifest, data, evaluator, resolved, warnings, start_time, initial, processes)
    if initial_path and processes.is_main:
        copy_bundled_text_model(initial_path, run.path)
    processes.wait_for_all()
    return load(run.path)


def _hold_out(dataset: Dataset, settings: Settings) -> HeldOut:
    """Only what can be checked, and cannot leak into the checks through the text encoder."""
    language = settings.language
    is_checkable = language.enabled and settings.joint.stages != "abc"
    has_masked_numbers = language.quantities or not language.align  # or else alignment learns each task
    return hold_out_episodes(dataset, is_checkable and has_masked_numbers, is_checkable)


def _execute_run(
    run: RunDirectory,
    manifest: Manifest,
    data: Dataset,
    evaluator: Simulator | HeldOut,
    settings: Settings,
    warnings: Sequence[str],
    start_time: float,
    initial: Agent | None,
    processes: ProcessGroup,
) -> None:
    """Train, save and evaluate, holding the run directory's lock. Ranks above 0 only train."""
    trainer, backbone = Trainer(manifest.hardware, settings.seed, processes=processes), None
    if settings.language.enabled and not initial:
        backbone = load_backbone([task.captions for task in data.tasks], settings.language, trainer)
    suite = evaluator if isinstance(evaluator, Suite) else None

    def run_stages(trainer: Trainer) -> TrainingResult:
        if isinstance(evaluator, HeldOut):
            return train_stages(data, suite, backbone, settings, trainer, held_out=evaluator, initial=initial)
        callback = _make_callback(evaluator, manifest.tasks, settings)
        return train_stages(data, suite, backbone, settings, trainer, callback, initial=initial)

    if not processes.is_main:
        if processes.broadcast_value(None):  # whether the main process trains
            run_stages(trainer)
        return
    with lock_directory(run.path):
        finished = None
        if stored := run.read_manifest():
            if stored.data != manifest.data and isinstance(evaluator, HeldOut):
                stored = _migrate_data_digest(stored, data)
            run.require_same_settings(stored.get_inputs(), manifest.get_inputs())
            finished = load_finished_agent(run.path, manifest.hardware.device)
            if finished and (stored.code, stored.versions) != (manifest.code, manifest.versions):
                console.print(
                    f"{run.path} was finished by another version, so it is left as it is. To train with this "
                    "version, pass another --out."
                )
                processes.broadcast_value(False)
                return
        remove_partial_writes(run.path)
        run.write_manifest(manifest)
        processes.broadcast_value(True)
        folder, cache = run.path / STAGES_DIRECTORY, get_cache_directory() / "stages"
        result = run_stages(replace(trainer, folder=folder, cache=cache, logger=MetricsLogger(run.path)))
        # For a finished agent the stages only give the results. If one was trained again, it may differ.
        is_reproduced = not finished or finished.fingerprint == result.agent.fingerprint
        result = replace(result, agent=finished or result.agent)
        evaluation = (
            evaluate_offline(result, evaluator, settings.improve, run.path)
            if isinstance(evaluator, HeldOut)
            else evaluator
        )
        verdict = evaluation.verdict if isinstance(evaluation, OfflineEvaluation) else None
        if (
            initial
            and initial.metadata.is_flagged
            and len(result.agent.metadata.instructions) > len(data.tasks)
        ):
            verdict = initial.metadata.verdict  # the checks do not cover the retained instructions
            if verdict and isinstance(evaluation, OfflineEvaluation):
                evaluation.metrics.update(verdict.model_dump())
        if not finished or (is_reproduced and finished.metadata.verdict != verdict):  # other test tasks
            save_agent(_add_verdict(result.agent, verdict), run.path / AGENT_DIRECTORY)
        write_results(run, manifest, result, data, evaluation, settings, warnings, start_time)


def _add_verdict(agent: Agent, verdict: Verdict | None) -> Agent:
    result = copy.copy(agent)
    result.metadata = agent.metadata.model_copy(update={"verdict": verdict, "fingerprint": agent.fingerprint})
    return result


def _migrate_data_digest(stored: Manifest, data: Dataset) -> Manifest:
    """Earlier versions left the held-out episodes out of the digest."""
    subset = data.select_episodes(~hold_out_episodes(data).mask)
    is_same_data = stored.code != hash_source("") and stored.data == subset.compute_digest()
    return stored.model_copy(update={"data": data.compute_digest()}) if is_same_data else stored


def _validate_inputs(
    data: Dataset, tasks: Sequence[Task], simulator: Simulator | None, settings: Settings
) -> None:
    """Raise now what would otherwise fail after training."""
    name, schema = settings.policy_name, FeatureSchema.from_metadata(data.signals)
    for spec in (schema.action, *schema.observations.values()):
        if spec.type not in find_policy(name).feature_types:
            raise UserError(f"The policy {name} does not support the {spec.type} feature {spec.names[-1]!r}.")
    if schema.images and FeatureType.IMAGE not in find_policy(name).feature_types:
        raise UserError(
            f"The policy {name} does not support the image feature {min(schema.images)!r}. To train it on "
            "the other observations, set data.image_size=0."
        )
    if schema.images and settings.improve.copies:
        raise UserError(f"improve.copies={settings.improve.copies} cannot translate the frames of a camera.")
    if data.episodes.rewards is None and find_policy(name).reads_rewards:
        raise UserError(f"The policy {name} infers its task from rewards, and this data has none.")
    if simulator:
        evaluated = get_evaluation_tasks(tasks, simulator, settings.evaluation)[1]
        if (
            not isinstance(simulator, Suite)
            and len(evaluated) > 1
            and not any(task.params for task in evaluated)
        ):
            raise UserError(
                f"The tasks have no parameters, so {simulator.name} would score them all as one task. "
                "Give each its arguments in a task table's extra columns, or omit --env."
            )
        check_data(simulator, evaluated + get_split_tasks("validation", tasks, simulator), data)


def _validate_image_encoder(data: Dataset, settings: Settings) -> None:
    """Load it now, so that a wrong name fails before any stage runs."""
    if not isinstance(policy := settings.policy, CameraSettings):
        return
    if policy.image_encoder:
        if not data.signals.images:
            raise UserError(
                f"policy.image_encoder={policy.image_encoder} needs a camera, and the data has none."
            )
        ImageBackbone.from_pretrained(policy.image_encoder)
    elif policy.image_tuning == "full":
        raise UserError("policy.image_tuning=full needs a pretrained policy.image_encoder.")


def _make_callback(
    simulator: Simulator, table: Sequence[Task], settings: Settings
) -> ValidationCallback | None:
    split = settings.evaluation.split if settings.evaluation.curve == "scored" else "validation"
    tasks = get_split_tasks(split, table, simulator)[: settings.evaluation.watched]
    tasks = apply_instruction_style(tasks, simulator, settings.language.caption_style)
    return ValidationCallback(simulator, tasks, settings.evaluation.trial) if tasks else None
