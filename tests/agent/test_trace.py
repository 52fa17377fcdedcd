"""A traced step must equal the eager step, to within rounding."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from agent.builders import build_agent
from support import make_random_dataset
from torch.nn import functional as F

from t2da.agent.torch_backend import _TRACES, TorchBackend
from t2da.agent.trace import TracedFunction, UnsupportedOperationError
from t2da.policies import POLICIES, find_policy

CACHED = [("transformer", {"context": 6, "tokens_per_step": tokens}) for tokens in (1, 3)]
EAGER_POLICIES = ("ad", "bc-z", "meta-dt")


def build_model(name, settings):
    dataset = make_random_dataset([50], observations=3, actions=2)
    agent = build_agent(find_policy(name), dataset, settings, condition_start=0.5, condition_per_reward=0.1)
    for weight in agent.inference_model.parameters():
        weight.add_(0.05 * torch.randn_like(weight))  # some layers are initialized to zero
    return agent.inference_model


def run_episode(backend, seed, step_count=8):
    memory_size, *sizes = backend.spec.input_sizes.values()
    rng, memory, outputs = np.random.default_rng(seed), np.zeros((1, memory_size), "f"), []
    for _ in range(step_count):
        inputs = (2 * rng.standard_normal((1, size), "f") for size in sizes)
        action, memory, outside = backend.run_step(memory, *inputs)
        outputs.append(np.hstack([action, memory, outside[None]]))
    return np.array(outputs)


@pytest.mark.parametrize(("name", "settings"), [*((name, {}) for name in POLICIES), *CACHED])
def test_traced_step_equals_eager_step(name, settings):
    model = build_model(
        name, settings | ({"levels": 3} if name in ("diffuser", "dd", "meta-diffuser") else {})
    )
    expected = run_episode(TorchBackend(model, batch_size=2), 0)  # only a batch size of 1 is traced
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(run_episode(TorchBackend(model, batch_size=1), 0), expected, atol=1e-4)
    assert (_TRACES[model]["forward"] is None) == (name in EAGER_POLICIES)


def test_traced_step_is_thread_safe():
    model = build_model("transformer", {})

    def run_seed(seed):
        return run_episode(TorchBackend(model, 1), seed, 40)

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(run_seed, range(4))), list(map(run_seed, range(4))))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x % 0.7 + x.long() % -2,
        lambda x: (1 - x).clamp(min=0.3) / (x > 0).sum(),
        lambda x: F.pad(x, (1, -1, 0, 2), value=3.0).repeat(2, 1, 1)[:, -1, ::2],
        lambda x: torch.stack(x.unbind(1), -1).permute(-1, 0, 1).masked_fill(~(x[0, 0, 0] > 0), 2),
        lambda x: torch.cat([*x.chunk(3, -1)[::-1], x[..., :0], x.long()], -1),
        lambda x: x.gather(-1, x.argmax(-1, keepdim=True)) + x.max(1).values.mean((0, 1)),
        lambda x: F.group_norm(F.conv2d(x[None], torch.ones(4, 2, 3, 3), None, 2, 1), 2),
        lambda x: F.max_pool2d(F.pad(x[None], (0, 1, 2, 0), "replicate"), 3, 2, 1).amax(1),
        lambda x: F.group_norm(x, 1, torch.arange(3.0), torch.arange(3.0)).abs().add_(x.neg().abs_()),
        lambda x: F.scaled_dot_product_attention(x, x, x, x[..., :3] > 1),
        lambda x: F.linear(F.layer_norm(x, (3, 4), eps=0.1), x[0]).softmax(0),
        lambda x: F.gelu(x) + F.silu(x) + F.softplus(x) + x.square() + torch.ones_like(x),
    ],
)
def test_operators_equal_pytorch(function):
    traced = TracedFunction(lambda x: [function(x)], [torch.zeros(2, 3, 4)])
    for values in 2 * np.random.default_rng(0).standard_normal((5, 2, 3, 4), "f"):
        np.testing.assert_allclose(
            traced([values])[0], function(torch.tensor(values)), atol=1e-5, strict=True
        )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: torch.ones(3)[1:].add_(x),
        lambda x: (y := x + 1)[:1].neg_() + y,
        lambda x: x.cumsum(0),
        lambda x: x.add(x, alpha=2),
        lambda x: F.gelu(x, approximate="tanh"),
        lambda x: x.double(),
    ],
)
def test_unsupported_operation_raises(function):
    with pytest.raises(UnsupportedOperationError):
        TracedFunction(lambda x: [function(x)], [torch.zeros(2)])
