"""From metrics on held-out logs to a verdict on the agent. docs/reports.md describes each check."""

from t2da.evaluation.metrics import Metrics
from t2da.improvement.checks import MAX_REPLAY_ERROR, Check

MIN_ADVANTAGE = 0.85  # 0.5 is chance
MIN_INSTRUCTION_VALUE = 0.5
MIN_RETURN_FRACTION = 0.75  # of the range from the control policies' return to the best logs'
MIN_PATH_MATCH = 0.6  # of the range from a constant action's distance from the logged paths to cloning's
# The explained variance against behavior cloning's: the shortfall, or the fraction in a rough comparison.
MAX_BC_SHORTFALL, MIN_BC_FRACTION = 0.04, 0.7
MIN_PRECISE_EPISODES = 10
MIN_BC_EXPLAINED = 0.1  # if cloning explains less, the logged actions cannot evaluate an agent
# Cloning without the instructions: its explained variance, and its error against cloning with them.
MIN_UNCONDITIONED_EXPLAINED, MAX_UNCONDITIONED_ERROR_RATIO, NEGLIGIBLE_ERROR = 0.7, 1.1, 0.002
# No baseline sees the cameras, so the explained variance has absolute limits too: below the first, noisy logs
# and an undertrained agent look alike, and above the second, swapped instructions show the same behavior.
MIN_CAMERA_EXPLAINED, MIN_SWAPPED_EXPLAINED = 0.5, 0.85
MAX_NEW_REPLAY_ERROR = 2 * MAX_REPLAY_ERROR
GROUPS = {"known": "held-out episodes", "new": "held-out tasks", "delivered": "training episodes"}

_FAILURES = {
    "caption worth": "instructions do not predict their tasks' actions, so they may be on the wrong tasks",
    "own instruction in the model": "other tasks' instructions fit the logs as well, so they may be wrong",
    "replay error": "a new instruction's embedding does not predict that task's rewards",
    "return against the best logs": "the agent falls well short of the best logs, so it may be undertrained",
    "gain over swapped instructions": "the agent would earn as much with another task's instruction",
    "logged paths followed": "the agent strays from the logged paths, so it may be undertrained",
    "logged actions explained": "the agent's actions are unlike the logged ones, so it may be undertrained",
    "own instruction in the actions": "the agent fits the logs as well with other tasks' instructions",
}
_SWAP_CHECKS = (
    "own instruction in the model",
    "own instruction in the actions",
    "gain over swapped instructions",
)


def run_offline_checks(metrics: Metrics) -> Metrics:
    """The metrics, with each group's checks and the verdict added."""
    checks = {name: _check_group(name, group, metrics) for name, group in metrics["groups"].items()}
    may_be_synonyms = checks and not metrics.get("quantities_vary")
    if may_be_synonyms and _is_single_behavior(next(iter(metrics["groups"].values()))):
        checks = {name: [c for c in checks[name] if c.name not in _SWAP_CHECKS] for name in checks}
    groups = {
        name: group | {"checks": [check.model_dump() for check in checks[name]]}
        for name, group in metrics["groups"].items()
    }
    outcome, reason = _decide_verdict(checks)
    if groups and _ignores_cameras(next(iter(groups.values()))["actions"]):
        reason += " Its actions hardly depend on the cameras."
    return {"outcome": outcome, "reason": reason} | metrics | {"groups": groups}


def _is_single_behavior(group: Metrics) -> bool:
    """Whether the actions are as predictable without the instructions, which then all mean the same."""
    actions, unconditioned = group["actions"], group["unconditioned_explained"]
    if _has_cameras(actions) and (swapped := actions["swapped_explained"] or 0) >= MIN_SWAPPED_EXPLAINED:
        return _has_similar_error(swapped, actions["explained"])
    is_predictable = unconditioned >= MIN_UNCONDITIONED_EXPLAINED
    return is_predictable and _has_similar_error(unconditioned, group["imitator_explained"])


def _has_similar_error(explained: float, reference_explained: float) -> bool:
    return 1 - explained <= MAX_UNCONDITIONED_ERROR_RATIO * (1 - reference_explained) + NEGLIGIBLE_ERROR


def _has_cameras(actions: Metrics) -> bool:
    return "swapped_frames_explained" in actions


def _ignores_cameras(actions: Metrics) -> bool:
    return _has_cameras(actions) and _has_similar_error(
        actions["swapped_frames_explained"], actions["explained"]
    )


