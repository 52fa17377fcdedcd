"""Measure the parts that are not yet in the work directory, then write the tables of docs/speed.md."""

import argparse
import json
import os
import platform
import sys
import time
from importlib.metadata import version
from pathlib import Path

from benchmarks.speed.page import PAGE, PARTS, RESULTS, render_page
from benchmarks.speed.runner import ROOT, BenchmarkRunner


def describe_machine(runner: BenchmarkRunner) -> str:
    cpu_info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    names = [line.partition(": ")[2] for line in cpu_info.splitlines() if line.startswith("model name")]
    threads = "1 thread, CPU time" if runner.threads == 1 else f"{runner.threads} threads, wall time"
    return f"{names[0] if names else platform.processor()}, PyTorch {version('torch')}, {threads}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"Of {', '.join(PARTS)}; all but gpu by default. `page`: none."
    )
    parser.add_argument("--data", type=Path, help="The authors' Point-Robot data, for the races.")
    parser.add_argument("--baseline", type=Path, help="Another commit's checkout, for `compare`.")
    parser.add_argument("--peers", type=Path, help="The peers, if installed with `pip install --target`.")
    parser.add_argument("--peer-limit", type=float, help="Stop a race's peer at this multiple of our time.")
    parser.add_argument("--work", type=Path, help="runs/bench by default. Delete it to measure again.")
    parser.add_argument("--threads", type=int, default=min(os.cpu_count() or 1, 2))
    parser.add_argument("--tiny", action="store_true", help="Only test the harness. All stays in --work.")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - {*PARTS, "page"}:
        parser.error(f"there is no part named {min(unknown)}")
    work = (arguments.work or ROOT / "runs" / ("bench-tiny" if arguments.tiny else "bench")).resolve()
    results, page = (work / "results", work / PAGE.name) if arguments.tiny else (RESULTS, PAGE)
    for directory in (work, results):
        directory.mkdir(parents=True, exist_ok=True)
    paths = {
        name: (path := getattr(arguments, name)) and path.resolve() for name in ("data", "baseline", "peers")
    }
    defaults = [name for name, part in PARTS.items() if not getattr(part, "IS_OPTIONAL", False)]
    for name in (name for name in PARTS if name in (arguments.parts or defaults)):
        part, started = PARTS[name], time.monotonic()
        if (option := getattr(part, "REQUIRED_OPTION", None)) and not paths[option]:
            print(f"Skipping {name}, which needs --{option}.", file=sys.stderr)
            continue
        threads = 1 if part.ONE_THREAD else arguments.threads
        runner = BenchmarkRunner(work, threads, arguments.tiny, peer_limit=arguments.peer_limit, **paths)
        result = {
            "machine": describe_machine(runner),
            "measured": runner.run_cached(name, part.run_benchmark, runner),
        }
        (results / f"{name}.json").write_text(json.dumps(result, indent=1) + "\n")
        print(f"{name}: {time.monotonic() - started:.0f} s", file=sys.stderr)
    page.write_text(render_page(PAGE.read_text(), results))
    print(page)


if __name__ == "__main__":
    main()
