"""The device, precision and thread count. A run fixes them at its first start, since each changes results."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from t2da.errors import UserError
from t2da.schema import StrictModel


class DeviceSettings(StrictModel):
    device: str = "cpu"
    bfloat16: bool = False
    threads: int = 1
    onednn: bool = False  # float32 matmul go to oneDNN instead of MKL

    @classmethod
    def detect_device(cls, device: str = "auto") -> "DeviceSettings":
        selected = choose_device(device)
        if selected.type == "cuda":
            bfloat16, onednn = torch.cuda.is_bf16_supported(including_emulation=False), False
        else:  # Without these instructions bfloat16 is emulated, and slower than float32.
            has_avx512, has_amx = torch.cpu._is_avx512_bf16_supported(), torch.cpu._is_amx_tile_supported()
            # The first without the second is AMD's Zen 4 or later, where MKL runs at half speed.
            bfloat16, onednn = has_avx512 or has_amx, has_avx512 and not has_amx
        return cls(device=str(selected), bfloat16=bfloat16, threads=torch.get_num_threads(), onednn=onednn)

    def autocast(self, enabled: bool = True) -> torch.autocast:
        return torch.autocast(
            torch.device(self.device).type, torch.bfloat16, enabled=enabled and self.bfloat16
        )

    @contextmanager
    def fork_rng(self, seed: int) -> Iterator[None]:
        """Run a block with `seed` and these settings, then restore the caller's state."""
        device, threads = torch.device(self.device), torch.get_num_threads()
        matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        precision = matmul.fp32_precision
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            torch.default_generator.manual_seed(seed)
            if device.type == "cuda":
                with torch.cuda.device(device):
                    torch.cuda.manual_seed(seed)
            torch.set_num_threads(self.threads)
            # Allowing bfloat16 is the one switch that selects oneDNN, which rounds to it only with AMX.
            matmul.fp32_precision = "bf16" if self.onednn else precision
            try:
                yield
            finally:
                torch.set_num_threads(threads)
                matmul.fp32_precision = precision

    def get_rng_state(self) -> dict[str, torch.Tensor]:
        cuda = {"random/cuda": torch.cuda.get_rng_state(self.device)} if self.device != "cpu" else {}
        return {"random/cpu": torch.get_rng_state()} | cuda

    def set_rng_state(self, state: dict[str, torch.Tensor]) -> None:
        torch.set_rng_state(state["random/cpu"])
        if self.device != "cpu":
            torch.cuda.set_rng_state(state["random/cuda"], self.device)


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device_type, _, index = name.partition(":")
    if name != "cpu" and (device_type != "cuda" or not (index or "0").isdecimal()):
        raise UserError(f"Unknown device {name!r}. Choose from: auto, cpu, cuda, cuda:N.")
    if device_type == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise UserError(
            f"There is no device {name!r}: PyTorch sees {torch.cuda.device_count()} CUDA devices."
        )
    return torch.device(name)
