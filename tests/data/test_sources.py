import bz2
import gzip
import json
import zipfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pytest
from data.plant import (
    FIXED,
    VARIED,
    assert_same_episodes,
    build_arrays,
    build_rows,
    list_steps,
    simulate_episodes,
)
from data.samples import (
    get_error_text,
    get_problems,
    has_warning,
    save_csv,
    save_lerobot,
    save_parquet,
    save_text,
)

from t2da.data import ReadOptions, from_arrays, read_dataset
from t2da.data.formats import csv_log
from t2da.data.task_table import read_tasks
from t2da.data.writer import write_dataset
from t2da.errors import UserError

EPISODES = simulate_episodes(FIXED)
ROWS = json.loads(json.dumps(build_rows(list_steps(EPISODES), "episode")))


def save_workbook(path, sheets):
    """A minimal OpenDocument spreadsheet."""

    def format_cell(value):
        if isinstance(value, str):
            return f'<table:table-cell office:value-type="string"><text:p>{value}</text:p></table:table-cell>'
        return f'<table:table-cell office:value-type="float" office:value="{value}"/>'

    content = ""
    for name, rows in sheets.items():
        lines = ("".join(map(format_cell, row)) for row in (rows[0], *(row.values() for row in rows)))
        body = "".join(f"<table:table-row>{line}</table:table-row>" for line in lines)
        content += f'<table:table table:name="{name}">{body}</table:table>'
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f"<office:spreadsheet>{content}</office:spreadsheet>")


def format_lines(records):
    return "".join(json.dumps(record, default=np.ndarray.tolist) + "\n" for record in records)


def format_text(rows, separator):
    lines = (rows[0], *(row.values() for row in rows))
    return "".join(separator.join(json.dumps(cell) for cell in line) + "\n" for line in lines)


WRITERS = {
    "b.csv.gz": lambda path, rows: path.write_bytes(gzip.compress(format_text(rows, ",").encode())),
    "b.tsv.bz2": lambda path, rows: path.write_bytes(bz2.compress(format_text(rows, "\t").encode())),
    "b.txt": lambda path, rows: save_text(path, format_text(rows, "  ")),
    "b.log": lambda path, rows: save_text(path, format_text(rows, ";")),
    "b.jsonl": lambda path, rows: save_text(path, format_lines(rows)),
    "b.jsonl.gz": lambda path, rows: path.write_bytes(gzip.compress(format_lines(rows).encode())),
    "b.json": lambda path, rows: save_text(path, json.dumps(rows, indent=1)),
    "columns.json": lambda path, rows: save_text(path, json.dumps(pa.Table.from_pylist(rows).to_pydict())),
    "episodes.jsonl": lambda path, _: save_text(path, format_lines(EPISODES[2:])),
    "b.feather": lambda path, rows: pyarrow.feather.write_feather(pa.Table.from_pylist(rows), path),
    "b.ods": lambda path, rows: save_workbook(
        path, {"one": rows[:50], "notes": [{"by": "me"}], "two": rows[50:]}
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_directory_includes_every_log_format(name, tmp_path):
    save_csv(tmp_path / "a.csv", ROWS[:50])
    WRITERS[name](tmp_path / name, ROWS[50:])
    assert_same_episodes(read_dataset(tmp_path), EPISODES)


def test_directory_reports_every_file_that_it_leaves_out(tmp_path):
    save_csv(tmp_path / "a.csv", ROWS)
    WRITERS["b.csv.gz"](tmp_path / "a.csv.gz", ROWS)
    for name, text in {
        "notes.txt": "The reward is low",
        "config.json": "{}",
        "a.bin": "",
        "README": "",
    }.items():
        save_text(tmp_path / name, text)
    dataset = read_dataset(tmp_path)
    assert_same_episodes(dataset, EPISODES)
    assert all(has_warning(dataset, name) for name in ("a.csv.gz", "notes.txt", "config.json", "a.bin"))
    assert "b.mat: The format is not supported" in get_error_text(save_text(tmp_path / "b.mat", "").parent)


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text,
        lambda text: text.replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
        lambda text: "Title\n\n" + text.replace("\n", ",\n") + "\n",
        lambda text: text.replace(",", ", "),
        lambda text: text.replace(",6\n", ",6\n# comment\n\n", 1),
    ],
)
def test_arrow_and_csv_module_agree(edit, tmp_path, monkeypatch):
    monkeypatch.setattr(csv_log, "MIN_ARROW_BYTES", 0)
    monkeypatch.setattr(csv_log, "ARROW_BLOCK_BYTES", 1000)
    path = save_text(tmp_path / "log.csv", edit(format_text(ROWS, ",")))
    assert_same_episodes(read_dataset(path), EPISODES)
    for value in ("", "oops"):
        text = edit(format_text([*ROWS[:180], ROWS[180] | {"obs_1": value}, *ROWS[181:]], ","))
        with_arrow = get_problems(save_text(path, text))
        with monkeypatch.context() as patch:
            patch.setattr(csv_log, "MIN_ARROW_BYTES", 2**30)
            assert with_arrow == get_problems(path)


