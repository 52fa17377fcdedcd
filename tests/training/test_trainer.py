from dataclasses import replace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from t2da.errors import UserError
from t2da.files import lock_directory, write_atomically, write_bytes
from t2da.training import trainer as trainer_module
from t2da.training.checkpoint import CorruptFileError, read_tensors, write_tensors
from t2da.training.device import DeviceSettings
from t2da.training.loggers import MetricsLogger, read_metrics
from t2da.training.trainer import Trainer
from t2da.training.updaters import MultiOptimizerUpdater, TrainingSettings


def fit_line(trainer, interrupt_at=None, nan_at=None, callback=None):
    """Learns y = 3x through dropout. Returns the weight and the number of steps taken."""
    with trainer.fork_rng("line"):
        model, calls = nn.Sequential(nn.Dropout(0.05), nn.Linear(1, 1, bias=False)).to(trainer.device), []

    def sample_batch():
        calls.append(1)
        if len(calls) == interrupt_at:
            raise KeyboardInterrupt
        return torch.randn(32, 1, device=trainer.device) * (torch.nan if len(calls) == nan_at else 1)

    def compute_loss(inputs):
        return {"loss": (model(inputs) - 3 * inputs).square().mean()}

    settings = TrainingSettings(steps=100, learning_rate=0.2, warmup=5)
    trainer.fit_model("line", model, sample_batch, settings, callback, compute_loss)
    return model[1].weight.item(), len(calls)


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
    ]
)
def trainer(request, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer_module, "CHECKPOINT_SECONDS", 0)
    return Trainer(DeviceSettings(device=request.param), folder=tmp_path / "stages")


def test_resumed_stage_equals_an_uninterrupted_one_and_repeats_no_metrics(trainer, tmp_path):
    expected, _ = fit_line(Trainer(trainer.hardware))
    with pytest.raises(KeyboardInterrupt):
        fit_line(replace(trainer, logger=MetricsLogger(tmp_path)), interrupt_at=8)
    assert fit_line(replace(trainer, logger=MetricsLogger(tmp_path))) == (expected, 94)
    assert expected == pytest.approx(3, abs=0.3)
    assert [row["step"] for row in read_metrics(tmp_path)["line"]] == list(range(2, 101, 2))
    events = EventAccumulator(str(tmp_path / "tensorboard" / "line")).Reload()
    losses = [row["loss"] for row in read_metrics(tmp_path)["line"]]
    assert [event.value for event in events.Scalars("line/loss")] == pytest.approx(losses)


@pytest.mark.parametrize("multi_optimizer", [False, True])
def test_checkpoint_restores_buffers_on_resume_and_when_finished(trainer, multi_optimizer):
    def fit_batch_norm(trainer, interrupt_at=None):
        model, settings, calls = nn.BatchNorm1d(2).to(trainer.device), TrainingSettings(steps=10), []

        def compute_loss(_=None):
            calls.append(1)
            if len(calls) == interrupt_at:
                raise KeyboardInterrupt
            return {"loss": model(3 + torch.randn(8, 2, device=trainer.device)).square().mean()}

        def run_step(minimize):
            minimize((losses := compute_loss())["loss"], "model")
            return losses

        if multi_optimizer:
            trainer.run_updater("norm", MultiOptimizerUpdater({"model": (model, settings)}, run_step, {}), 10)
        else:
            trainer.fit_model("norm", model, lambda: None, settings, None, compute_loss)
        return model.state_dict(), len(calls)

    expected, _ = fit_batch_norm(Trainer(trainer.hardware))
    assert expected["running_mean"].min() > 1
    with pytest.raises(KeyboardInterrupt):
        fit_batch_norm(trainer, interrupt_at=7)
    for remaining_steps in (4, 0):
        torch.testing.assert_close(fit_batch_norm(trainer), (expected, remaining_steps), atol=0, rtol=0)


def test_callback_changes_neither_training_nor_the_callers_generator():
    state = torch.get_rng_state()
    assert fit_line(Trainer(), callback=lambda: {"value": float(torch.rand(()))}) == fit_line(Trainer())
    assert torch.get_rng_state().equal(state)


def test_cache_hits_only_for_the_same_inputs(tmp_path):
    trainer = Trainer(cache=tmp_path)
    weight, _ = fit_line(trainer.add_dependencies("a"))
    assert fit_line(trainer.add_dependencies("a")) == (weight, 0)
    assert (
        fit_line(trainer.add_dependencies("b"))[1]
        == fit_line(replace(trainer, seed=1).add_dependencies("a"))[1]
        == 100
    )


def test_cached_result_is_computed_once_for_the_same_inputs(tmp_path):
    trainer = Trainer(folder=tmp_path / "run", cache=tmp_path / "cache")

    def get_result(inputs, value):
        return (
            trainer.add_dependencies(inputs)
            .load_or_compute_result("slow", lambda: {"x": torch.tensor(value)})["x"]
            .item()
        )

    assert [get_result("a", 1), get_result("a", 2), get_result("b", 3)] == [1, 1, 3]
    assert not (tmp_path / "run").exists()


def test_nan_loss_stops_with_the_last_good_checkpoint_intact(trainer):
    with pytest.raises(UserError, match=r"diverged in the line stage.*step 32"):
        fit_line(trainer, nan_at=31)
    state, metadata = read_tensors(trainer.folder / "line.safetensors")
    assert metadata["step"] == 30
    assert state["weights/1.weight"].isfinite().all()


def test_corrupt_checkpoint_is_reported_and_recomputed(trainer, capsys):
    first = fit_line(trainer)
    file = trainer.folder / "line.safetensors"
    file.write_bytes(file.read_bytes()[:-3])
    assert fit_line(trainer) == first
    assert "line.safetensors is truncated" in capsys.readouterr().err


def test_checksum_detects_a_flipped_bit(tmp_path):
    write_tensors(tmp_path / "t", {"a": torch.ones(4)})
    content = bytearray((tmp_path / "t").read_bytes())
    content[-2] ^= 1
    (tmp_path / "t").write_bytes(content)
    with pytest.raises(CorruptFileError, match="altered"):
        read_tensors(tmp_path / "t")


def test_failed_write_keeps_the_old_file_and_leaves_no_temporary_file(tmp_path):
    write_bytes(tmp_path / "file", b"old")
    with pytest.raises(OSError, match="full"), write_atomically(tmp_path / "file") as partial:
        partial.write_bytes(b"ne")
        raise OSError("full")
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("file", b"old")]


def test_directory_has_one_writer_at_a_time(tmp_path):
    with (
        lock_directory(tmp_path),
        pytest.raises(UserError, match="Another process"),
        lock_directory(tmp_path),
    ):
        pass


def test_float32_products_stay_float32_on_the_chosen_kernels():
    before = torch.backends.mkldnn.matmul.fp32_precision
    with DeviceSettings.detect_device("cpu").fork_rng(0):
        left, right = torch.randn(2, 256, 256)
        torch.testing.assert_close(left @ right, (left.double() @ right.double()).float(), atol=1e-3, rtol=0)
    assert torch.backends.mkldnn.matmul.fp32_precision == before
