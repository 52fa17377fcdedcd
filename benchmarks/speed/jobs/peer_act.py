"""LeRobot's ACT with its default configuration and random weights, at Meta-World's sizes."""

from collections.abc import Iterator, Sequence
from functools import partial
from statistics import median

import torch
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.act.modeling_act import ACTPolicy

from benchmarks.speed.jobs import time_steps

CAMERA, STATE, CALL_COUNT = "observation.images.corner2", "observation.state", 3


def time_inference(sides: Sequence[int]) -> Iterator[dict[str, dict[str, float]]]:
    """The network alone, without LeRobot's preprocessing, on a square frame of each of `sides`."""
    config = ACTConfig(
        input_features={
            CAMERA: PolicyFeature(FeatureType.VISUAL, (3, sides[0], sides[0])),
            STATE: PolicyFeature(FeatureType.STATE, (4,)),
        },
        output_features={"action": PolicyFeature(FeatureType.ACTION, (4,))},
        pretrained_backbone_weights=None,
        device="cpu",
    )
    policy = ACTPolicy(config).eval()
    weights = sum(weight.numel() for weight in policy.parameters())

    @torch.inference_mode()
    def time_side(side: int) -> dict[str, float]:
        batch = {CAMERA: torch.rand(1, 3, side, side), STATE: torch.zeros(1, 4)}
        predict = partial(policy.predict_action_chunk, batch)
        seconds = median(time_steps(predict, 1) for _ in range(CALL_COUNT))
        return {"seconds": seconds, "weights": weights, "chunk": config.chunk_size}

    while True:
        yield {str(side): time_side(side) for side in sides}
