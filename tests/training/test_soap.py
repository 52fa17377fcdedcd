import copy

import torch
from torch import nn

from t2da.training.device import DeviceSettings
from t2da.training.updaters import GradientUpdater, TrainingSettings

STEP_COUNT = 200


def make_updater(model, optimizer):
    """The targets are small differences of inputs that vary widely."""
    generator = torch.Generator().manual_seed(0)
    common, targets = torch.randn(2, 128, 2, generator=generator)
    inputs = torch.cat([common, common + 0.02 * targets], 1)

    def compute_loss():
        return {"loss": (model(inputs, torch.ones(128, 2)) - targets).square().mean()}

    settings = TrainingSettings(steps=STEP_COUNT, warmup=0, learning_rate=0.5, optimizer=optimizer)
    return GradientUpdater(model, compute_loss, settings, DeviceSettings())


def test_soap_solves_an_ill_conditioned_problem_and_resumes_exactly():
    torch.manual_seed(0)
    model = nn.Bilinear(4, 2, 2, bias=False)
    original, resumed, adamw = (
        make_updater(copy.deepcopy(model), name) for name in ("soap", "soap", "adamw")
    )
    for step in range(30):
        original.update(step)
    resumed.load_state(copy.deepcopy(original.get_state(finished=False)), finished=False)
    losses = [original.update(step)["loss"] for step in range(30, STEP_COUNT)]
    assert [resumed.update(step)["loss"] for step in range(30, STEP_COUNT)] == losses
    assert losses[-1] < 0.1 * [adamw.update(step)["loss"] for step in range(STEP_COUNT)][-1]