@pytest.mark.parametrize(
    ("paths", "splits"),
    [
        (("train/a.csv", "val/a.csv", "Test/day1/a.csv"), ["train", "validation", "test"]),
        (("a.csv", "validation.csv", "test-00000-of-00001.csv"), ["train", "validation", "test"]),
        (("logs_train/a.csv", "logs_eval/a.csv", "logs_test/a.csv"), ["train", "validation", "test"]),
        (("rig.csv", "rig_2.csv", "rig_test.csv"), ["train", "train", "test"]),
        (("test_1.csv", "test_2.csv", "latest.csv"), ["train"] * 3),
    ],
)
def test_paths_imply_splits(paths, splits, tmp_path):
    for index, name in enumerate(paths):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        save_csv(
            tmp_path / name, [row | {"instruction": f"Go to {index}"} for row in ROWS[25 * index :][:25]]
        )
    assert [task.split for task in read_dataset(tmp_path).tasks] == splits
    assert {task.split for task in read_dataset(tmp_path, ReadOptions(split="")).tasks} == {"train"}


def test_task_table_does_not_train_on_test_subdirectory(tmp_path):
    (tmp_path / "logs" / "test").mkdir(parents=True)
    save_csv(tmp_path / "logs" / "a.csv", ROWS[:25])
    save_csv(tmp_path / "logs" / "test" / "a.csv", ROWS[50:75])
    save_text(tmp_path / "tasks.csv", "task,split,instruction,data\na,train,Push left,logs\n")
    assert_same_episodes(read_dataset(tmp_path), EPISODES[:1])


def test_table_with_one_task_refuses_data_of_several(tmp_path):
    save_csv(tmp_path / "a.csv", ROWS)
    save_text(tmp_path / "tasks.csv", "task,split,instruction,data\na,train,Push left,a.csv\n")
    assert "List 'Push right'" in get_error_text(tmp_path)
    assert len(read_dataset(tmp_path, ReadOptions(instruction="")).episodes) == 8


@pytest.mark.parametrize(
    ("suffix", "scale", "offset"), [("", 1, 0), ("_row", 1, 0), ("_step", 1, 500), ("_time", 0.5, 0)]
)
def test_table_ranges_select_steps(suffix, scale, offset, tmp_path):
    (episode,) = simulate_episodes([60])
    rows = build_rows(list_steps([episode]), step=lambda i, _: 500 + i, time=lambda i, _: i / 2)
    save_csv(tmp_path / "log.csv", [{k: v for k, v in row.items() if k != "instruction"} for row in rows])
    ranges = [("a", 5, 20), ("b", 15, 30), ("a", 40, 60)]
    table = [
        {"task": name, "split": "train", "instruction": name, "data": "log.csv"}
        | {f"start{suffix}": offset + scale * start, f"end{suffix}": offset + scale * end}
        for name, start, end in ranges
    ]
    expected = [
        {
            key: episode[key][start : end + (key == "observations")]
            for key in ("observations", "actions", "rewards")
        }
        | {"instruction": name, "terminated": False}
        for name, start, end in ranges
    ]
    dataset = read_dataset(save_csv(tmp_path / "tasks.csv", table))
    assert_same_episodes(dataset, expected)
    assert dataset.episodes.final_observed.tolist() == [True, False, True]
    assert [task.params for task in read_tasks(tmp_path)] == [{}, {}]


