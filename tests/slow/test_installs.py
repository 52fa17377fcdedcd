import subprocess
import sys
from pathlib import Path

import pytest
from support import QUICK_SETTINGS, merge_settings

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def test_the_main_job_runs_from_a_wheel_and_from_a_git_url_with_no_extras(tmp_path, tiny_bert):
    def run(*arguments):
        done = subprocess.run(
            list(map(str, arguments)), cwd=tmp_path, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
    run(sys.executable, "-m", "venv", "venv")
    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/t2da"
    settings = merge_settings(QUICK_SETTINGS, collect={"steps": 600, "episodes": 10, "checkpoints": 5})
    options = [f"--set={stage}.{key}={value}" for stage in settings for key, value in settings[stage].items()]
    for name, source in (("wheel", next(tmp_path.glob("*.whl"))), ("git", f"git+file://{ROOT}")):
        run(python, "-m", "pip", "install", "--no-compile", source)
        assert str(tmp_path) in run(python, "-c", "import t2da; print(t2da.__file__)")
        assert "Mean return on 5 test tasks" in run(
            command, "train", "point-robot", "--out", name, "--text-encoder", tiny_bert, *options
        )
        assert (tmp_path / name / "report.html").stat().st_size > 10_000
        run(python, "-m", "pip", "uninstall", "--yes", "t2da")
