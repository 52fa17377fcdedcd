"""What the MuJoCo suites share: loading MuJoCo with a rendering backend, and default settings."""

import os
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from t2da.errors import UserError
from t2da.optional_dependencies import require_extra

FRAME_SIZE = {"width": 400, "height": 288}  # small, because without a GPU rendering is in software
DEFAULT_GL_BACKEND = "egl" if sys.platform == "linux" else "glfw"  # EGL is headless
_PROBE_SCRIPT = """
import mujoco
context = mujoco.GLContext(16, 16)
context.make_current()
mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), 50).free()
context.free()
"""

# The paper's Table 5 has the same row for Cheetah-Vel and Ant-Dir. Width and batch: the authors' code.
PAPER_COLLECT = {
    "mode": "independent",
    "episodes": 200,
    "steps": 500_000,
    "warmup": 2000,
    "checkpoints": 50,  # one every 10,000 steps
    "spacing": 1.0,
    "updates": 1,
    "actor_every": 1,
    "batch": 256,
    "capacity": 500_000,
    "width": 128,
    "learning_rate": 3e-4,
    "annealing": 0.0,
    "bfloat16": False,
    "layer_norm": False,
    "imitation": 0.0,
    "discount": 0.99,
    "soft_update": 0.005,
    "entropy_weight": 0.2,
    "learn_entropy_weight": False,
}
# For the locomotion suites' shared learners.
SHARED_COLLECT = {
    "episodes": 100,
    "round_steps": 200,
    "simulators": 16,
    "spacing": 1.0,
    "evaluations": 1,
    "updates": 4,
    "actor_every": 2,
    "batch": 256,
    "capacity": 300_000,
    "width": 256,
    "learning_rate": 1e-3,
    "annealing": 0.4,
    "bfloat16": True,
}
# For all presets: wider networks, and fewer evaluation episodes because stepping is slow.
COMMON: dict[str, dict[str, Any]] = {
    "transformer": {"width": 128, "context": 1, "batch": 256, "steps": 4000, "bfloat16": True},
    "diffuser": {"width": 128, "steps": 3000, "bfloat16": True},
    "reflex": {"width": 256, "layers": 3, "steps": 15_000, "bfloat16": True},
    "evaluation": {"fresh": 20, "rephrased": 5, "watched": 5},
}
SMALL: dict[str, dict[str, Any]] = {
    # In so few updates, the divergence term alone does not teach the actor a gait.
    "csro": {"cloning": 5.0},
    "unicorn": {"cloning": 5.0},
    # With history a policy copies its last action, so these get the transformer's context.
    "dt": {"context": 1},
    "prompt-dt": {"context": 1},
    "meta-dt": {"context": 1, "prompt_episodes": 0},  # its own episodes are unlike a task's best
    "meta-diffuser": {"steering": 1.0, "noise_scale": 0.1},
    "baku": {"chunk": 2},  # averaging longer chunks smooths out the gait
}
# A small dynamics model is too inaccurate on contacts to pass the model checks.
FAST: dict[str, dict[str, Any]] = {
    "improve": {"model": False, "keep": 0.15},
    "rank": {"width": 128, "steps": 2000, "bfloat16": True},
}


def require_mujoco(suite: str, render: bool) -> None:
    """Select a backend only if `render`, so that a broken one cannot stop a run without rendering.

    Gymnasium reads MUJOCO_GL again on the first render, so an earlier import of MuJoCo does no harm.
    """
    require_extra("mujoco", suite, "mujoco")
    if render:
        os.environ["MUJOCO_GL"] = _probe_gl_backend()
    try:
        import_module("mujoco")
    except Exception as error:  # it loads the MUJOCO_GL backend, which can raise any type
        raise _make_backend_error(f"Cannot import MuJoCo ({error})") from error


def preload_triton() -> None:
    """Call it before rendering. Triton, which PyTorch imports lazily, segfaults if Mesa's LLVM is loaded."""
    if find_spec("triton"):
        import_module("triton")


def _probe_gl_backend() -> str:
    """Runs in a subprocess, because a broken backend can abort the process or print tracebacks."""
    backend = os.environ.get("MUJOCO_GL") or DEFAULT_GL_BACKEND
    probe = subprocess.run(
        [sys.executable, "-P", "-c", _PROBE_SCRIPT],
        env=os.environ | {"MUJOCO_GL": backend},
        capture_output=True,
        check=False,
    )
    if probe.returncode:
        raise _make_backend_error(f"MuJoCo cannot draw with {backend}")
    return backend


def _make_backend_error(failure: str) -> UserError:
    backend = os.environ.get("MUJOCO_GL")
    return UserError(
        f"{failure}. Headless rendering needs EGL. On Debian or Ubuntu: "
        "apt-get install libegl1 libgl1 libgl1-mesa-dri"
        + (f"\nMUJOCO_GL is set to {backend!r}; unset it to use the default." if backend else "")
    )


@contextmanager
def ignore_total_mass_warning() -> Iterator[None]:
    """Gymnasium's HalfCheetah sets the deprecated `settotalmass`, which MuJoCo logs to MUJOCO_LOG.TXT."""
    import mujoco

    messages: list[str] = []
    previous_handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(messages.append)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(previous_handler)
    for message in messages:
        if "settotalmass" not in message:
            warnings.warn(message, stacklevel=1)