def test_table_ranges_may_be_relative_to_episodes(tmp_path):
    save_csv(tmp_path / "log.csv", ROWS)
    text = "task,split,instruction,data,episode,frame_start,frame_end\na,train,Go,log.csv,3,4,9\n"
    (episode,) = read_dataset(save_text(tmp_path / "tasks.csv", text)).episodes
    np.testing.assert_allclose(episode.observations, EPISODES[3]["observations"][4:10], rtol=1e-6)


def test_start_and_end_stay_parameters_of_labeled_data(tmp_path):
    save_csv(tmp_path / "log.csv", ROWS)
    text = "task,split,instruction,data,start,end\n"
    text += "a,train,Push left,log.csv,1,5\nb,train,Push right,log.csv,2,9\n"
    dataset = read_dataset(save_text(tmp_path / "tasks.csv", text))
    assert_same_episodes(dataset, EPISODES)
    assert dataset.tasks[0].params == {"start": 1, "end": 5}


def test_single_start_and_end_need_ranges_option(tmp_path):
    save_csv(tmp_path / "log.csv", ROWS[:25])
    save_text(tmp_path / "tasks.csv", "task,split,instruction,data,start,end\na,train,Go,log.csv,2,9\n")
    assert "data.ranges" in get_error_text(tmp_path)
    for ranges, length in ((True, 7), (False, 25)):
        assert read_dataset(tmp_path, ReadOptions(ranges=ranges)).episodes.lengths.tolist() == [length]


def build_frames(episodes, names):
    """LeRobot frames, where `names` maps each column to a step's field."""
    names = {"episode_index": "episode", "frame_index": "step", "next.reward": "reward"} | names
    return [
        {name: np.asarray(step[field]).tolist() for name, field in names.items()}
        | {"task_index": step["episode"] % 2}
        for step in list_steps(episodes)
    ]


def update_info(directory, **changes):
    path = directory / "meta" / "info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return directory


STANDARD = {"observation.state": "obs", "action": "action", "next.done": "done"}
TEXTS = ["Push left", "Push right"]


@pytest.mark.parametrize(
    "names",
    [
        STANDARD,
        {"state": "obs", "actions": "action", "next.done": "terminated"},
        STANDARD | {"action.joints": "action"},
        {"observation.state": "obs", "action.joints": "action", "next.done": "done"},
    ],
)
def test_lerobot_v2_feature_names(names, tmp_path):
    episodes = simulate_episodes(VARIED)
    save_lerobot(tmp_path, build_frames(episodes, names), TEXTS)
    (tmp_path / "meta" / "tasks.parquet").unlink()
    tasks = ({"task_index": index, "task": text} for index, text in enumerate(TEXTS))
    save_text(tmp_path / "meta" / "tasks.jsonl", format_lines(tasks))
    assert_same_episodes(read_dataset(update_info(tmp_path, codebase_version="v2.1")), episodes)


def test_lerobot_splits_hold_episodes_out(tmp_path):
    save_lerobot(tmp_path, build_frames(EPISODES, STANDARD), TEXTS)
    dataset = read_dataset(update_info(tmp_path, splits={"train": "0:100", "val": "5:6", "test": "6:"}))
    assert_same_episodes(dataset.split("train"), EPISODES[:5])
    assert_same_episodes(dataset.split("test"), EPISODES[6:])


