"""Decision Transformer (Chen et al., 2021), on all tasks pooled: T2DA-T with a constant text token."""

from typing import Literal

from pydantic import Field, PositiveInt

from t2da.baselines.defaults import SmallTransformerSettings
from t2da.features import FeatureType
from t2da.policies.transformer import TransformerPolicy, TransformerSettings


class DtSettings(SmallTransformerSettings, TransformerSettings):
    condition: Literal["return"] = Field("return", description="The return-to-go.")
    steps: PositiveInt = Field(9000, description="Gradient steps.")
    batch: PositiveInt = Field(128, description="Windows per step.")
    context: PositiveInt = Field(4, description="Steps of history.")


class DecisionTransformer(TransformerPolicy):
    feature_types = TransformerPolicy.feature_types - {FeatureType.IMAGE}
    Settings, text, paper_preset_base = DtSettings, "none", "transformer"
