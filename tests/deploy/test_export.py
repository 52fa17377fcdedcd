import functools
import json
import re
import shutil
import subprocess
import sys
import tomllib
import venv
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from manual import ROOT, find_code_block, run_python
from runtime_checks import assert_same_actions, assert_same_interpretations
from support import SMOKE_SETTINGS, make_point_robot_dataset
from typer.testing import CliRunner

import t2da
from t2da.agent.inference_model import InferenceModel
from t2da.cli import app
from t2da.export import export_onnx, task_inputs
from t2da.export.text_verification import verify_text_files
from t2da.export.verification import verify_graph
from t2da.policies import find_policy
from t2da.runtime import load_export
from t2da.runtime.export_format import TEXT_FILES
from t2da.suites.point_robot import PointRobotEnv

INSTRUCTION = "Please navigate to the goal position of (0.30, -0.40)"
NO_TORCH = "import sys; sys.modules.update(torch=None, t2da=None, onnx=None)\n"  # importing them now fails
AGENTS = [("transformer", "fast"), ("transformer", "small"), ("diffuser", "fast"), ("reflex", "fast")]


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def exported(quick_run, tmp_path_factory):
    """exported(policy, preset) is a directory in which the docs' two commands have run."""

    @functools.cache
    def export_agent(policy, preset):
        run, directory = quick_run(policy, preset), tmp_path_factory.mktemp("export")
        options = () if policy == "reflex" else ("--policy-only",)  # the text graphs take seconds
        report = run_command("export", run, "--out", directory / "exported", *options)
        assert re.search(r"median \d+\.\d+ ms, worst \d+\.\d+ ms", report)
        (directory / "task.json").write_text(run_command("embed", run, INSTRUCTION))
        return directory

    return export_agent


def run_documented_loop(directory, python=sys.executable):
    snippet = find_code_block("runtime.md", "InferenceSession")
    return subprocess.run(
        [python, "-I", "-c", NO_TORCH + snippet], cwd=directory, capture_output=True, text=True
    )


def assert_loop_matches(run, directory, python=sys.executable):
    """Each runs in its own environment, so any difference can accumulate."""
    process = run_documented_loop(directory, python)
    assert process.returncode == 0, process.stderr
    rows = [line.split() for line in process.stdout.splitlines()]
    agent, env = t2da.load(run), PointRobotEnv(0.3, -0.4)
    assert len(rows) == 3 * agent.metadata.episode_steps  # far past the context
    actor, observation, reward = agent.instruct(INSTRUCTION, seed=0), env.reset()[0], None
    for _, outside, *action in rows:
        expected = actor.act(observation, reward)
        np.testing.assert_allclose(np.float32(action), expected, rtol=0, atol=1e-4)
        assert outside == str(actor.outside)
        observation, reward, *_ = env.step(expected)
    assert np.float32([row[2:] for row in rows]).std() > 0.05


def run_first_step(directory, **overrides):
    spec = json.loads((directory / "policy.json").read_text())
    inputs = {name: np.zeros(tensor["shape"], np.float32) for name, tensor in spec["inputs"].items()}
    session = onnxruntime.InferenceSession(directory / "policy.onnx")
    return session.run(None, inputs | {name: np.float32(values) for name, values in overrides.items()})


@pytest.mark.parametrize(
    ("policy", "preset"), [*AGENTS, pytest.param("diffuser", "small", marks=pytest.mark.slow)]
)
def test_documented_loop_matches_the_agent_without_torch(quick_run, exported, policy, preset):
    assert_loop_matches(quick_run(policy, preset), exported(policy, preset))


@pytest.mark.slow
def test_documented_loop_needs_only_onnxruntime_and_numpy(quick_run, exported, tmp_path):
    venv.create(tmp_path)
    python = tmp_path / "bin/python"
    packages = [f"{name}=={version(name)}" for name in ("onnxruntime", "numpy")]
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "-q", *packages], check=True)
    assert subprocess.run([python, "-I", "-c", "import torch"], capture_output=True).returncode
    for agent in AGENTS:
        assert_loop_matches(quick_run(*agent), exported(*agent), python)


@pytest.mark.parametrize(("policy", "preset"), AGENTS)
def test_json_describes_the_graph(exported, policy, preset):
    directory = exported(policy, preset) / "exported"
    assert {file.name for file in directory.iterdir()} - {"text"} == {"policy.json", "policy.onnx"}
    spec = json.loads((directory / "policy.json").read_text())
    session = onnxruntime.InferenceSession(directory / "policy.onnx")
    for direction, tensors in {"inputs": session.get_inputs(), "outputs": session.get_outputs()}.items():
        declared = [
            (name, t["shape"], f"tensor({t['type'].removesuffix('32')})")
            for name, t in spec[direction].items()
        ]
        assert declared == [(tensor.name, tensor.shape, tensor.type) for tensor in tensors]
    assert ("noise" in spec["inputs"], "reward" in spec["inputs"]) == (
        policy == "diffuser",
        preset == "small",
    )
    assert (spec["observations"], spec["actions"], spec["period"]) == (["x", "y"], ["dx", "dy"], 0.1)
    for graph in directory.rglob("*.onnx"):
        assert str(Path(t2da.__file__).parent).encode() not in graph.read_bytes()


