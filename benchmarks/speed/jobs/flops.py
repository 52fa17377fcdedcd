"""Count a step's FLOPs, and measure the processor's peak FLOP/s."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed.jobs import time_steps

SIZE = 1024


def count_flops[T](step: Callable[[], T]) -> tuple[T, int]:
    with FlopCounterMode(display=False) as counter:
        return step(), counter.get_total_flops()


def measure_peak_flops() -> dict[str, Any]:
    """FLOP/s of a large matrix multiplication, on the kernels that training uses."""
    from t2da.training.device import DeviceSettings  # the peers import this module, and lack t2da

    def measure_flops(precision: str) -> float:
        square = torch.randn(SIZE, SIZE).to(getattr(torch, precision))
        return 2 * SIZE**3 / min(time_steps(lambda: square @ square, 3) for _ in range(10))

    hardware = DeviceSettings.detect_device("cpu")
    with hardware.fork_rng(0):
        return {
            precision: measure_flops(precision)
            for precision in ["bfloat16"] * hardware.bfloat16 + ["float32"]
        }
