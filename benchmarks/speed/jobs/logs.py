"""Write logs of noise, of any length, and read them back."""

import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks.speed.jobs import clock
from t2da.data import read_dataset

OBSERVATIONS, ACTIONS, VALUES = 33, 6, 40  # the last is the reward
EPISODE_STEPS, BLOCK_STEPS, TASKS = 200, 200_000, 50


def generate_blocks(steps: int) -> Iterator[dict[str, np.ndarray]]:
    """Tasks are interleaved, so that loading has to reorder every row."""
    size = min(steps, BLOCK_STEPS)
    values = np.random.default_rng(0).standard_normal((size, VALUES), np.float32)
    instructions = np.array([f"Go to {task}" for task in range(TASKS)])
    for start in range(0, steps, size):
        episodes = np.arange(start, start + size) // EPISODE_STEPS
        yield {
            "episode": episodes,
            "instruction": instructions[episodes % TASKS],
            "obs": values[:, :OBSERVATIONS],
            "action": values[:, OBSERVATIONS : OBSERVATIONS + ACTIONS],
            "reward": values[:, -1],
        }


def build_table(block: dict[str, np.ndarray]) -> pa.Table:
    columns = {}
    for name, array in block.items():
        columns |= {name: array} if array.ndim == 1 else {f"{name}_{i}": c for i, c in enumerate(array.T)}
    return pa.table(columns)


def write_log(file: str, steps: int) -> None:
    path, first = Path(file), next(generate_blocks(steps))
    if path.suffix == ".npz":
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in first.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    header = {
                        "descr": array.dtype.str,
                        "fortran_order": False,
                        "shape": (steps, *array.shape[1:]),
                    }
                    np.lib.format.write_array_header_1_0(member, header)
                    member.writelines(block[name].tobytes() for block in generate_blocks(steps))
        return
    schema = build_table(first).schema
    with (
        pyarrow.csv.CSVWriter(path, schema)
        if path.suffix == ".csv"
        else pyarrow.parquet.ParquetWriter(path, schema, use_dictionary=["instruction"])
    ) as writer:
        for block in generate_blocks(steps):
            writer.write_table(build_table(block))


def time_loading(file: str) -> dict[str, float]:
    started, episodes = clock(), read_dataset(file).split("train").episodes
    steps = len(episodes.actions)
    return {"seconds": clock() - started, "steps": steps, "megabytes": steps * VALUES * 4 / 1e6}
