"""Settings of the language stage."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from t2da.training.updaters import TrainingSettings

MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


class LanguageSettings(TrainingSettings):
    enabled: bool = Field(True, description='False is "w/o text": the policy gets no task input.')
    align: bool = Field(True, description='False is "w/o align": the text encoder stays as pretrained.')
    caption_style: Literal["standard", "noisy", "conversational"] = Field(
        "standard", description="Style of a suite's instructions, in training and tests (Appendix H)."
    )
    steps: PositiveInt = Field(1000, description="Gradient steps.")
    batch: PositiveInt = Field(12, description="Instructions per step.")
    learning_rate: PositiveFloat = Field(
        5e-3, description="AdamW's peak rate, capped at 16 / (the encoder's width x layers)."
    )
    warmup: NonNegativeInt = Field(20, description="Learning rate warm-up steps.")
    weight_decay: NonNegativeFloat = Field(4.0, description="High, to limit overfitting on few instructions.")
    bfloat16: bool = Field(True, description="Use bfloat16 if the hardware has it.")
    cuda_graph: Literal[False] = Field(False, description="Always off: input lengths vary.")
    encoder: str = Field(
        "sentence-transformers/all-MiniLM-L6-v2", description="A Hugging Face name or a local directory."
    )
    tuning: Literal["lora", "full"] = Field("lora", description="How the encoder is fine-tuned.")
    rank: PositiveInt = Field(16, description="LoRA's rank; its alpha is twice this.")
    dropout: float = Field(0.0, ge=0, lt=1, description="LoRA's dropout.")
    joint: PositiveInt = Field(32, description="Size of the joint text and trajectory embedding space.")
    temperature: PositiveFloat = Field(0.2, description="Initial value of the learned temperature.")
    regress: bool = Field(False, description="Give the policy the predicted trajectory embedding.")
    quantities: bool = Field(False, description="Pass numbers to the policy as exact values.")
    recurrent: bool = Field(
        False,
        description="If tasks differ only in numbers, train an LSTM on word embeddings instead of LoRA.",
    )
    words: bool = Field(False, description="The words reach the policy, and modulate its observation.")
    embedding_weight: NonNegativeFloat = Field(
        1.0, description="Scale of the aligned embedding. With 0, the policy gets words and quantities only."
    )
    suite_captions: NonNegativeInt = Field(0, description="Total instructions that a suite generates.")
    rewordings: bool = Field(False, description="Also train on paraphrases of every instruction.")
    refusal: bool = Field(False, description="Refuse instructions that were not understood.")