def test_lerobot_tasks_with_same_text_stay_separate(tmp_path):
    dataset = read_dataset(save_lerobot(tmp_path, build_frames(EPISODES, STANDARD), ["Push", "Push"]))
    assert np.bincount(dataset.episodes.tasks).tolist() == [4, 4]
    assert has_warning(dataset, "share an instruction")


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ([["x", "y", "z"]], ("x", "y", "z")),
        ({"arm": {"motors": ["x", "y"]}, "hand": ["z"]}, ("x", "y", "z")),
        ({"left": ["x", "y"], "right": ["x"]}, ("left_x", "left_y", "right_x")),
        ({"z": 2, "x": 0, "y": 1}, ("x", "y", "z")),
    ],
)
def test_lerobot_nested_names_are_flattened(names, expected, tmp_path):
    features = {"observation.state": {"dtype": "float32", "names": names}}
    save_lerobot(tmp_path, build_frames(EPISODES, STANDARD), TEXTS, features)
    assert read_dataset(tmp_path).signals.observations == expected
    selected = read_dataset(tmp_path, ReadOptions(observations=expected[:0:-1])).episodes[0].observations
    np.testing.assert_allclose(selected[0], EPISODES[0]["observations"][0, :0:-1], rtol=1e-6)


def test_robomimic_groups_are_episodes(tmp_path):
    episodes = simulate_episodes(VARIED * 2)
    with h5py.File(tmp_path / "demo.hdf5", "w") as file:
        for index, episode in enumerate(episodes):
            arrays, group = (
                build_arrays(list_steps([episode]), "done"),
                file.create_group(f"data/demo_{index}"),
            )
            group.update(
                {"obs/pose": arrays["obs"], "actions": arrays["action"], "rewards": arrays["reward"]}
            )
            group.update(
                {"actions_abs": arrays["obs"], "dones": np.roll(arrays["done"], -1) | arrays["done"]}
            )
            group.attrs["ep_meta"] = json.dumps({"lang": episode["instruction"]})
        file["mask/valid"] = [b"demo_14", b"demo_15"]
    dataset = read_dataset(tmp_path)
    assert_same_episodes(dataset.split("train"), episodes[:14])
    assert_same_episodes(dataset.split("validation"), episodes[14:])


def test_d3rlpy_numbered_arrays_are_episodes(tmp_path):
    episodes = simulate_episodes(VARIED * 2, ["Push"])
    with h5py.File(tmp_path / "dump.h5", "w") as file:
        file.update({"columns": ["observations", "actions", "rewards", "terminated"], "num_episodes": 16})
        for index, episode in enumerate(episodes):
            arrays = build_arrays(list_steps([episode]))
            file.update(
                {
                    f"observations_{index}_0": arrays["obs"][:, :2],
                    f"observations_{index}_1": arrays["obs"][:, 2:],
                }
            )
            file.update({f"actions_{index}": arrays["action"], f"rewards_{index}": arrays["reward"][:, None]})
            file[f"terminated_{index}"] = episode["terminated"]
    save_text(tmp_path / "tasks.csv", "task,split,instruction,data\na,train,Push,dump.h5\n")
    assert_same_episodes(read_dataset(tmp_path), episodes)


def test_parquet_and_csv_ids_match_table_names(tmp_path):
    save_parquet(tmp_path / "log.parquet", [row | {"task": float(row["episode"] % 2)} for row in ROWS])
    text = "task,split,instruction,data\n0.0,train,Push left,log.parquet\n1,train,Push right,log.parquet\n"
    assert_same_episodes(read_dataset(save_text(tmp_path / "tasks.csv", text)), EPISODES)


def test_write_dataset_replaces_only_its_own_unchanged_table(tmp_path):
    first, second, table = from_arrays(EPISODES), from_arrays(EPISODES[:4]), tmp_path / "tasks.csv"
    save_text(table, "task,split,instruction\nmine,train,Go\n")
    for _ in ("a user's table", "an edited table"):
        content = table.read_bytes()
        with pytest.raises(UserError, match=r"tasks\.csv exists.*overwrite=True"):
            write_dataset(first, tmp_path)
        assert table.read_bytes() == content
        write_dataset(second, tmp_path, overwrite=True)
        table.write_bytes(table.read_bytes() + b"train_0,train,Shove left,\n")


def test_write_dataset_keeps_episodes_that_another_table_lists(tmp_path):
    write_dataset(from_arrays(EPISODES), tmp_path)
    (tmp_path / "old.csv").write_bytes((tmp_path / "tasks.csv").read_bytes())
    write_dataset(from_arrays(EPISODES[:4]), tmp_path)
    assert [len(read_dataset(path).episodes) for path in (tmp_path / "old.csv", tmp_path)] == [8, 4]
