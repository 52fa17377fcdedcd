"""The settings that are implied by omitting or joining a stage. The baselines omit stages too."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from pydantic import Field

from t2da.policies.base import Policy, PolicySettings
from t2da.schema import StrictModel

# These need a trained world model.
NO_TRAJECTORY_EMBEDDINGS = {"language.quantities": False, "language.regress": False, "language.words": False}
NO_ALIGNMENT = NO_TRAJECTORY_EMBEDDINGS | {
    "language.align": False,
    "language.tuning": "lora",  # untrained, it changes nothing, and the agent holds no copy of the base model
    "language.rewordings": False,
    "language.refusal": False,
    "world.enabled": False,
    "joint.stages": "none",
}
NO_IMPROVEMENT = {"improve.enabled": False}
NO_TEXT = NO_ALIGNMENT | {"improve.model": False, "language.enabled": False, "language.suite_captions": 0}


class JointSettings(StrictModel):
    stages: Literal["none", "ab", "abc"] = Field(
        "none",
        description="Train together (a) the world model, (b) alignment and (c) the policy (Appendix F).",
    )


def get_implied_settings(
    name: str, policy_class: type[Policy], sections: Mapping[str, Any]
) -> Iterator[tuple[str, str, Any]]:
    """Each setting that another choice determines: that choice, the setting, and its value."""
    language, joint_stages = sections["language"], sections["joint"].stages
    conditioned = issubclass(policy_class.Settings, PolicySettings)
    # Ranks and improvement start from trained task embeddings.
    no_embeddings = NO_IMPROVEMENT | ({"policy.condition": "return"} if conditioned else {})
    rules: list[tuple[bool, str, Mapping[str, Any]]] = [
        (policy_class.text == "none", f"the policy {name}, which reads no text", NO_TEXT),
        (policy_class.text == "pretrained", f"the policy {name}, which has no stage of T2DA's", NO_ALIGNMENT),
        (policy_class.text != "aligned" or not conditioned, f"the policy {name}", NO_IMPROVEMENT),
        (not language.enabled, "language.enabled=false", NO_TEXT),
        (not language.align, "language.align=false", NO_ALIGNMENT),
        (
            not sections["world"].enabled,
            "world.enabled=false",
            NO_TRAJECTORY_EMBEDDINGS | {"joint.stages": "none"},
        ),
        (joint_stages != "none", f"joint.stages={joint_stages}", NO_TRAJECTORY_EMBEDDINGS),
        (joint_stages == "abc", "joint.stages=abc", no_embeddings),
    ]
    for applies, cause, values in rules:
        if applies:
            yield from ((cause, setting, value) for setting, value in values.items())
