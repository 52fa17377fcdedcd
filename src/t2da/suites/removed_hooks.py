"""Hooks that subclasses used to override, and their replacements. Overriding one is an error."""

from collections.abc import Iterable

SIMULATOR_HOOKS = {
    "default_params": "Simulator.get_default_params",
    "reported": "EvaluationSpec(info_metrics=)",
    "headline": "EvaluationSpec(headline_tasks=)",
    "path_axes": "EvaluationSpec(path_axes=)",
    "one_scene": "EvaluationSpec(has_one_scene=)",
    "optimum": "EvaluationSpec(compute_optimal_return=)",
    "goal": "EvaluationSpec(get_goal_position=)",
    "measures": "CollectorHooks(info_keys=)",
    "steps_in_threads": "CollectorHooks(use_threads=)",
    "script": "CollectorHooks(make_scripted_policy=)",
    "lone_view": "CollectorHooks(build_independent_inputs=)",
    "lone_bonus": "CollectorHooks(compute_independent_bonus=)",
    "rescore": "CollectorHooks(relabel_rewards=)",
    "collector_view": "CollectorHooks(build_shared_inputs=)",
    "collector_wiring": "CollectorHooks(get_action_permutations=)",
    "coach": "CollectorHooks(shape_shared_rewards=)",
}
SUITE_HOOKS = {
    "make_env": "Simulator.make_env",
    "draw_params": "TaskSampler(sample_params=)",
    "caption": "InstructionGenerator(write_instruction=)",
    "rephrase": "InstructionGenerator(write_paraphrase=)",
    "phrasings": "InstructionGenerator(families=)",
    "tasks": "TaskSampler(fixed_tasks=)",
    "draw_tasks": "TaskSampler(fixed_tasks=)",
    "features": "TaskSampler(get_task_features=)",
}
REPLACEMENTS = SUITE_HOOKS | SIMULATOR_HOOKS


def describe_replacements(hooks: Iterable[str]) -> str:
    return "; ".join(f"replace {hook} with {REPLACEMENTS[hook]}" for hook in hooks) + " (docs/extending.md)"
