"""A run's directory, and run.json, which records the run's inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from t2da.data.tasks import Task
from t2da.errors import UserError
from t2da.features import OMITTED_IF_EMPTY, FeatureMetadata
from t2da.files import LOCK_NAME, PARTIAL_SUFFIX, read_versioned_json, write_json
from t2da.schema import StrictModel, parse_stored_model
from t2da.suites import Simulator, find_suite
from t2da.suites.gym_adapter import GymSimulator
from t2da.training.device import DeviceSettings

FORMAT = 1
MANIFEST_FILE, STAGES_DIRECTORY, RESULTS_FILE, REPORT_FILE = (
    "run.json",
    "stages",
    "results.json",
    "report.html",
)
EMBEDDINGS_FILE = "embeddings.safetensors"
# These change what is reported, or are already covered by the data's digest.
MUTABLE_PREFIXES = ("evaluation.", "data.")
# A run that was started with one of these defaults of an earlier version keeps it.
FORMER_DEFAULTS = {"improve.model_steps": 5000, "improve.actor_steps": 600}
FORMER_DEFAULTS |= {f"{stage}.cuda_graph": False for stage in ("world", "rank", "policy")}


class Manifest(StrictModel):
    format: int = FORMAT
    settings: dict[str, Any]
    suite: str | None
    env: str | None
    data: str  # the training split's digest
    origin: dict[str, Any]  # how the data was made
    hardware: DeviceSettings
    versions: dict[str, str]
    code: str  # a hash of t2da's source
    tasks: tuple[Task, ...]  # of every split, with their parameters; the agent stores none of this
    initial_agent: str | None = None  # the fingerprint of the agent that is fine-tuned
    # The defaults that followed from the data, so that a resumed run can be validated before that is read.
    data_defaults: Annotated[dict[str, dict[str, Any]], OMITTED_IF_EMPTY] = Field(default_factory=dict)
    processes: int = 1  # that train the policy together

    def find_former_defaults(self) -> dict[str, Any]:
        return {name: value for name, value in FORMER_DEFAULTS.items() if self.settings.get(name) == value}

    def get_inputs(self) -> dict[str, Any]:
        """What must be unchanged for the run to resume."""
        source = {"training data": self.data[:12], "suite": self.suite, "env": self.env}
        hardware = {"device": self.hardware.device, "processes": self.processes}
        return self.settings | source | hardware | {"initial agent": self.initial_agent}


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    def read_manifest(self) -> Manifest | None:
        file = self.path / MANIFEST_FILE
        return (
            parse_stored_model(Manifest, read_versioned_json(file, FORMAT), file) if file.is_file() else None
        )

    def write_manifest(self, manifest: Manifest) -> None:
        write_json(self.path / MANIFEST_FILE, manifest.model_dump(mode="json"))

    def require_run_or_empty(self) -> None:
        """Never write into a directory that holds other files."""
        if self.path.exists() and not (self.path / MANIFEST_FILE).is_file():
            if not self.path.is_dir():
                raise UserError(f"{self.path} is a file, and a run needs a directory.")
            names = (child.name for child in self.path.iterdir())
            if other_files := [
                name for name in names if name != LOCK_NAME and not name.endswith(PARTIAL_SUFFIX)
            ]:
                raise UserError(
                    f"{self.path} is not a run, and holds {other_files[0]!r}. Pass a new or empty --out."
                )

    def require_same_settings(self, stored: Mapping[str, Any], requested: Mapping[str, Any]) -> None:
        names = [
            name
            for name in requested
            if stored.get(name, requested[name]) != requested[name] and not name.startswith(MUTABLE_PREFIXES)
        ]
        if names:
            causes = [name for name in names if "." not in name] or names  # a preset changes dozens
            differences = "".join(f"\n  {name}: was {stored[name]}, now {requested[name]}" for name in causes)
            raise UserError(
                f"{self.path} holds a run with other settings:{differences}\nUse those, or another directory."
            )

    def get_simulator(
        self, suite: str | None = None, env: str | None = None, features: FeatureMetadata | None = None
    ) -> Simulator | None:
        """The one named here, or else the run's own. Nothing that a run stores is ever imported."""
        if not suite and not env and (manifest := self.read_manifest()):
            suite, env = manifest.suite, manifest.env
            if env and ":" in env:
                raise UserError(
                    f"A saved run never imports a module. If you trust it, pass --env {env} again."
                )
        return resolve_simulator(suite, env, features)


def resolve_simulator(
    suite: str | None, env: str | None, features: FeatureMetadata | None = None
) -> Simulator | None:
    if suite and env:
        raise UserError("Give --suite or --env, not both.")
    if env and features:
        return GymSimulator(env, features.observations, tuple(dict(features.images)))
    return find_suite(suite) if suite else GymSimulator(env) if env else None
