import subprocess
import sys

PROGRAM = """
import sys
sys.modules["torch"] = None  # importing it now fails
import numpy as np
import t2da
from t2da.runtime.backend import BackendSpec

class CountingBackend:
    spec = BackendSpec(("x",), ("u",), 1, 1, 0, False, False, False)

    def run_step(self, memory, task, observation, last_action, reward, noise):
        return [task + observation + memory, memory + 1, observation[:, 0] > 5]

actor = t2da.Actor(CountingBackend(), lambda text, force, goal: np.float32([len(text)]), np.float32([100]), 0)
actions = [actor.act({"x": 10}), actor.act([20])]
actor.instruct("four")
print(*np.concatenate([*actions, actor.act([30])]), actor.outside)
"""


def test_actor_runs_a_numpy_backend_without_torch():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert result.stdout.split() == ["110.0", "121.0", "34.0", "True"], result.stderr
