"""`accelerate launch` with two CPU processes on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from statistics import mean

import pytest
import torch
from support import SMOKE_SETTINGS, make_point_robot_dataset, merge_settings, read_agent_files

import t2da
from t2da.data.writer import write_dataset
from t2da.training import trainer
from t2da.training.checkpoint import read_tensors
from t2da.training.loggers import read_metrics
from t2da.training.updaters import GradientUpdater

pytestmark = pytest.mark.slow
SEEDS, BATCH, INTERRUPTED_STEP = range(3), 16, 101


def launch_processes(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    options = [
        "--multi_gpu",
        "--num_processes=2",
        "--main_process_ip=127.0.0.1",
        f"--main_process_port={port}",
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-m", "accelerate.commands.launch", *options, *map(str, arguments)]
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def train_policy(out, seed, batch):
    policy = {"steps": 200, "width": 32, "layers": 1, "batch": batch, "dropout": 0.1, "condition": "return"}
    settings = {"policy": policy, "evaluation": SMOKE_SETTINGS["evaluation"] | {"report": False}}
    settings |= {"language": {"enabled": False}, "improve": {"enabled": False}}
    options = {"suite": "point-robot", "seed": seed, "device": "cpu", "settings": settings}
    return t2da.train(make_point_robot_dataset(), out, **options)


def train_in_each_process(directory):
    """Each seed, and then seed 0 again with an interruption."""
    for seed in SEEDS:
        train_policy(directory / f"two-{seed}", seed, BATCH)
    update, steps = GradientUpdater.update, []

    def update_or_interrupt(self, step):
        steps.append(step)
        if len(steps) == INTERRUPTED_STEP:
            raise KeyboardInterrupt
        return update(self, step)

    GradientUpdater.update, trainer.CHECKPOINT_SECONDS = update_or_interrupt, 0
    os.environ["T2DA_CACHE"] = str(directory / "empty-cache")
    with pytest.raises(KeyboardInterrupt):
        train_policy(directory / "resumed", 0, BATCH)
    state, _ = read_tensors(directory / "resumed/stages/policy.safetensors")
    assert not torch.equal(state["random/cpu"], state["random/cpu/1"])
    train_policy(directory / "resumed", 0, BATCH)
    assert 0 < steps[INTERRUPTED_STEP] < INTERRUPTED_STEP


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    launch_processes(__file__, directory := tmp_path_factory.mktemp("processes"))
    return directory


def test_two_processes_reach_the_loss_of_one_with_twice_the_batch(runs):
    for seed in SEEDS:
        train_policy(runs / f"one-{seed}", seed, 2 * BATCH)
    one, two = (
        [mean(row["loss"] for row in read_metrics(runs / f"{name}-{seed}")["policy"][-10:]) for seed in SEEDS]
        for name in ("one", "two")
    )
    print(f"Final losses. One process: {one}. Two: {two}.")
    assert abs(mean(one) - mean(two)) <= max(max(losses) - min(losses) for losses in (one, two))


def test_resumed_run_equals_an_uninterrupted_one(runs):
    assert read_agent_files(runs / "resumed") == read_agent_files(runs / "two-0")


def test_resuming_needs_the_same_process_count(runs):
    with pytest.raises(t2da.UserError, match="processes: was 2, now 1"):
        train_policy(runs / "resumed", 0, BATCH)


def test_command_runs_every_stage_and_prints_once(tmp_path, tiny_bert):
    write_dataset(make_point_robot_dataset(), tmp_path / "data")
    settings = merge_settings(SMOKE_SETTINGS, policy={"steps": 12})
    options = [f"--set={stage}.{key}={value}" for stage in settings for key, value in settings[stage].items()]
    options += ["--out", tmp_path / "run", "--text-encoder", tiny_bert, "--device", "cpu"]
    assert launch_processes("-m", "t2da", "train", tmp_path / "data", *options).count("Report:") == 1
    assert {"world", "language", "policy"} <= read_metrics(tmp_path / "run").keys()
    assert t2da.load(tmp_path / "run").instruct("go to (0.1, 0.2)", force=True).act([0, 0]).shape == (2,)


if __name__ == "__main__":
    train_in_each_process(Path(sys.argv[1]))