def _check_group(name: str, group: Metrics, metrics: Metrics) -> list[Check]:
    """A model with no discontinuity decides alone, since a good agent may depart from the logged actions.

    An agent can exploit any other model, so that can only fail it, and the logged actions decide too.
    """
    checks = _check_minimum("caption worth", group["caption_worth"], MIN_INSTRUCTION_VALUE)
    model, has_estimate = group["model"], not metrics["no_estimate"]
    action_checks = []
    if not has_estimate or metrics["no_smooth_model"]:
        action_checks = _check_actions(name, group, metrics["imitator_explained"])
    if action_checks and not has_estimate:
        return checks + action_checks
    checks += _check_minimum("own instruction in the model", model and model["own_advantage"], MIN_ADVANTAGE)
    if not has_estimate:  # correct instructions do not validate an agent, but wrong ones fail it
        return [check for check in checks if not check.passed]
    if name == "new":
        error, failure = model["replay_error"], _FAILURES["replay error"]
        checks.append(Check.require_at_most("replay error", error, MAX_NEW_REPLAY_ERROR, failure))
    return checks + action_checks + _check_returns(group)


def _check_actions(name: str, group: Metrics, bc_explained: float) -> list[Check]:
    """`bc_explained` is the first group's. Wrong instructions may lower it on new tasks, but not there."""
    actions = group["actions"]
    if bc_explained < MIN_BC_EXPLAINED and not _has_cameras(actions):
        return []
    checks = _check_minimum("logged paths followed", group["path_match"], MIN_PATH_MATCH)
    if not checks:
        reference = max(min(bc_explained, group["imitator_explained"]), MIN_BC_EXPLAINED)
        # Cloning may memorize its training episodes, sampled actions add variance of their own, and a
        # chunk's later actions are predicted from an earlier observation.
        is_rough = name == "delivered" or group["episodes"] < MIN_PRECISE_EPISODES
        is_rough |= actions["sampled"] or actions.get("open_loop", False)
        minimum = MIN_BC_FRACTION * reference if is_rough else reference - MAX_BC_SHORTFALL
        checks = _check_minimum("logged actions explained", actions["explained"], minimum)
    checks += _check_minimum("own instruction in the actions", actions["own_advantage"], MIN_ADVANTAGE)
    if _has_cameras(actions) and actions["explained"] < MIN_CAMERA_EXPLAINED:  # too little to pass an agent
        return [check for check in checks if not check.passed]
    return checks


def _check_returns(group: Metrics) -> list[Check]:
    if not (estimate := group["estimate"]):
        return []
    best = estimate["best_episodes"]
    minimum = best["blind_return"] + MIN_RETURN_FRACTION * max(
        best["logged_return"] - best["blind_return"], 0
    )
    checks = _check_minimum("return against the best logs", best["lowest_return"], minimum)
    # Where tasks differ in dynamics alone, feedback can make up for a wrong instruction.
    if (group["model"]["reward_dependence"] or 0) > MAX_REPLAY_ERROR:
        gain = estimate["mean_return"] - estimate["swapped_return"]
        checks += _check_minimum("gain over swapped instructions", gain, estimate["spread"])
    return checks


def _check_minimum(name: str, value: float | None, limit: float) -> list[Check]:
    """No check where there is no value."""
    return [] if value is None else [Check.require_at_least(name, value, limit, _FAILURES[name])]


def _decide_verdict(checks: dict[str, list[Check]]) -> tuple[str, str]:
    for group, group_checks in checks.items():
        if failed := [check for check in group_checks if not check.passed]:
            return "flagged", f"Do not trust this agent: on {GROUPS[group]}, {failed[0].failure}."
    checks = {group: checks[group] for group in checks if group != "delivered"}  # it can only fail an agent
    passed = f"The agent passed every check on {' and '.join(GROUPS[group] for group in checks)}."
    if checks.get("new"):
        return "passed", f"{passed} Offline checks do not replace a real trial, so start with care."
    if checks.get("known"):
        return "partly checked", (
            f"{passed} No task could be held out, so new instructions are untested, and instructions on the "
            "wrong tasks would go unnoticed."
        )
    if checks:
        return (
            "unchecked",
            "This agent is unchecked: neither a model nor the logged actions can evaluate it.",
        )
    return "unchecked", "This agent is unchecked: there is too little data to hold any out."
