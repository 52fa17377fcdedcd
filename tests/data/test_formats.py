import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from data.samples import (
    INSTRUCTIONS,
    build_flat_arrays,
    build_log_rows,
    get_error_text,
    get_problems,
    make_episodes,
    make_key_filter,
    save_arrays,
    save_csv,
    save_minari,
    save_parquet,
    save_table,
    save_text,
)

from t2da.data import from_arrays, read_dataset
from t2da.data.formats import arrays, arrow, csv_log
from t2da.data.summary import summarize_dataset
from t2da.data.writer import write_dataset

EPISODES = make_episodes()
HEADER = "task,split,instruction,data\n"


def convert_to_list_columns(rows):
    """With vectors as list columns."""
    stems = ("obs", "action", "next_obs")
    return [
        {key: value for key, value in row.items() if not key.startswith(stems)}
        | {
            stem: None if row[f"{stem}_0"] is None else [row[f"{stem}_{i}"] for i in (0, 1)]
            for stem in stems
            if f"{stem}_0" in row
        }
        for row in rows
    ]


def write_log_directory(directory):
    for index, episode in enumerate(EPISODES):  # twelve, so that log_10 would sort before log_2
        rows = [dict(reversed(row.items())) if index % 3 else row for row in build_log_rows([episode])]
        if index % 2:
            save_csv(directory / f"log_{index}.csv", rows)
        else:
            save_parquet(directory / f"log_{index}.parquet", rows)
    save_text(directory / "notes.md", "Not data")
    return directory


def write_episodes(directory):
    write_dataset(from_arrays(EPISODES), directory)
    return directory


def write_shared_log(directory):
    save_csv(directory / "log.csv", build_log_rows(EPISODES))
    rows = [
        {"task": f"t{i}", "split": "train", "instruction": c, "data": "log.csv"}
        for i, c in enumerate(INSTRUCTIONS)
    ]
    return save_csv(directory / "tasks.csv", rows)


def make_table_writer(suffix, change=lambda content: content):
    return lambda directory: save_table(
        directory,
        EPISODES,
        lambda stem, part: save_arrays(stem.with_suffix(suffix), change(build_flat_arrays(part))),
    )


SOURCES = {
    "csv": lambda f: save_csv(f / "log.csv", build_log_rows(EPISODES)),
    "csv, final rows": lambda f: save_csv(f / "log.csv", build_log_rows(EPISODES, "row")),
    "parquet": lambda f: save_parquet(f / "log.parquet", build_log_rows(EPISODES)),
    "parquet lists": lambda f: save_parquet(
        f / "log.parquet", convert_to_list_columns(build_log_rows(EPISODES))
    ),
    "parquet lists, final rows": lambda f: save_parquet(
        f / "log.parquet", convert_to_list_columns(build_log_rows(EPISODES, "row"))
    ),
    "directory": write_log_directory,
    "table of npz": make_table_writer(".npz"),
    "table of npz, by columns": make_table_writer(
        ".npz", lambda c: {k: np.asfortranarray(a) for k, a in c.items()}
    ),
    "table of hdf5": make_table_writer(
        ".hdf5", lambda c: c | {"rewards": c["rewards"][:, None], "infos/action_mean": c["actions"]}
    ),
    "table of pickles": make_table_writer(".pkl", make_key_filter("timeouts")),
    "table of minari": lambda f: save_table(f, EPISODES, save_minari),
    "table of logs": lambda f: save_table(
        f, EPISODES, lambda s, part: save_csv(s.with_suffix(".csv"), build_log_rows(part))
    ),
    "table with one log": write_shared_log,
    "minari": lambda f: save_minari(f / "set", EPISODES),
    "minari arrow": lambda f: save_minari(f / "set", EPISODES, "arrow"),
    "minari parquet": lambda f: save_minari(f / "set", EPISODES, "parquet"),
    "written": write_episodes,
}


def test_arrays_keep_every_value():
    dataset = from_arrays(EPISODES)
    assert [task.instruction for task in dataset.tasks] == sorted(INSTRUCTIONS)
    for read, source in zip(dataset.episodes, sorted(EPISODES, key=lambda e: e["instruction"]), strict=True):
        for name in ("observations", "actions", "rewards"):
            np.testing.assert_array_equal(getattr(read, name), source[name].astype(np.float32))
        assert (read.terminated, read.final_observed) == (source["terminated"], True)
        assert dataset.tasks[read.task].instruction == source["instruction"]


