"""Presets, as overrides of the defaults. `policy` applies to every policy, and a name to that one."""

from collections.abc import Mapping
from typing import Any

from t2da.collect import PAPER as PAPER_COLLECT

Overrides = Mapping[str, Mapping[str, Any]]  # {stage: {key: value}}

# Appendix D and the Point-Robot columns of Tables 5 to 7. Where the paper is silent, its authors' code.
_CONSTANT_RATE = {"schedule": "constant", "warmup": 0, "batch": 128, "bfloat16": True}
PAPER: Overrides = {
    "collect": PAPER_COLLECT,
    "world": _CONSTANT_RATE
    | {"layers": 6, "heads": 8, "width": 256, "embedding": 256, "decoder_width": 256, "tokens_per_step": 3}
    | {"dropout": 0.1, "learning_rate": 5e-4, "steps": 3500},
    "language": _CONSTANT_RATE
    | {"encoder": "openai/clip-vit-base-patch32", "joint": 256, "temperature": 0.02}
    | {"dropout": 0.1, "learning_rate": 1e-4, "weight_decay": 0.0, "steps": 3500},
    "policy": _CONSTANT_RATE | {"steps": 100_000, "learning_rate": 1e-4},
    "transformer": {"layers": 3, "heads": 1, "width": 128, "context": 20, "tokens_per_step": 3}
    | {"dropout": 0.1, "warmup": 10_000, "clip": 0.25},
    "diffuser": {
        "layers": 4,
        "heads": 8,
        "width": 128,
        "horizon": 10,
        "noise_scale": 0.5,
        "batch": 256,
        "learning_rate": 5e-5,
    },
}

FAST: Overrides = {
    "language": {"quantities": True, "suite_captions": 16_000, "rewordings": True, "refusal": True}
    | {"recurrent": True}
    | {"steps": 800, "batch": 24, "learning_rate": 3e-3, "weight_decay": 0.3, "regress": True, "words": True},
    "improve": {"enabled": True},
    "policy": {"condition": "rank", "target": 0.9},
    "transformer": {"task_in_every_token": True},
    "diffuser": {"predict": "plan", "guidance": 1.0, "condition_dropout": 0.0, "levels": 5},
}

# Applied on top of FAST: the dataset's own instructions, behavior cloning, and short budgets.
DRAFT: Overrides = {
    "world": {"steps": 50, "batch": 16},
    "language": {"steps": 60, "suite_captions": 0, "rewordings": False, "refusal": False},
    "rank": {"steps": 150, "learning_rate": 1e-2, "warmup": 10},
    "improve": {"enabled": False},
    "policy": {"steps": 150, "learning_rate": 1e-2, "warmup": 20},
    "transformer": {"layers": 1},
}

# Weight decay pulls LoRA's weights to the pretrained encoder, but would pull the encoder's own to zero.
FULL_TUNING: Overrides = {"language": {"learning_rate": 1e-4, "weight_decay": 0.0}}
FULL_IMAGE_TUNING: Overrides = {"policy": {"learning_rate": 2e-4, "weight_decay": 0.0}}

PRESETS: dict[str, Overrides] = {"fast": FAST, "draft": DRAFT, "small": {}, "paper": PAPER}
