import os
import random
import select
import signal
import subprocess
import sys
import time

import pytest
from support import QUICK_SETTINGS, merge_settings, read_agent_files

pytestmark = pytest.mark.slow

# The command, with a checkpoint at every chance so that kills land inside writes too. It forks after
# importing, so that twenty starts do not each spend seconds on that.
LAUNCHER = """
import os, sys
import peft, transformers.models.bert.modeling_bert, t2da.pipeline.train
from t2da.cli import main
from t2da.training import trainer
trainer.CHECKPOINT_SECONDS = 0
for line in sys.stdin:
    os.environ["T2DA_CACHE"], out = line.split()
    if not (child := os.fork()):
        os.dup2(2, 1)
        sys.argv += ["--out", out]
        main()
    print(child, flush=True)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


def test_twenty_kills_at_random_moments_end_in_the_unbroken_runs_weights(tmp_path, tiny_bert):
    fewer = {stage: {"steps": 30} for stage in ("language", "rank", "policy")}
    collect = {"steps": 200, "episodes": 5, "checkpoints": 3, "evaluations": 1}
    settings = merge_settings(
        QUICK_SETTINGS, collect=collect, improve={"model_steps": 200, "actor_steps": 20}, **fewer
    )
    options = [f"--set={stage}.{key}={value}" for stage in settings for key, value in settings[stage].items()]
    arguments = [
        sys.executable,
        "-c",
        LAUNCHER,
        "train",
        "point-robot",
        "--text-encoder",
        str(tiny_bert),
        *options,
    ]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as launcher:

        def start(name, stop_after=None, how=signal.SIGKILL):
            launcher.stdin.write(f"{tmp_path / name}-cache {tmp_path / name}\n".encode())
            child, began = int(launcher.stdout.readline()), time.monotonic()
            if not select.select([launcher.stdout], [], [], stop_after)[0]:
                os.kill(child, how)
            return int(launcher.stdout.readline()), time.monotonic() - began

        status, seconds = start("unbroken")
        assert status == 0
        rng, kills, runs = random.Random(0), 0, 0
        while kills < 20:
            runs += 1
            for _ in range(7):
                status, _ = start(f"run{runs}", rng.uniform(0.02, 0.35) * seconds)
                assert status in (0, -signal.SIGKILL)
                kills += status != 0
            assert start(f"run{runs}")[0] == 0
            assert read_agent_files(tmp_path / f"run{runs}") == read_agent_files(tmp_path / "unbroken")
            assert not list((tmp_path / f"run{runs}").rglob("*.partial"))
        assert start("interrupted", 0.2 * seconds, signal.SIGINT)[0] == 130
        assert start("interrupted")[0] == 0
        assert read_agent_files(tmp_path / "interrupted") == read_agent_files(tmp_path / "unbroken")
