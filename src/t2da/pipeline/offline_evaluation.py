"""With no environment: fit the models that the data supports, and check the agent on held-out episodes."""

from pathlib import Path
from typing import NamedTuple

import torch

from t2da.agent.metadata import Verdict
from t2da.evaluation.bc_baselines import BcBaselines
from t2da.evaluation.metrics import Metrics
from t2da.evaluation.model_rollouts import DYNAMICS_MODEL_FILE, save_dynamics_model, save_missing_model_reason
from t2da.evaluation.offline_checks import MAX_NEW_REPLAY_ERROR, run_offline_checks
from t2da.evaluation.offline_metrics import HeldOutEvaluator
from t2da.improvement.checks import (
    MAX_REPLAY_ERROR,
    check_reward_tail_error,
    check_state_tail_error,
)
from t2da.improvement.ensemble import DynamicsEnsemble, fit_ensemble, select_inputs
from t2da.improvement.model_based import (
    CAMERA_REASON,
    CATEGORICAL_REASON,
    HOLDOUT_INTERVAL,
    find_unsupported_reason,
    split_episodes,
)
from t2da.improvement.settings import ImproveSettings
from t2da.pipeline.holdout import HeldOut
from t2da.pipeline.stages import TrainingResult
from t2da.policies.dataset import PolicyDataset
from t2da.policies.return_conditioning import ReturnConditions
from t2da.training.cache_keys import hash_source

MAX_PATH_ERROR = 0.25  # in the observations' standard deviations

type Evaluators = dict[str, HeldOutEvaluator]


class OfflineEvaluation(NamedTuple):
    metrics: Metrics
    evaluators: Evaluators

    @property
    def verdict(self) -> Verdict:
        return Verdict(outcome=self.metrics["outcome"], reason=self.metrics["reason"])


def evaluate_offline(
    result: TrainingResult, held_out: HeldOut, settings: ImproveSettings, run: Path
) -> OfflineEvaluation:
    """Also saves in `run` the dynamics model for `play`, or the reason that there is none."""
    metrics = {"held_out_tasks": list(held_out.tasks), "held_out_episodes": int(held_out.known_mask.sum())}
    delivered, result = result.agent, result.checked or result
    if not result.agent.metadata.language.enabled:
        reason = "the agent takes no instruction, so no model can be conditioned on the task"
        save_missing_model_reason(run / DYNAMICS_MODEL_FILE, reason)
        verdict = run_offline_checks(
            metrics
            | {"no_estimate": reason, "no_smooth_model": reason, "imitator_explained": 0.0, "groups": {}}
        )
        verdict["reason"] = f"Only an environment can evaluate this agent: {reason}."
        return OfflineEvaluation(verdict, {})
    buffer, embeddings, trainer = result.buffer, result.task_embeddings, result.improvement_trainer
    baselines = BcBaselines(
        buffer, embeddings, settings, trainer.add_dependencies(hash_source("evaluation/bc_baselines.py"))
    )
    with trainer.fork_rng("trials"), torch.no_grad():
        evaluators = {
            name: HeldOutEvaluator(
                delivered if name == "delivered" else result.agent, data, buffer.normalizer
            )
            for name, data in held_out.groups.items()
        }
        no_model = _find_no_model_reason(result, baselines, evaluators)
    ensemble, no_smooth_model = (None, no_model) if no_model else _fit_model(result, settings)
    with trainer.fork_rng("trust"), torch.no_grad():
        groups = {
            name: _evaluate_group(evaluators[name], baselines, ensemble, settings.horizon)
            for name in evaluators
        }
        no_estimate = find_unsupported_reason(buffer) or no_model
        if ensemble and not no_estimate:
            no_estimate = _add_estimates(groups, evaluators, ensemble)
        if ensemble and no_estimate and not no_smooth_model:
            for name, group in groups.items():
                if group["model"]["path_error"] <= MAX_PATH_ERROR:
                    bc_policy = baselines.by_instruction.policy
                    group["path_match"] = evaluators[name].compute_path_match(ensemble, bc_policy)
    if ensemble and next(iter(groups.values()))["model"]["path_error"] <= MAX_PATH_ERROR:
        save_dynamics_model(run / DYNAMICS_MODEL_FILE, ensemble, buffer, settings.width)
    else:
        reason = no_model or "the model mispredicts the paths of held-out episodes"
        save_missing_model_reason(run / DYNAMICS_MODEL_FILE, reason)
    slots = result.agent.metadata.layout.slots
    metrics |= {
        "quantities_vary": slots.low != slots.high,
        "no_estimate": no_estimate,
        "no_smooth_model": no_smooth_model,
        "imitator_explained": next((group["imitator_explained"] for group in groups.values()), 0.0),
        "groups": groups,
    }
    return OfflineEvaluation(run_offline_checks(metrics), evaluators)


