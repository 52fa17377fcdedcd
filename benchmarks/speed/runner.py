"""Run each measurement in a new process. This one stays small, since children inherit its peak memory."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "src"
PEER_PYTHON = Path(__file__).parent / ".venv" / "bin" / "python"
Json = Any
# Minimal budgets with which every stage still runs.
TINY_SETTINGS = {
    **dict.fromkeys(("world.steps", "language.steps", "rank.steps", "policy.steps"), 12),
    **{"improve.model_steps": 48, "improve.actor_steps": 12, "language.suite_captions": 0},
    **{"language.refusal": False, "evaluation.fresh": 0, "evaluation.watched": 0, "evaluation.episodes": 1},
    **{"collect.steps": 120, "collect.episodes": 2, "collect.checkpoints": 1},
}


@dataclass(frozen=True)
class BenchmarkRunner:
    work_directory: Path
    threads: int
    tiny: bool
    data: Path | None = None
    baseline: Path | None = None  # another commit's checkout
    peers: Path | None = None  # a directory of the peers' packages, in place of their own environment
    peer_limit: float | None = None  # of a race's peer, in multiples of our time

    def run_cached(self, name: str, function: Callable[..., Json], *arguments: Any) -> Json:
        """The stored result if there is one, so that a stopped benchmark resumes."""
        path = self.work_directory / "done" / f"{name}, {self.threads} threads.json"
        if not path.exists():
            text = json.dumps(function(*arguments))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return json.loads(path.read_text(), parse_float=lambda number: float(f"{float(number):.4g}"))

    def limit_count(self, count: int) -> int:
        return 1 if self.tiny else count

    def format_overrides(self, settings: Mapping[str, Any], prefix: str = "") -> list[str]:
        """As `--set` options. A tiny run adds the TINY_SETTINGS that start with `prefix`."""
        tiny = {name: value for name, value in TINY_SETTINGS.items() if self.tiny and name.startswith(prefix)}
        return [f"--set={name}={json.dumps(value)}" for name, value in ({**settings} | tiny).items()]

    def start_process(
        self, arguments: Sequence[Any], cache: Path | None = None, peer: bool = False, source: Path = SOURCE
    ) -> subprocess.Popen:
        """`python -m ARGUMENTS`, with t2da from `source` and its cache in `cache`."""
        cache = cache or self.work_directory / "cache"
        hugging_face_cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "huggingface"
        environment = {"HF_HOME": str(hugging_face_cache), **os.environ, "XDG_CACHE_HOME": str(cache)}
        environment |= {
            "T2DA_CACHE": str(cache / "t2da"),
            "PYTHONPATH": str(self.peers if peer and self.peers else source),
        }
        environment |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(self.threads))
        command = [PEER_PYTHON if peer and not self.peers else sys.executable, "-m", *map(str, arguments)]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, cwd=ROOT, env=environment, stdin=pipe, stdout=pipe, text=True)

    def run_command(self, *arguments: Any, **options: Any) -> dict[str, Any]:
        """A whole process's `seconds`, peak `megabytes` and `output`. `options` are start_process's."""
        started = time.perf_counter()
        with self.start_process(arguments, **options) as process:
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"Command failed: python -m {' '.join(map(str, arguments))}")
        seconds = usage.ru_utime + usage.ru_stime if self.threads == 1 else time.perf_counter() - started
        megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
        return {"seconds": seconds, "megabytes": megabytes, "output": output}

    def call_job(self, function: str, *arguments: Json, cache: Path | None = None) -> dict[str, Any]:
        """As `run_command`, for "module:function" in jobs/. Its `output` is what the function returned."""
        result = self.run_command(*_build_argv(function, arguments), cache=cache, peer=_is_peer(function))
        return result | {"output": json.loads(result["output"])}

    def run_interleaved(self, jobs: Mapping[str, Sequence[Json]], rounds: int) -> dict[str, list[Json]]:
        """Each job is a generator and its arguments. Their rounds alternate, after one warm-up round."""
        with ExitStack() as stack:
            processes = [
                stack.enter_context(
                    self.start_process(_build_argv(function, arguments), peer=_is_peer(function))
                )
                for function, *arguments in jobs.values()
            ]
            results = [
                [_run_round(process) for process in processes] for _ in range(self.limit_count(rounds) + 1)
            ]
        return dict(zip(jobs, map(list, zip(*results[1:], strict=True)), strict=True))


def _build_argv(function: str, arguments: Sequence[Json]) -> list[str]:
    return ["benchmarks.speed.jobs", function, json.dumps(arguments, default=str)]


def _is_peer(function: str) -> bool:
    return function.startswith("peer_")


def _run_round(process: subprocess.Popen) -> Json:
    time.sleep(0.05)  # the previous job's threads spin briefly
    print(file=process.stdin, flush=True)
    return json.loads(process.stdout.readline() or sys.exit(f"Command failed: {process.args}"))
