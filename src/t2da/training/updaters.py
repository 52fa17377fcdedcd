"""The update rules that the training loop drives: AdamW on one loss, or one optimizer per component."""

from collections.abc import Callable, Mapping
from typing import Literal, Protocol

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from t2da.schema import StrictModel
from t2da.training.cuda_graph import GraphedStep
from t2da.training.device import DeviceSettings
from t2da.training.distributed import ProcessGroup
from t2da.training.muon import Muon
from t2da.training.soap import Soap

SHORT_RUN_BETA2 = 0.95  # for a loss whose gradients shrink by orders of magnitude within a thousand steps

Losses = dict[str, Tensor]  # scalars; "loss" is minimized
StateDict = dict[str, Tensor]
MATRIX_OPTIMIZERS: dict[str, type[Muon | Soap]] = {"muon": Muon, "soap": Soap}


class Updater(Protocol):
    """Samples with torch's global generator, which the loop saves and restores."""

    def update(self, step: int) -> Mapping[str, Tensor | float]:
        """Take one step, and return metrics."""

    def get_state(self, finished: bool) -> StateDict:
        """Everything needed to resume or, once `finished`, only the result."""

    def load_state(self, state: StateDict, finished: bool) -> None: ...


class OptimizerStep(Protocol):
    def __call__(self, loss: Tensor, *components: str) -> None:
        """One AdamW step of the named components. No other parameter gets a gradient."""


class TrainingSettings(StrictModel):
    steps: PositiveInt = Field(1000, description="Gradient steps.")
    batch: PositiveInt = Field(64, description="Samples per step.")
    learning_rate: PositiveFloat = Field(3e-3, description="AdamW's peak learning rate.")
    warmup: NonNegativeInt = Field(50, description="Steps of linear warm-up.")
    schedule: Literal["linear", "constant"] = Field("linear", description="`linear` decays the rate to 0.")
    weight_decay: NonNegativeFloat = Field(1e-4, description="AdamW's weight decay.")
    optimizer: Literal["adamw", "muon", "soap"] = Field(
        "adamw", description="`muon` and `soap` update the weight matrices, and leave the rest to AdamW."
    )
    beta2: float = Field(0.999, ge=0, lt=1, description="AdamW's decay of its mean squared gradient.")
    clip: PositiveFloat = Field(1.0, description="Maximum gradient norm.")
    bfloat16: bool = Field(False, description="Use bfloat16 if the hardware has it. Helps wide networks.")
    cuda_graph: bool = Field(
        True, description="On a GPU, capture the step as a CUDA graph, if the stage can."
    )

    def compute_learning_rate(self, step: int) -> float:
        decay = 1 - step / self.steps if self.schedule == "linear" else 1.0
        return self.learning_rate * min((step + 1) / (self.warmup + 1), decay)


class ModuleOptimizer:
    """AdamW on a module's trainable parameters. Its state also covers the module's buffers."""

    def __init__(self, module: nn.Module, settings: TrainingSettings, capturable: bool = False) -> None:
        self.module, self.settings = module, settings
        self.parameters = {name: value for name, value in module.named_parameters() if value.requires_grad}
        device = next(iter(self.parameters.values())).device
        self.optimizer = torch.optim.AdamW(
            self.parameters.values(),
            lr=torch.zeros((), device=device) if capturable else 0.0,  # a CUDA graph would freeze a float
            betas=(0.9, settings.beta2),
            weight_decay=settings.weight_decay,
            fused=True,
            capturable=capturable,
        )
        matrix_class = MATRIX_OPTIMIZERS.get(settings.optimizer)
        self.matrix_optimizer = matrix_class(module, settings.weight_decay) if matrix_class else None

    def begin_step(self, step: int) -> None:
        if not self.module.training:
            self.module.train()
        group, learning_rate = self.optimizer.param_groups[0], self.settings.compute_learning_rate(step)
        group["lr"] = group["lr"].fill_(learning_rate) if group["capturable"] else learning_rate

    def apply_gradients(self) -> None:
        nn.utils.clip_grad_norm_(self.parameters.values(), self.settings.clip, foreach=True)
        if self.matrix_optimizer:
            self.matrix_optimizer.consume_gradients(self.optimizer.param_groups[0]["lr"])
        self.optimizer.step()
        self.optimizer.zero_grad()

    def get_state(self, finished: bool) -> StateDict:
        state = add_prefix("weights", self.parameters | dict(self.module.named_buffers()))
        if finished:
            return state
        return state | self._get_matrix_state() | add_prefix("optimizer", get_optimizer_state(self.optimizer))

    def load_state(self, state: StateDict, finished: bool) -> None:
        copy_tensors(self.get_state(finished=True), state)
        if not finished:
            copy_tensors(self._get_matrix_state(), state)
            load_optimizer_state(self.optimizer, strip_prefix("optimizer", state))

    def _get_matrix_state(self) -> StateDict:
        return (
            add_prefix(self.settings.optimizer, self.matrix_optimizer.state) if self.matrix_optimizer else {}
        )


