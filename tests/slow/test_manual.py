"""The examples that need a whole default run, as they are printed. test_docs.py has the quick ones."""

import json
import re
import runpy

import numpy as np
import pytest
from manual import ROOT, find_code_block, run_commands, run_python, start_server

from t2da.files import read_json

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    """Where `make demo` has run. Later runs find its stages in the cache."""
    demo_directory = tmp_path_factory.mktemp("manual")
    recipe = re.search(r"^demo:.*\n((?:\t.*\n)+)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1]
    run_commands(demo_directory, "\n".join(re.findall(r"\$\(BIN\)/(.*)", recipe)))
    return demo_directory


def get_script_action(demo_directory, script):
    return json.loads(
        run_python(demo_directory, "-c", f"{script}print(list(map(float, action)))").splitlines()[-1]
    )


@pytest.fixture(scope="module")
def point_directory(demo_directory):
    """The same, once python.md's first example has made runs/point."""
    x, y = get_script_action(demo_directory, find_code_block("python.md", 'out="runs/point"'))
    assert x > 0.5 and y < -0.5
    return demo_directory


def test_the_demo_ends_near_the_optimum_and_its_agent_follows_the_readme(demo_directory):
    assert read_json(demo_directory / "runs/demo/results.json")["fresh"]["mean_regret"] < 0.5
    assert (demo_directory / "runs/demo/report.html").exists()
    x, y = get_script_action(demo_directory, find_code_block("README.md", "import t2da"))
    assert x < -0.5 and y > 0.5


def test_both_bounded_exports_keep_to_their_bounds(point_directory):
    script = find_code_block("runtime.md", "export_onnx") + "import json; print(json.dumps(task))"
    (point_directory / "task.json").write_text(run_python(point_directory, "-c", script).splitlines()[-1])
    loop = find_code_block("runtime.md", "InferenceSession")
    from_python = run_python(point_directory, "-c", loop)
    run_commands(point_directory, find_code_block("runtime.md", "--low -0.5"))
    assert run_python(point_directory, "-c", loop) == from_python
    actions = np.array([line.split()[2:] for line in from_python.splitlines()], float)
    assert (actions >= -0.5).all() and (actions <= [0.5, 0.2001]).all()
    assert 0.1 * actions.sum(0) == pytest.approx([0.3, -0.4], abs=0.05)


def test_the_http_client_gets_an_action_towards_its_goal(point_directory):
    with start_server(point_directory, find_code_block("deployment.md", "--port 0")) as port:
        x, y = get_script_action(
            point_directory, find_code_block("deployment.md", "import httpx").replace("8000", str(port))
        )
    assert x > 0.5 and y < -0.5


def test_the_baseline_is_trained_with_the_settings_that_are_shown(demo_directory):
    _, shown = run_commands(demo_directory, find_code_block("baselines.md", "t2da train"))
    assert read_json(demo_directory / "runs/meta-dt/results.json")["scores"]["trial"] == 4
    used = read_json(demo_directory / "runs/meta-dt/run.json")["settings"]
    assert re.search(rf"^model_steps = {used['policy.model_steps']} ", shown, re.MULTILINE)


def test_the_pendulums_logs_run_from_poor_to_good(tmp_path):
    (tmp_path / "pendulum.py").write_text(find_code_block("collecting.md", "class Pendulum"))
    episodes = runpy.run_path(str(tmp_path / "pendulum.py"))["dataset"].episodes
    assert np.bincount(episodes.tasks).tolist() == [50, 50]
    poor, good = np.quantile(episodes.compute_returns(), [0.1, 0.9])
    assert poor < -800 and good > -300