@pytest.mark.parametrize(("x", "outside"), [(0.1, False), (50, True), (np.inf, True), (np.nan, True)])
def test_graph_flags_observations_outside_the_data(exported, x, outside):
    assert run_first_step(exported("transformer", "fast") / "exported", observation=[x, 0])[2] == [outside]


def test_narrowed_bounds_are_in_the_graph_and_replace_an_earlier_export(quick_run, exported, tmp_path):
    earlier = exported("reflex", "fast")
    directory = shutil.copytree(earlier / "exported", tmp_path / "exported")
    (directory / "notes.txt").write_text("mine")
    task = json.loads((earlier / "task.json").read_text())
    assert (abs(run_first_step(directory, task=task["task"])[0]) > 0.125).all()
    run_command(
        "export",
        quick_run("reflex"),
        "--out",
        directory,
        "--low",
        "dy=-0.125",
        "--low",
        "-0.5",
        "--high",
        "0",
        "--policy-only",
    )
    spec = json.loads((directory / "policy.json").read_text())
    assert (spec["action_low"], spec["action_high"], spec["agent"]) == ([-0.5, -0.125], [0, 0], task["agent"])
    assert run_first_step(directory, task=task["task"])[0].tolist() == [0, -0.125]
    assert (directory / "notes.txt").read_text() == "mine"
    assert not list((directory / "text").iterdir())


def test_transformer_with_kv_cache_exports(quick_run, tmp_path):
    agent, policy_class = t2da.load(quick_run(preset="small")), find_policy("transformer")
    torch.manual_seed(0)
    policy = policy_class(
        policy_class.Settings(context=20, tokens_per_step=3, width=8), agent.metadata.dimensions
    ).eval()
    model = InferenceModel(agent.metadata, agent.inference_model.normalizer, policy)
    assert policy.use_cache
    assert (
        export_onnx(
            t2da.Agent(model, agent.instruction_processor), tmp_path, policy_only=True
        ).largest_difference
        < 1e-4
    )


