"""Settings of offline improvement."""

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from t2da.schema import StrictModel


class ImproveSettings(StrictModel):
    enabled: bool = Field(
        False, description="Improve on the data: with a dynamics model, or else by filtering."
    )
    keep: float = Field(
        1.0,
        gt=0,
        le=1,
        description="Where no model is used, the best fraction of each task's episodes to clone.",
    )
    copies: int = Field(0, ge=0, le=100, description="Translated copies to add of each of those episodes.")
    points: tuple[NonNegativeInt, ...] = Field(
        (), description="The first observation index of each (x, y, z) that such a copy translates."
    )
    shift: NonNegativeFloat = Field(
        0.1, description="The translation's standard deviation, in the data's units."
    )
    model: bool = Field(True, description="Try to improve an actor inside a model of the data.")
    members: int = Field(3, ge=2, description="Models in the ensemble. The last is held out for evaluation.")
    width: PositiveInt = Field(128, description="Width of the models' and the actor's hidden layers.")
    model_steps: PositiveInt = Field(3000, description="Gradient steps of the ensemble.")
    actor_steps: PositiveInt = Field(300, description="Gradient steps through the model.")
    horizon: PositiveInt = Field(20, description="Steps of each rollout that the actor learns from.")
    task_spread: NonNegativeFloat = Field(
        0.25, description="Scale of the perturbation of task embeddings in model rollouts."
    )
    policy_fraction: float = Field(
        1 / 3,
        gt=0,
        description="Of policy.steps, for cloning improved episodes, whose actions have no noise.",
    )
    imagined_steps: PositiveInt = Field(200_000, description="Steps of improved episodes for the policy.")