@pytest.mark.parametrize("source", SOURCES)
def test_every_format_gives_the_same_dataset(source, tmp_path, monkeypatch):
    path, expected = SOURCES[source](tmp_path), from_arrays(EPISODES)
    for small_batches in (False, True):
        if small_batches:  # so that episodes straddle them
            monkeypatch.setattr(arrays, "CHUNK_VALUE_COUNT", 20)
            monkeypatch.setattr(arrow, "CHUNK_VALUE_COUNT", 50)
            monkeypatch.setattr(csv_log, "CHUNK_CELL_COUNT", 40)
        dataset = read_dataset(path)
        assert dataset.compute_digest() == expected.compute_digest()
        assert json.dumps(summarize_dataset(dataset)) == json.dumps(summarize_dataset(expected))
        assert dataset.warnings == ()


@pytest.mark.parametrize(
    "source", ["parquet", "table of npz", "table of hdf5", "table of pickles", "written"]
)
def test_truncated_file_is_named(source, tmp_path):
    path = SOURCES[source](tmp_path)
    largest_file = max(
        (file for file in tmp_path.rglob("*") if file.is_file()), key=lambda file: file.stat().st_size
    )
    os.truncate(largest_file, largest_file.stat().st_size // 2)
    (problem,) = get_problems(path)
    assert str(largest_file).startswith(problem.file)
    assert "cut short" in problem.message


def test_paths_without_data_are_refused(tmp_path):
    assert "no such file" in get_error_text(tmp_path / "absent.csv")
    assert "No data of a known format" in get_error_text(tmp_path)
    assert "No data of a known format" in get_error_text(save_text(tmp_path / "log.mat", "MATLAB"))
    assert "may be damaged" in get_error_text(save_text(tmp_path / "log.xlsx", "PK"))
    assert "No header" in get_error_text(save_text(tmp_path / "log.csv", ""))
    assert "no steps" in get_error_text(save_text(tmp_path / "log.csv", "episode,instruction,obs,action\n"))


def test_import_loads_no_heavy_library():
    heavy = "{'torch', 'gymnasium', 'minari', 'h5py', 'pyarrow'}"
    code = f"import sys, t2da.data, t2da.data.summary; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def write_single_task_table(directory, data):
    return save_text(directory / "tasks.csv", f"{HEADER}a,train,Go,{data.name}\n")


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_pickles_of_each_protocol_end_where_observations_break(protocol, tmp_path):
    episodes = [e | {"terminated": False} for e in make_episodes([20, 20, 20])]
    content = make_key_filter("timeouts")(build_flat_arrays(episodes))
    content["actions"] = np.asfortranarray(content["actions"].astype(">f4"))
    (data := tmp_path / "a.pkl").write_bytes(pickle.dumps(content, protocol))
    dataset = read_dataset(write_single_task_table(tmp_path, data))
    assert (
        dataset.compute_digest()
        == from_arrays([e | {"instruction": "Go"} for e in episodes]).compute_digest()
    )


class MakesDirectory:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickle_of_objects_is_refused_without_execution(tmp_path):
    call = MakesDirectory(tmp_path / "ran")
    for extra in (
        call,
        np.array([call]),
        np.array([1, None]),
        np.zeros(2, "f4,O"),
        np.array(["a"]),
        [1.0],
        "a",
    ):
        data = save_arrays(tmp_path / "a.pkl", build_flat_arrays(EPISODES) | {"extra": extra})
        assert "only a dict of numeric arrays" in get_error_text(write_single_task_table(tmp_path, data))
    for name in ("observations", "instruction"):
        np.savez(tmp_path / "a.npz", **build_flat_arrays(EPISODES) | {name: np.array([call] * 30)})
        assert name in get_error_text(tmp_path / "a.npz")
    assert not (tmp_path / "ran").exists()


def test_parquet_reads_structs_and_reports_ragged_rows(tmp_path):
    start = np.datetime64("2024-01-31T09:30:00", "us")
    rows = [
        {"episode": 0, "instruction": "Go", "obs": {"speed": i, "arm": [0.0, 0.5]}, "action": [0.5, i / 4]}
        | {"time": (start + np.timedelta64(20 * i, "ms")).item()}
        for i in range(7)
    ]
    dataset = read_dataset(save_parquet(tmp_path / "log.parquet", rows))
    assert (dataset.signals.observations, dataset.signals.period) == (("arm_0", "arm_1", "speed"), 0.02)
    assert dataset.episodes.observations[6].tolist() == [0, 0.5, 6]
    rows[0]["action"], rows[5]["obs"]["speed"] = [1.0], None
    found = get_problems(save_parquet(tmp_path / "log.parquet", rows))
    assert [(problem.row, problem.column) for problem in found] == [(0, "action"), (5, "speed")]
    assert "ragged" in found[0].message
    with_text = [row | {"action": "left"} for row in rows]
    assert "categories" in get_error_text(save_parquet(tmp_path / "log.parquet", with_text))
