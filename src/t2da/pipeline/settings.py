"""A run's settings: defaults, the data's, a preset, a suite's, a TOML file and overrides, in that order."""

import json
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from t2da.collect import CollectSettings
from t2da.data import ReadOptions
from t2da.errors import UserError, make_unknown_name_error
from t2da.evaluation.settings import EvaluationSettings
from t2da.improvement.settings import ImproveSettings
from t2da.language.settings import LanguageSettings
from t2da.pipeline.ablations import JointSettings, get_implied_settings
from t2da.pipeline.presets import FULL_IMAGE_TUNING, FULL_TUNING, PRESETS, Overrides
from t2da.policies import POLICIES, find_policy
from t2da.policies.base import GoalSettings, Policy
from t2da.policies.return_conditioning import RankSettings
from t2da.schema import StrictModel, build_settings
from t2da.suites import Simulator
from t2da.training.updaters import TrainingSettings
from t2da.world_model import WorldSettings

SECTIONS: dict[str, type[StrictModel]] = {
    "data": ReadOptions,
    "collect": CollectSettings,
    "world": WorldSettings,
    "language": LanguageSettings,
    "joint": JointSettings,
    "rank": RankSettings,
    "improve": ImproveSettings,
    "evaluation": EvaluationSettings,
}


@dataclass(frozen=True)
class Settings:
    preset: str
    policy_name: str
    seed: int
    data: ReadOptions
    collect: CollectSettings
    world: WorldSettings
    language: LanguageSettings
    joint: JointSettings
    rank: RankSettings
    improve: ImproveSettings
    policy: TrainingSettings
    evaluation: EvaluationSettings

    @property
    def with_goal(self) -> bool:
        return isinstance(self.policy, GoalSettings) and self.policy.with_goal

    def to_flat_dict(self) -> dict[str, Any]:
        """JSON values under the names that `--set` takes."""
        values: dict[str, Any] = {"preset": self.preset, "policy": self.policy_name, "seed": self.seed}
        for stage in (*SECTIONS, "policy"):
            values |= {
                f"{stage}.{key}": value for key, value in getattr(self, stage).model_dump(mode="json").items()
            }
        return values

    def to_toml(self) -> str:
        lines = []
        for stage in (*SECTIONS, "policy"):
            section: StrictModel = getattr(self, stage)
            lines.append(f"\n[{stage}]")
            for key, value in section.model_dump(mode="json").items():
                setting = f"# {key} =" if value is None else f"{key} = {json.dumps(value)}"
                lines.append(f"{setting:<30}  # {type(section).model_fields[key].description}")
        return "\n".join(lines).strip()


def resolve_settings(
    preset: str = "fast",
    policy: str = "transformer",
    seed: int = 0,
    simulator: Simulator | None = None,
    overrides: Iterable[Overrides] = (),
    data_defaults: Overrides | None = None,
) -> Settings:
    if preset not in PRESETS:
        raise make_unknown_name_error("preset", preset, PRESETS)
    policy_class = find_policy(policy)
    section_classes = SECTIONS | {"policy": policy_class.Settings}
    requested = _merge_overrides(overrides, section_classes, policy)
    tuning = FULL_TUNING if requested["language"].get("tuning") == "full" else {}
    image_tuning = FULL_IMAGE_TUNING if requested["policy"].get("image_tuning") == "full" else {}
    defaults = _get_defaults(preset, policy, policy_class, simulator, data_defaults or {})
    values = _merge_overrides([*defaults, tuning, image_tuning, requested], section_classes, policy)
    encoder = Path(str(values["language"].get("encoder", ""))).expanduser()
    if "encoder" in values["language"] and encoder.is_dir():  # so that the agent finds it from anywhere
        values["language"]["encoder"] = str(encoder.resolve())
    sections: dict[str, Any] = {
        stage: build_settings(section_class, stage, values[stage])
        for stage, section_class in section_classes.items()
    }
    for cause, name, value in get_implied_settings(policy, policy_class, sections):
        stage, key = name.split(".")
        if key in requested[stage] and getattr(sections[stage], key) != value:
            raise UserError(f"{name}={requested[stage][key]} cannot be used with {cause}.")
        sections[stage] = sections[stage].model_copy(update={key: value})
    return Settings(preset, policy, seed, **sections)


def _get_defaults(
    preset: str, name: str, policy_class: type[Policy], simulator: Simulator | None, data_defaults: Overrides
) -> list[Overrides]:
    """A baseline gets none of `fast`'s additions, and no setting meant for T2DA's policies."""
    baseline = policy_class.text != "aligned"
    draft = (
        [] if baseline or preset != "draft" else [PRESETS[preset]]
    )  # on top of `fast` and a suite's values
    if preset in ("fast", "draft"):
        preset = "small" if baseline else "fast"
    suite_defaults = simulator.defaults if simulator else {}
    base = policy_class.paper_preset_base if preset == "paper" else None
    groups = ("policy", base) if base else () if baseline else ("policy",)

    def select_applicable(layer: Overrides) -> Overrides:
        shared = {key: value for group in groups for key, value in layer.get(group, {}).items()}
        return {
            **layer,
            "policy": {key: shared[key] for key in shared if key in policy_class.Settings.model_fields},
        }

    layers = [
        select_applicable(layer)
        for layer in (
            {} if preset == "paper" else data_defaults,
            suite_defaults.get("all", {}),
            PRESETS[preset],
            suite_defaults.get(preset, {}),
        )
    ]
    return [
        *layers,
        {"policy": policy_class.presets.get(preset, {}), name: suite_defaults.get(preset, {}).get(name, {})},
        *map(select_applicable, draft),
    ]


def _merge_overrides(
    layers: Iterable[Overrides], section_classes: Mapping[str, type[StrictModel]], policy: str
) -> dict[str, Any]:
    """Each stage's values, with later overrides winning. A group named as the policy counts as `policy`."""
    values: dict[str, dict[str, Any]] = {stage: {} for stage in section_classes}
    for layer in layers:
        for stage in (name for name in layer if name not in section_classes and name != policy):
            if stage not in POLICIES:
                raise make_unknown_name_error("group of settings", stage, [*section_classes, *POLICIES])
            build_settings(POLICIES[stage].Settings, stage, layer[stage])  # only validates
        for stage in section_classes:
            values[stage] |= layer.get(stage, {})
        values["policy"] |= layer.get(policy, {})
    return values


def read_config(path: Path) -> Overrides:
    try:
        return parse_overrides(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not valid UTF-8 TOML: {error}.") from error


def parse_overrides(values: Mapping[str, Any]) -> Overrides:
    """Accepts {"world": {"steps": 5}} and {"world.steps": 5}."""
    layer: dict[str, dict[str, Any]] = {}
    for name, value in values.items():
        stage, _, key = name.strip().lower().partition(".")
        if not key and not isinstance(value, Mapping):
            raise UserError(f"The setting {name!r} needs its stage, as in policy.steps or world.steps.")
        named = {key: value} if key else value
        layer.setdefault(stage, {}).update({key.lower().replace("-", "_"): named[key] for key in named})
    return layer
