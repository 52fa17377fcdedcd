"""The requirements of a training step on a GPU. The first two tests run without one."""

import pytest
import torch
from support import SYNCHRONIZING_OPS, make_random_dataset

from t2da.data.processors import Normalizer
from t2da.data.trajectory_buffer import TrajectoryBuffer
from t2da.policies import find_policy
from t2da.policies.base import PolicyDimensions
from t2da.policies.dataset import PolicyDataset, TaskEmbeddings
from t2da.training.device import DeviceSettings
from t2da.training.trainer import Trainer
from t2da.training.updaters import GradientUpdater
from t2da.world_model import WorldModel, WorldSettings

STAGES = ["world", "transformer", "diffuser", "reflex"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def build_stage(name, device, **options):
    """The model, its batch sampler and its settings."""
    torch.manual_seed(0)
    data, options = make_random_dataset([12] * 8, [0] * 4 + [1] * 4), options | {"width": 16, "batch": 8}
    buffer = TrajectoryBuffer(data.episodes, Normalizer.from_dataset(data).to(device))
    if name == "world":
        model = WorldModel(settings := WorldSettings(**options), buffer).to(device)
        return model, lambda: model.sample_batch(buffer), settings
    dataset = PolicyDataset(buffer, TaskEmbeddings.from_matrix(torch.eye(2, device=device)), buffer.rewards)
    settings = (policy_class := find_policy(name)).Settings(**options)
    policy = policy_class(settings, PolicyDimensions.from_dataset(dataset)).to(device)
    policy.fit_statistics(dataset)
    return policy, lambda: policy.sample_batch(dataset), settings


@pytest.mark.parametrize("name", STAGES)
def test_training_step_uses_no_synchronizing_op(name):
    model, sample_batch, _ = build_stage(name, "cpu")
    with torch.profiler.profile() as profile:
        model(sample_batch())["loss"].backward()
    assert not SYNCHRONIZING_OPS & {event.key for event in profile.key_averages()}


def test_policy_subclass_is_not_capturable_unless_it_says_so():
    assert all(find_policy(name).capturable for name in STAGES[1:])
    assert not type("Subclass", (find_policy("transformer"),), {}).capturable


@needs_gpu
@pytest.mark.parametrize("name", STAGES)
def test_gpu_step_never_synchronizes(name):
    model, sample_batch, settings = build_stage(name, "cuda", bfloat16=True)
    hardware = DeviceSettings.detect_device("cuda")
    updater = GradientUpdater(model, lambda: model(sample_batch()), settings, hardware)
    updater.update(0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = updater.update(1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses["loss"].isfinite()


@needs_gpu
@pytest.mark.parametrize("name", STAGES)
def test_graphed_training_matches_eager_training(name):
    def compute_final_loss(cuda_graph):
        model, sample_batch, settings = build_stage(name, "cuda", steps=20, warmup=5, cuda_graph=cuda_graph)
        trainer = Trainer(DeviceSettings.detect_device("cuda"))
        trainer.fit_model(name, model, sample_batch, settings, capturable=True)
        with torch.no_grad(), trainer.fork_rng("check"):
            return model(sample_batch())["loss"]

    torch.testing.assert_close(compute_final_loss(True), compute_final_loss(False), atol=0, rtol=0.01)
