"""Stage c: the policies and their registry."""

from typing import Any

from t2da.policies.base import Policy, Step
from t2da.registry import Registry

BUILT_IN = {
    "transformer": "t2da.policies.transformer:TransformerPolicy",
    "diffuser": "t2da.policies.diffuser:DiffuserPolicy",
    "reflex": "t2da.policies.mlp:MlpPolicy",
    "csro": "t2da.baselines.csro:Csro",
    "unicorn": "t2da.baselines.unicorn:Unicorn",
    "ad": "t2da.baselines.algorithm_distillation:AlgorithmDistillation",
    "bc-z": "t2da.baselines.bc_z:BcZ",
    "baku": "t2da.baselines.baku:Baku",
    "prompt-dt": "t2da.baselines.prompt_dt:PromptDt",
    "meta-dt": "t2da.baselines.meta_dt:MetaDt",
    "meta-diffuser": "t2da.baselines.meta_diffuser:MetaDiffuser",
    "dt": "t2da.baselines.decision_transformer:DecisionTransformer",
    "dd": "t2da.baselines.decision_diffuser:DecisionDiffuser",
}


def _validate_policy(name: str, policy_class: Any) -> type[Policy]:
    if not (
        isinstance(policy_class, type)
        and issubclass(policy_class, Policy)
        and hasattr(policy_class, "Settings")
    ):
        raise TypeError("it is not a subclass of t2da.policies.Policy with its own Settings")
    return policy_class


POLICIES = Registry("policy", "t2da.policies", BUILT_IN, _validate_policy)
find_policy = POLICIES.find_entry

__all__ = ["POLICIES", "Policy", "Step", "find_policy"]