class GradientUpdater(ModuleOptimizer):
    def __init__(
        self,
        module: nn.Module,
        compute_loss: Callable[[], Losses],
        settings: TrainingSettings,
        hardware: DeviceSettings,
        capturable: bool = False,
        processes: ProcessGroup | None = None,
    ) -> None:
        """A `capturable` loss meets the conditions of GraphedStep. `processes` average their gradients."""
        device, self.processes = torch.device(hardware.device), processes or ProcessGroup()
        capturable = capturable and settings.optimizer != "soap"  # it updates its bases in some steps only
        graphed = capturable and settings.cuda_graph and device.type == "cuda" and self.processes.size == 1
        super().__init__(module, settings, capturable=graphed)
        self.compute_loss, self.hardware = compute_loss, hardware
        self._graphed_step = GraphedStep(self._run_step, device) if graphed else None

    def update(self, step: int) -> Losses:
        self.begin_step(step)
        return (self._graphed_step or self._run_step)()

    def _run_step(self) -> Losses:
        with self.hardware.autocast(self.settings.bfloat16):
            losses = self.compute_loss()
        losses["loss"].backward()
        self.processes.average_gradients(self.parameters.values())
        self.apply_gradients()
        return {name: value.detach() for name, value in losses.items()}


class MultiOptimizerUpdater:
    def __init__(
        self,
        components: Mapping[str, tuple[nn.Module, TrainingSettings]],
        run_step: Callable[[OptimizerStep], Losses],
        extra_state: Mapping[str, Tensor],
    ) -> None:
        """`extra_state` holds the other tensors that `run_step` updates in place."""
        self.optimizers = {name: ModuleOptimizer(*component) for name, component in components.items()}
        self.run_step, self.extra_state = run_step, add_prefix("extra", extra_state)

    def update(self, step: int) -> Losses:
        for optimizer in self.optimizers.values():
            optimizer.begin_step(step)
        return self.run_step(self._minimize_loss)

    def _minimize_loss(self, loss: Tensor, *components: str) -> None:
        optimizers = [self.optimizers[name] for name in components]
        loss.backward(inputs=[value for optimizer in optimizers for value in optimizer.parameters.values()])
        for optimizer in optimizers:
            optimizer.apply_gradients()

    def get_state(self, finished: bool) -> StateDict:
        state = dict(self.extra_state)
        for name, optimizer in self.optimizers.items():
            state |= add_prefix(name, optimizer.get_state(finished))
        return state

    def load_state(self, state: StateDict, finished: bool) -> None:
        copy_tensors(self.extra_state, state)
        for name, optimizer in self.optimizers.items():
            optimizer.load_state(strip_prefix(name, state), finished)


@torch.no_grad()
def copy_tensors(targets: StateDict, sources: StateDict) -> None:
    for name, target in targets.items():
        target.copy_(sources[name])


def get_optimizer_state(optimizer: torch.optim.Optimizer) -> StateDict:
    slots = optimizer.state_dict()["state"]
    return {f"{index}.{name}": value for index in slots for name, value in slots[index].items()}


def load_optimizer_state(optimizer: torch.optim.Optimizer, state: StateDict) -> None:
    slots: dict[int, StateDict] = {}
    for key, value in state.items():
        index, name = key.split(".")
        slots.setdefault(int(index), {})[name] = value
    optimizer.load_state_dict({"state": slots, "param_groups": optimizer.state_dict()["param_groups"]})


def add_prefix(prefix: str, state: Mapping[str, Tensor]) -> StateDict:
    return {f"{prefix}/{name}": value for name, value in state.items()}


def strip_prefix(prefix: str, state: Mapping[str, Tensor]) -> StateDict:
    start = f"{prefix}/"
    return {name.removeprefix(start): value for name, value in state.items() if name.startswith(start)}
