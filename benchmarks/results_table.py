"""The benchmarks' resumable CSV table, with intervals over seeds."""

import argparse
import csv
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.markdown import format_table
from t2da.study.statistics import compute_interval

RESULTS = Path(__file__).parent / "results"


def parse_arguments(
    description: str | None, names: Sequence[str], has_data: bool = False
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    if has_data:
        parser.add_argument("data", type=Path)
    parser.add_argument("--runs", type=Path, default=Path("runs/benchmark"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    return parser.parse_args()


class BenchmarkTable:
    """One row for each (name, seed). Several processes may append to it at once."""

    def __init__(self, name: str, columns: Sequence[str] = ()) -> None:
        """`columns` are needed only to create the file."""
        self.path = RESULTS / f"{name}.csv"
        if not self.path.exists():
            self.path.write_text(",".join(["name", "seed", *columns]) + "\n")
        self.columns = self.path.read_text().partition("\n")[0].split(",")

    def read_rows(self) -> list[dict[str, str]]:
        with self.path.open(newline="") as file:
            return list(csv.DictReader(file))

    def select_rows(self, name: str) -> list[dict[str, str]]:
        return [row for row in self.read_rows() if row["name"] == name]

    def add_missing_rows(
        self,
        names: Iterable[str],
        seeds: Iterable[int],
        run_benchmark: Callable[[str, int], Mapping[str, Any]],
    ) -> None:
        for seed in seeds:
            for name in names:
                if all(int(row["seed"]) != seed for row in self.select_rows(name)):
                    values = {
                        key: round(v, 3) if isinstance(v, float) else v
                        for key, v in run_benchmark(name, seed).items()
                    }
                    with self.path.open("a", newline="") as file:
                        csv.DictWriter(file, self.columns, lineterminator="\n").writerow(
                            {"name": name, "seed": seed} | values
                        )

    def to_markdown(self, names: Iterable[str] = (), columns: Sequence[str] = ()) -> str:
        """Of all names and columns by default, with a 95% t interval where there are several seeds."""
        lines, columns = [], columns or self.columns[2:]
        for name in names or dict.fromkeys(row["name"] for row in self.read_rows()):
            rows = self.select_rows(name)
            cells = [
                _format_interval([float(row[column]) for row in rows if row[column]]) for column in columns
            ]
            lines += [[name, str(len(rows)), *cells]] if any(cells) else []
        return format_table(
            ["", "Seeds", *(column.replace("_", " ").capitalize() for column in columns)], lines
        )


def _format_interval(values: Sequence[float]) -> str:
    if not values:
        return ""
    mean, half_width = compute_interval(values)
    return f"{mean:.2f}" if half_width is None else f"{mean:.2f} ± {half_width:.2f}"