def test_verification_detects_a_small_weight_difference(quick_run, exported, monkeypatch, tmp_path):
    agent = t2da.load(quick_run("reflex"))
    graph = (exported("reflex", "fast") / "exported/policy.onnx").read_bytes()
    assert verify_graph(graph, agent).steps > 3 * 2 * agent.metadata.episode_steps
    agent = t2da.load(quick_run("reflex"))  # an agent that has acted has copied its weights
    list(agent.inference_model.policy.parameters())[-1].add_(1e-3)
    monkeypatch.setattr("t2da.export.graph.build_graph", lambda _: graph)
    with pytest.raises(t2da.UserError, match="disagrees"):
        export_onnx(agent, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_documented_loop_rejects_another_agents_task(exported, tmp_path):
    shutil.copytree(exported("reflex", "fast") / "exported", tmp_path / "exported")
    shutil.copy(exported("transformer", "fast") / "task.json", tmp_path)
    assert "another agent" in run_documented_loop(tmp_path).stderr


@pytest.mark.parametrize(
    "name", ["policy.onnx", "policy.json", "text/instructions.json", "text/tokenizer.json"]
)
@pytest.mark.parametrize("content", ["mine", "[1]", '{"format": 1}'])
def test_export_preserves_unrelated_files(quick_run, tmp_path, name, content):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(content)
    with pytest.raises(t2da.UserError, match="not from a t2da export"):
        run_command("export", quick_run("reflex"), "--out", tmp_path)
    assert {file: file.read_text() for file in tmp_path.rglob("*.*")} == {tmp_path / name: content}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "Give --out"),
        (["--out", __file__], "is a file"),
        (["--out", "x", "--low", "slow"], "takes a number"),
        (["--out", "x", "--low", "dz=0"], "No action is named 'dz'"),
        (["--out", "x", "--low", "nan"], "not a finite"),
        (["--out", "x", "--low", "0.5", "--high", "0"], "no value"),
    ],
)
def test_invalid_options_raise(quick_run, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(t2da.UserError, match=message):
        run_command("export", quick_run("reflex"), *options)


def test_embed_refuses_as_instruct_does(quick_run):
    out_of_range = "Please navigate to the goal position of (30.00, -0.40)"
    with pytest.raises(t2da.RefusedInstruction):
        run_command("embed", quick_run(), out_of_range)
    forced = json.loads(run_command("embed", quick_run(), out_of_range, "--force"))
    assert forced["task"] == t2da.load(quick_run()).embed(out_of_range, force=True).tolist()


def test_missing_extra_is_reported_and_embed_needs_none(quick_run, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(t2da.UserError, match=r"t2da\[onnx\]"):
        run_command("export", quick_run(), "--out", tmp_path)
    assert json.loads(run_command("embed", quick_run(), INSTRUCTION))["instruction"] == INSTRUCTION


def test_bundled_agent_loads_without_the_original_text_model(tiny_bert, tmp_path, monkeypatch):
    source = shutil.copytree(tiny_bert, tmp_path / "bert")
    data, run = make_point_robot_dataset(tasks=4, episodes=2), tmp_path / "run"
    agent = t2da.train(
        data, run, policy="reflex", preset="small", text_encoder=source, settings=SMOKE_SETTINGS
    )
    before = task_inputs(agent, INSTRUCTION, force=True)
    run_command("export", run, "--bundle-text-model")
    shutil.rmtree(source)
    moved = shutil.move(run / "agent", tmp_path / "elsewhere")
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("it used the network"))
    assert task_inputs(t2da.load(moved), INSTRUCTION, force=True) == before


@pytest.mark.parametrize(("policy", "preset"), AGENTS)
def test_runtime_acts_as_the_agent(quick_run, exported, policy, preset):
    agent = t2da.load(quick_run(policy, preset))
    assert_same_actions(load_export(exported(policy, preset) / "exported"), agent)


def test_runtime_interprets_and_refuses_as_the_agent(quick_run, exported):
    agent, runtime = t2da.load(quick_run("reflex")), load_export(exported("reflex", "fast") / "exported")
    assert_same_interpretations(runtime, agent)
    assert runtime.interpret(INSTRUCTION).values == agent.interpret(INSTRUCTION).values
    with pytest.raises(t2da.RefusedInstruction, match="outside the trained range"):
        runtime.instruct("Please navigate to the goal position of (30.00, -0.40)")


def test_runtime_imports_only_what_its_distribution_installs(exported):
    program = (
        "import sys; from t2da.runtime import load_export\n"
        f"load_export('exported').instruct({INSTRUCTION!r}).act([0, 0])\n"
        "print(*sys.modules)"
    )
    modules = run_python(exported("reflex", "fast"), "-c", program).split()
    assert not {"torch", "transformers", "scipy", "sklearn", "filelock", "platformdirs"} & set(modules)
    build = tomllib.loads((ROOT / "runtime/pyproject.toml").read_text())["tool"]["hatch"]["build"]
    packaged = {Path(path).stem for path in build["targets"]["wheel"]["force-include"]}
    assert {name.split(".")[1] for name in modules if name.startswith("t2da.")} <= packaged


@pytest.mark.slow
def test_runtime_installs_without_torch_and_runs_the_documented_example(exported, tmp_path):
    venv.create(tmp_path)
    python = tmp_path / "bin/python"
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "-q", ROOT / "runtime"], check=True
    )
    assert sum(file.lstat().st_size for file in tmp_path.rglob("*")) < 250e6
    example = find_code_block("runtime.md", "import load_export")
    example = re.sub(r'(interpret|instruct)\("[^"]*"', rf"\1({INSTRUCTION!r}", example)  # the encoder is tiny
    process = subprocess.run(
        [python, "-I", "-c", example + "from t2da import load"],
        cwd=exported("reflex", "fast"),
        capture_output=True,
        text=True,
    )
    assert "Understood as" in process.stdout
    assert "t2da.load needs the full package" in process.stderr


@pytest.mark.parametrize("name", ["policy.onnx", "text/token_embeddings.npy", "text/instructions.json"])
def test_runtime_rejects_damaged_and_missing_files(exported, tmp_path, name):
    directory = shutil.copytree(exported("reflex", "fast") / "exported", tmp_path / "exported")
    (directory / name).write_bytes((directory / name).read_bytes()[:-1])
    with pytest.raises(t2da.UserError, match="is damaged"):
        load_export(directory)
    (directory / name).unlink()
    with pytest.raises(t2da.UserError, match="is missing"):
        load_export(directory)
    with pytest.raises(t2da.UserError, match=r"has no policy\.json"):
        load_export(tmp_path)


def test_text_verification_detects_a_weight_difference(quick_run, exported):
    agent, directory = t2da.load(quick_run("reflex")), exported("reflex", "fast") / "exported"
    files = {name: (directory / name).read_bytes() for name in TEXT_FILES if (directory / name).exists()}
    verify_text_files(files, agent)
    agent.instruction_processor.encoder.tagger.head[-1].bias.data += 0.1
    with pytest.raises(t2da.UserError, match="disagree"):
        verify_text_files(files, agent)
