import csv
import json
from dataclasses import replace

import minari
import numpy as np
import pytest
from data.samples import (
    build_flat_arrays,
    build_log_rows,
    get_error_text,
    get_problems,
    has_warning,
    make_episodes,
    save_arrays,
    save_csv,
    save_text,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from t2da.data import from_arrays, read_dataset, writer
from t2da.data.task_table import format_table, read_tasks
from t2da.data.tasks import Task
from t2da.data.writer import write_dataset
from t2da.errors import UserError
from t2da.feature_names import clean_text
from t2da.features import FeatureMetadata

CLEAN = """\
task,split,instruction,data,mass,links,scene
b,test,Иди налево,,0.5,3,ice
a,train,Go left,,-1.25,2,sand
a,train,Walk left,,-1.25,2,sand
"""
TASKS = (
    Task("b", "test", ("Иди налево",), {"mass": 0.5, "links": 3, "scene": "ice"}),
    Task("a", "train", ("Go left", "Walk left"), {"mass": -1.25, "links": 2, "scene": "sand"}),
)
VARIANTS = {
    "clean": CLEAN,
    "semicolons, decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs, mark, CRLF": "\ufeff" + CLEAN.replace(",", "\t").replace("\n", "\r\n"),
    "capitals": CLEAN.replace(CLEAN.split()[0], CLEAN.split()[0].upper()).replace("train", "Train"),
    "title, empty rows": "My tasks\n\n" + CLEAN.replace("\n", "\n,,\n"),
    "pasted": CLEAN.replace("Go left", "Go\xa0left")
    .replace(",3,", ",3.0,")
    .replace("mass", " Mass")
    .replace("task", "Task"),
    "other spellings": CLEAN.replace("-1.25", "(1.25)").replace(",3,", ",３,"),
    "padding": CLEAN.replace(",", ", "),
    "a short repeat": CLEAN.replace("a,train,Walk left,,-1.25,2,sand", "a,,Walk left"),
}


@pytest.mark.parametrize("form", VARIANTS)
def test_table_variants_give_same_tasks(form, tmp_path):
    save_text(tmp_path / "tasks.csv", VARIANTS[form])
    assert repr(read_tasks(tmp_path)) == repr(TASKS)  # so that 3 is not 3.0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("split", "spilt"), "needs the column 'split'"),
        (CLEAN.replace("b,test", "b,tset"), "row 2, column split"),
        (CLEAN.replace("Go left", "Go to (1, 2)"), "row 3: The row has 8 cells.*double quotes"),
        (
            "task,split,instruction,x\na,test,Go,1\nb,test,Go to (1, 2)\n",
            "row 3, column x: '2.' is text among",
        ),
        (CLEAN.replace("a,train,Walk", "a,test,Walk"), "row 4, column split: An earlier row"),
        (CLEAN.replace("Walk left,,-1.25", "Walk left,,7"), "row 4, column mass: An earlier row"),
        (CLEAN.replace("0.5", "nan"), "row 2, column mass: The value is NaN"),
        (CLEAN.replace("Иди налево", "a" * 1001), "row 2, column instruction: .*limit is 1,000"),
        (CLEAN.split()[0], "no tasks"),
    ],
)
def test_errors_name_location_and_cause(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_tasks(save_text(tmp_path / "tasks.csv", text))


def test_training_tasks_come_first_and_need_no_copy(tmp_path):
    (tmp_path / "logs").mkdir()
    for index, name in enumerate("abc"):
        save_arrays(tmp_path / "logs" / f"{name}.npz", build_flat_arrays(make_episodes([index + 1])))
    rows = "z,test,Z,,1\nb,test,B,logs/b.npz,2\na,train,A,logs\\a.npz,3\na,train,A,logs/c.npz,3\n"
    dataset = read_dataset(
        save_text(tmp_path / "mine.csv", "task,split,instruction,data,action_Gain\n" + rows)
    )
    assert [(task.name, task.params["action_Gain"]) for task in dataset.tasks] == [
        ("a", 3),
        ("b", 2),
        ("z", 1),
    ]
    assert (dataset.episodes.tasks.tolist(), dataset.episodes.lengths.tolist()) == ([0, 0, 1], [1, 3, 2])
    assert np.shares_memory(dataset.split("train").episodes.actions, dataset.episodes.actions)


def test_table_reports_missing_data_and_divides_shared_data(tmp_path):
    table = "task,split,instruction,data\na,train,Go,{0}\nb,test,Stop,{0}\n"
    found = get_problems(save_text(tmp_path / "tasks.csv", table.format("absent.npz")))
    assert [(problem.row, problem.column) for problem in found] == [(2, "data"), (3, "data")]
    save_arrays(tmp_path / "all.npz", build_flat_arrays(make_episodes()))
    assert "needs a task or instruction column" in get_error_text(
        save_text(tmp_path / "tasks.csv", table.format("all.npz"))
    )
    named = [e | {"task": name} for e, name in zip(make_episodes([1, 2, 3]), "bca", strict=True)]
    save_csv(tmp_path / "all.csv", build_log_rows(named))
    dataset = read_dataset(save_text(tmp_path / "tasks.csv", table.format("all.csv")))
    assert dataset.episodes.lengths.tolist() == [3, 1]
    assert has_warning(dataset, "1 episodes belong to no task")
    save_csv(tmp_path / "all.csv", build_log_rows([e | {"split": "test"} for e in named]))
    assert "It has test episodes, but the table puts task 'a' in train" in get_error_text(tmp_path)


def build_rich_dataset():
    episodes = make_episodes()
    episodes[0]["observations"] = episodes[0]["observations"][:-1]
    tasks = (
        Task("007", "test", ("=SUM(A1)", "-1 left"), {"Kp": 2.0, "n": 3, "on": True, "tag": "1,5"}),
        Task("z", "train", ('Say "hi",\nthen 走',), {"Kp": 1e-7, "tag": "@home"}),
        Task("a", "train", ("'+ go",)),
        Task("later", "validation", ("No data",), {"n": "many"}),
    )
    signals = FeatureMetadata(("Angle", "x/y"), ("u", "v"), 1 / 30, (-1.0, -2.0), (1.0, 2.1))
    origin = {"suite": "point-robot", "settings": {"steps": 5}}
    return replace(
        from_arrays(episodes), tasks=tasks, signals=signals, origin=origin, gaps=2, longest_gap=0.5
    )


@pytest.mark.parametrize("rewarded", [True, False])
def test_written_dataset_round_trips(rewarded, tmp_path, monkeypatch):
    dataset = build_rich_dataset()
    if not rewarded:
        dataset = replace(dataset, episodes=replace(dataset.episodes, rewards=None))
    monkeypatch.chdir(tmp_path)
    write_dataset(dataset, "out")
    read = read_dataset("out")
    assert read.compute_digest() == dataset.compute_digest()
    assert replace(read, episodes=None, warnings=()) == replace(dataset, episodes=None)
    with (tmp_path / "out" / "tasks.csv").open(encoding="utf-8-sig", newline="") as file:
        assert not [cell for row in csv.reader(file) for cell in row if cell.startswith(tuple("=+-@"))]


def test_written_dataset_is_read_without_its_index(tmp_path):
    dataset = build_rich_dataset()
    write_dataset(dataset, tmp_path)
    next(tmp_path.glob("*/data/t2da_index.npz")).unlink()
    assert read_dataset(tmp_path).compute_digest() == dataset.compute_digest()


def test_minari_loads_written_dataset(tmp_path):
    dataset = build_rich_dataset()
    write_dataset(dataset, tmp_path)
    actual = minari.MinariDataset(next(tmp_path.glob("*/data")))
    assert (actual.total_episodes, actual.total_steps) == (12, 30)
    for expected, read in zip(dataset.episodes, actual, strict=True):
        np.testing.assert_array_equal(read.observations, expected.observations)
        assert (read.terminations[-1], read.truncations[-1]) == (expected.terminated, not expected.terminated)
    assert next(actual.storage.get_episode_metadata([0]))["instruction"] == "=SUM(A1)"


def test_failed_rewrite_keeps_old_dataset_and_other_files(tmp_path, monkeypatch):
    old, new = build_rich_dataset(), from_arrays(make_episodes(seed=1))
    save_text(tmp_path / "checkpoint", "kept")
    write_dataset(old, tmp_path)

    def raise_disk_full(*_):
        raise OSError("No space left on device")

    for step in ("_write_episodes", "write_bytes"):
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(writer, step, raise_disk_full)
            write_dataset(new, tmp_path)
        assert read_dataset(tmp_path).compute_digest() == old.compute_digest()
    write_dataset(new, tmp_path)
    assert read_dataset(tmp_path).compute_digest() == new.compute_digest()
    assert sorted(path.name[:8] for path in tmp_path.iterdir()) == ["checkpoi", "episodes", "tasks.cs"]


def test_altered_values_and_newer_formats_are_refused(tmp_path):
    dataset = build_rich_dataset()
    write_dataset(dataset, tmp_path)
    file, value = next(tmp_path.rglob("*.hdf5")), dataset.episodes.actions[3].tobytes()
    file.write_bytes(file.read_bytes().replace(value, bytes(len(value))))
    assert "altered or damaged" in get_error_text(tmp_path)
    metadata = json.loads(file.with_name("metadata.json").read_text())
    metadata["t2da"]["format"] += 2
    save_text(file.with_name("metadata.json"), json.dumps(metadata))
    assert "Upgrade t2da" in get_error_text(tmp_path)


TEXTS = st.text("=+-@'\",;\t\n #.01eaé走", min_size=1, max_size=6).map(clean_text).filter(bool)
VALUES = TEXTS | st.integers() | st.booleans() | st.floats(-1e6, 1e6).filter(lambda value: value % 1)


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(st.dictionaries(TEXTS, st.tuples(TEXTS, VALUES), min_size=1, max_size=3))
def test_table_round_trips_any_text(tmp_path_factory, rows):
    tasks = tuple(
        Task(name, "train", (instruction,), {"p": value}) for name, (instruction, value) in rows.items()
    )
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(format_table(tasks, [""] * len(tasks)))
    assert repr(read_tasks(path)) == repr(tasks)
