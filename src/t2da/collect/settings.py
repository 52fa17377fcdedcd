"""Settings for dataset collection."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from t2da.schema import StrictModel

Quality = Literal["mixed", "medium", "expert"]


class CollectSettings(StrictModel):
    quality: Quality = Field(
        "mixed", description="Record from every checkpoint, from a half-trained one, or from the best."
    )
    episodes: PositiveInt = Field(200, description="Episodes recorded for each training task.")
    demonstrations: PositiveInt = Field(
        10_000, description="Episodes in total, for a suite that is collected by its expert, without SAC."
    )
    mode: Literal["auto", "independent", "shared"] = Field(
        "auto", description="A learner for each task, or one for all. `auto` shares wherever a suite allows."
    )

    steps: PositiveInt = Field(3000, description="Steps per environment during SAC training.")
    warmup: NonNegativeInt = Field(100, description="Initial steps: random actions, and no updates.")
    round_steps: PositiveInt = Field(20, description="Environment steps between rounds of updates.")
    simulators: PositiveInt = Field(8, description="Environments per round, for a shared learner.")
    rescoring_radius: PositiveFloat | None = Field(
        None, description="Relabel rewards for tasks within about this feature distance; by default, all."
    )
    checkpoints: PositiveInt = Field(
        30, description="Checkpoints after the untrained one; at most one per round."
    )
    spacing: PositiveFloat = Field(
        2.0,
        description="1 spaces checkpoints evenly. Larger values save more of them early in training.",
    )
    evaluations: PositiveInt = Field(4, description="Evaluation episodes per checkpoint and task.")
    longest_episode: PositiveInt = Field(10_000, description="Maximum episode length; longer is an error.")

    imitation: NonNegativeFloat = Field(
        0.0, description="Initial weight of the loss for imitating a suite's scripted policy. 0 is plain SAC."
    )
    last_imitation: float = Field(0.01, gt=0, le=1, description="Final fraction of the imitation weight.")
    script_noise: NonNegativeFloat = Field(0.4, description="Action noise of a scripted warm-up.")

    updates: PositiveInt = Field(1, description="SAC updates per environment step.")
    actor_every: PositiveInt = Field(1, description="Critic updates per actor update.")
    batch: PositiveInt = Field(128, description="Batch size per learner.")
    capacity: PositiveInt = Field(1_000_000, description="Replay buffer capacity per learner.")
    width: PositiveInt = Field(64, description="Units in a hidden layer of the actor and the critics.")
    layers: PositiveInt = Field(2, description="Hidden layers.")
    layer_norm: bool = Field(False, description="Normalize the critics' hidden layers.")
    learning_rate: PositiveFloat = Field(2e-3, description="Adam's learning rate.")
    annealing: float = Field(
        0.0, ge=0, le=1, description="Final fraction of steps, over which the learning rate decays to 0."
    )
    bfloat16: bool = Field(
        False, description="Use bfloat16 if the hardware has it. Faster for wide networks."
    )
    discount: float = Field(0.9, ge=0, le=1, description="Discount factor.")
    soft_update: float = Field(0.02, gt=0, le=1, description="Polyak coefficient of the target critics.")
    entropy_weight: PositiveFloat = Field(0.2, description="Initial weight of the entropy bonus.")
    learn_entropy_weight: bool = Field(True, description="Tune the entropy weight to the target entropy.")
    target_entropy: float = Field(-2.0, description="For each action dimension, scaled to [-1, 1].")

    @model_validator(mode="after")
    def _validate_warmup(self) -> Self:
        if self.warmup >= self.steps:
            raise ValueError(f"warmup ({self.warmup}) must be less than steps ({self.steps})")
        return self

    def compute_learning_rate(self, step: int) -> float:
        decay = (1 - step / self.steps) / self.annealing if self.annealing else 1.0
        return self.learning_rate * min(decay, 1.0)

    def compute_imitation_weight(self, step: int) -> float:
        return self.imitation * self.last_imitation ** (step / self.steps)


# Table 5's row for Point-Robot, with the width and batch of the authors' code.
PAPER: dict[str, Any] = {
    "mode": "independent",
    "steps": 2000,
    "warmup": 100,
    "checkpoints": 50,  # one every 40 steps
    "spacing": 1.0,
    "learning_rate": 3e-4,
    "soft_update": 0.005,
    "discount": 0.99,
    "entropy_weight": 0.2,
    "learn_entropy_weight": False,
    "width": 128,
    "batch": 256,
}