def _fit_model(result: TrainingResult, settings: ImproveSettings) -> tuple[DynamicsEnsemble, str | None]:
    """Also returns the reason if the model smooths over a discontinuity, where it would flatter an agent."""
    buffer, embeddings, trainer = result.buffer, result.task_embeddings, result.improvement_trainer
    inputs = *split_episodes(buffer), embeddings, settings, trainer
    ensemble = fit_ensemble(*inputs, selection := select_inputs(*inputs))
    dataset = PolicyDataset(buffer, embeddings, ReturnConditions.create_zeros(buffer).values)
    with trainer.fork_rng("discontinuities"), torch.no_grad():
        checks = [check_state_tail_error(selection, dataset)]
        if buffer.rewards is not None:
            checks.append(check_reward_tail_error(ensemble, dataset))
    return ensemble, next((check.failure for check in checks if not check.passed), None)


def _find_no_model_reason(
    result: TrainingResult, baselines: BcBaselines, evaluators: Evaluators
) -> str | None:
    if result.buffer.schema.images:
        return CAMERA_REASON
    if result.buffer.schema.has_categories:
        return CATEGORICAL_REASON
    if not evaluators.keys() - {"delivered"} or len(result.buffer.lengths) < HOLDOUT_INTERVAL:
        return "there are too few episodes to validate a model"
    checks = [baselines.by_instruction.check_variety(), baselines.by_task.check_variety()]
    checks += [
        check
        for check in (result.improvement.checks if result.improvement else ())
        if check.name == checks[0].name
    ]
    return next((check.failure for check in checks if not check.passed), None)


def _evaluate_group(
    evaluator: HeldOutEvaluator, baselines: BcBaselines, ensemble: DynamicsEnsemble | None, horizon: int
) -> Metrics:
    interpretations = evaluator.agent.instruction_processor.interpret(evaluator.instructions[0])
    return {
        "tasks": [task.name for task in evaluator.data.tasks],
        "episodes": len(evaluator.data.episodes),
        "steps": evaluator.steps,
        "refused": sum(interpretation.refusal_reason is not None for interpretation in interpretations),
        "actions": evaluator.compute_action_metrics(),
        "imitator_explained": baselines.compute_explained_variance(evaluator),
        "unconditioned_explained": baselines.compute_explained_variance(evaluator, conditioned=False),
        "caption_worth": baselines.compute_instruction_value(evaluator),
        "model": evaluator.compute_model_metrics(ensemble, horizon) if ensemble else None,
        "estimate": None,
        "path_match": None,
    }


def _add_estimates(
    groups: dict[str, Metrics], evaluators: Evaluators, ensemble: DynamicsEnsemble
) -> str | None:
    """Returns the reason if the data supports no estimate. The first group validates the model."""
    errors = {name: group["model"]["replay_error"] for name, group in groups.items()}
    if not next(iter(errors.values())) <= MAX_REPLAY_ERROR:
        return "the model mispredicts held-out episodes"
    for name, error in errors.items():
        if error <= MAX_NEW_REPLAY_ERROR:
            groups[name]["estimate"] = evaluators[name].estimate_returns(ensemble, error)
    return None
