import random

import pytest
from data.samples import (
    build_log_rows,
    get_error_text,
    get_problems,
    has_warning,
    make_episodes,
    save_csv,
    save_text,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from t2da.data import ReadOptions, from_arrays, read_dataset
from t2da.data.diagnostics import MAX_PROBLEMS

CLEAN = """\
episode,instruction,time,obs_x,action_f,reward
1,Go left,0,1.5,-0.25,-1
1,Go left,0.1,1.25,0.5,-2
2,Go right,0,1000.5,0.75,3
2,Go right,0.1,2,0.125,4.5
"""
HEADER, *ROWS = CLEAN.splitlines(keepends=True)
BODY = "".join(ROWS)
VARIANTS = {
    "semicolons, decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands": CLEAN.replace("1000.5", '"1,000.5"'),
    "thousands, decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("1000", "1.000"),
    "tabs": CLEAN.replace(",", "\t"),
    "tabs, decimal commas": CLEAN.replace(",", "\t").replace(".", ","),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "capitals and spaces": " Episode ,INSTRUCTION,Time,Obs X,Action F,Reward\n" + BODY,
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,,,\n \n"),
    "title": 'Rig 2: "reward" log, by episode\nExported;today\n\n' + CLEAN,
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "padding": CLEAN.replace(",", " , "),
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "separators at rows' ends": HEADER + BODY.replace("\n", ",\n"),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "pandas index": "," + HEADER + "".join(f"{i},{row}" for i, row in enumerate(ROWS)),
    "files joined": HEADER + "".join(ROWS[:2]) + "# second\n" + HEADER + "".join(ROWS[2:]),
    "Unicode minus": CLEAN.replace("-", "−"),
    "newest first": HEADER + "".join(reversed(ROWS)),
    "dates": CLEAN.replace(",0,", ",2024-01-31 09:30:00,").replace(",0.1,", ",2024-01-31T09:30:00.100,"),
}


@pytest.fixture
def log(tmp_path):
    return lambda text: save_text(tmp_path / "log.csv", text)


@pytest.mark.parametrize("form", VARIANTS)
def test_log_variants_give_same_dataset(form, log):
    dataset = read_dataset(log(VARIANTS[form]))
    assert dataset.episodes.observations[:, 0].tolist() == [1.5, 1.25, 1.25, 1000.5, 2, 2]
    assert dataset.episodes.actions[:, 0].tolist() == [-0.25, 0.5, 0.75, 0.125]
    assert dataset.episodes.compute_returns().tolist() == [-3, 7.5]
    assert [(task.name, task.split, task.instruction) for task in dataset.tasks] == [
        ("train_0", "train", "Go left"),
        ("train_1", "train", "Go right"),
    ]
    signals = dataset.signals
    assert (signals.observations, signals.actions, signals.period) == (("obs_x",), ("action_f",), 0.1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            CLEAN.replace("Go right", "Go right, fast", 1),
            "row 4: The row has 7 cells, and the header 6. Put double quotes",
        ),
        (CLEAN[:-8], "row 5: The row has 5 cells"),
        (CLEAN.replace("Go right", '"Go right', 1), "row 4: A quotation mark"),
        (CLEAN.replace("1000.5", '"10,00.5"'), "row 4, column obs_x: '10,00.5' is not a number"),
        (CLEAN.replace("1000.5", '"1,000"'), "row 4, column obs_x: '1,000' is not a number.*data.decimal"),
        (CLEAN.replace("1000.5", "1_000"), "row 4, column obs_x: '1_000' is not a number"),
        ("episode\tinstruction\tobs\taction\n1\tGo\t1,500\t5\n", "may mark decimals or thousands"),
        ("Title\n\n" + CLEAN.replace("1.25", ""), "episode 1, row 5, column obs_x: The value is missing"),
        (CLEAN.replace("0.125", ""), "row 5, column action_f: The value is missing"),
        (CLEAN.replace("0.75", "left"), "row 4, column action_f: 'left' is not a number"),
        (CLEAN.replace("1,Go left,0.1", "1,,0.1"), "row 3, column instruction: The instruction is missing"),
        (CLEAN.replace("1,Go left,0,", ",Go left,0,"), "row 2, column episode: The episode is missing"),
        (CLEAN.replace(",0.1,1.25", ",01/02/2024 09:30,1.25"), "row 3, column time: .* is not a time"),
        (CLEAN.replace("obs_x", "x"), r"No column matches 'obs\*'.*data.observations"),
        (CLEAN.replace("time", "Obs X"), "More than one column is named 'obs_x'"),
        (CLEAN + ROWS[0].replace("1.5", "7"), "row 6: Another row of this episode has the same time"),
    ],
)
def test_errors_name_location_and_cause(text, message, log):
    with pytest.raises(ValueError, match=message):
        read_dataset(log(text))


def test_other_encodings_are_refused_with_the_fix(tmp_path):
    for encoding in ("utf-16", "cp1252"):
        (tmp_path / "log.csv").write_text(CLEAN.replace("left", "à gauche"), encoding=encoding)
        assert "Save it as UTF-8" in get_error_text(tmp_path / "log.csv")


def test_decimal_option_resolves_ambiguous_marks(log):
    path = log("episode\tinstruction\tobs_a\tobs_b\taction\n1\tGo\t1,500\t2.250\t5\n")
    assert read_dataset(path, ReadOptions(decimal="point")).episodes.observations[0].tolist() == [1500, 2.25]
    assert read_dataset(path, ReadOptions(decimal="comma")).episodes.observations[0].tolist() == [1.5, 2250]


def test_problems_of_all_files_are_listed_up_to_limit(tmp_path):
    save_text(tmp_path / "a.csv", CLEAN.replace("1.25", "nan").replace("0.75", "?"))
    save_text(tmp_path / "b.csv", CLEAN.replace("4.5", "inf"))
    locations = {(problem.file[-5:], problem.row, problem.column) for problem in get_problems(tmp_path)}
    assert locations == {("a.csv", 3, "obs_x"), ("a.csv", 4, "action_f"), ("b.csv", 5, "reward")}
    for index in range(MAX_PROBLEMS):
        save_text(tmp_path / f"c{index}.csv", CLEAN.replace("4.5", "inf"))
    with pytest.raises(ValueError, match=f"more than {MAX_PROBLEMS} problems"):
        read_dataset(tmp_path)


def test_options_name_other_columns(log):
    path = log("Run,Said,x,Speed (m/s),force[0],score,done\n1,Go,1,2,0.5,7,0\n1,Go,3,4,0.25,8,1\n")
    names = {"episode": "run", "instruction": "said", "observations": "speed*, x", "actions": "force[0]"}
    dataset = read_dataset(path, ReadOptions(**names, reward="score", terminated="done"))
    assert dataset.signals.observations == ("speed_(m/s)", "x")
    assert dataset.episodes.observations[0].tolist() == [2, 1]
    assert (dataset.episodes.compute_returns().tolist(), dataset.episodes.terminated.tolist()) == (
        [15],
        [True],
    )
    unrewarded = read_dataset(path, ReadOptions(**names))
    assert (unrewarded.episodes.rewards, unrewarded.episodes.terminated.tolist()) == (None, [False])
    assert has_warning(unrewarded, "Columns left out: score")
    assert "Did you mean 'score'" in get_error_text(path, **names, reward="scor")


def test_numbered_columns_are_sorted_by_suffix(log):
    path = log("episode,instruction,obs_y,obs_10,obs_2,obs_b,action\n1,Go,1,10,2,4,0.5\n")
    dataset = read_dataset(path)
    assert dataset.signals.observations == ("obs_y", "obs_2", "obs_10", "obs_b")
    assert dataset.episodes.observations[0].tolist() == [1, 2, 10, 4]


@pytest.mark.parametrize("name", ["next_obs_x", "obs_next_x", "obs_x_next"])
def test_next_columns_are_not_observations(name, log):
    path = log(f"episode,instruction,obs_x,{name},action\n1,Go,1,2,0.5\n1,Go,2,3,0.5\n")
    assert read_dataset(path).episodes.observations.tolist() == [[1], [2], [3]]
    assert has_warning(read_dataset(log(path.read_text().replace("1,2,0.5", "1,9,0.5"))), "first row 2")


def test_files_of_a_directory_must_agree(tmp_path):
    save_text(tmp_path / "a.csv", CLEAN)
    save_text(tmp_path / "b.csv", CLEAN.replace("obs_x", "obs_z"))
    assert "Only one of the files has: obs_x, obs_z" in get_error_text(tmp_path)
    save_text(tmp_path / "b.csv", CLEAN.replace("reward", "score"))
    assert "has rewards" in get_error_text(tmp_path)


def test_episode_ids_may_restart_for_each_instruction(tmp_path):
    for count in (3, 12):  # with one episode each, the number never changes
        episodes = make_episodes([2] * count)
        rows = [row | {"episode": row["episode"] % (count // 3)} for row in build_log_rows(episodes)]
        assert (
            read_dataset(save_csv(tmp_path / "log.csv", rows)).compute_digest()
            == from_arrays(episodes).compute_digest()
        )


def test_recurring_id_continues_episode_only_with_clock(log):
    text = "episode,instruction,obs,action,{}\n1,Go,1,0.5,{}\n2,Go,2,0.5,0\n1,Go,3,0.5,1\n"
    assert read_dataset(log(text.format("note", 0))).episodes.lengths.tolist() == [1, 1, 1]
    assert read_dataset(log(text.format("step", 0))).episodes.lengths.tolist() == [2, 1]
    assert read_dataset(log(text.format("truncated", 1))).episodes.lengths.tolist() == [1, 1, 1]


def build_timed_rows(episodes, period=0.05):
    rows = build_log_rows(episodes, "row")
    return [row | {"time": 1.7e9 + period * index} for index, row in enumerate(rows)]


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 5), min_size=3, max_size=12), st.integers(0, 99))
def test_shuffled_rows_are_sorted_by_time(tmp_path_factory, lengths, seed):
    episodes = make_episodes(lengths)
    rows = build_timed_rows(episodes)
    random.Random(seed).shuffle(rows)
    dataset = read_dataset(save_csv(tmp_path_factory.getbasetemp() / "shuffled.csv", rows))
    assert (
        dataset.compute_digest() == from_arrays(episodes, options=ReadOptions(period=0.05)).compute_digest()
    )


def test_gaps_are_counted(tmp_path):
    rows = build_timed_rows(make_episodes([20, 20]))
    dataset = read_dataset(save_csv(tmp_path / "log.csv", rows[:4] + rows[6:10] + rows[11:]))
    assert (dataset.signals.period, dataset.gaps, dataset.longest_gap) == (0.05, 2, 0.15)
    assert has_warning(dataset, "2 gaps")


def test_held_out_rows_never_reach_training(tmp_path):
    training = build_timed_rows([e | {"split": "Train"} for e in make_episodes()])
    digests = set()
    for seed, (instruction, length, period) in enumerate([("A", 2, 0.05), ("Go to (0.5, -1)", 90, 2.0)]):
        held_out = [
            e | {"split": split}
            for e, split in zip(
                make_episodes([length] * 2, [instruction], seed), ("test", "val"), strict=True
            )
        ]
        dataset = read_dataset(save_csv(tmp_path / "log.csv", build_timed_rows(held_out, period) + training))
        assert [task.split for task in dataset.tasks] == ["train"] * 3 + ["validation", "test"]
        assert has_warning(dataset, "not zero-shot") == bool(seed)
        digests.add(dataset.split("train").compute_digest())
    assert digests == {read_dataset(save_csv(tmp_path / "log.csv", training)).compute_digest()}


def test_task_column_groups_instructions_and_separates_tasks(log):
    text = "episode,task,instruction,obs,action\n1,a,Go,1,0.5\n2,a,Walk,2,0.5\n3,b,Go,3,0.5\n"
    dataset = read_dataset(log(text))
    assert [(task.name, task.captions) for task in dataset.tasks] == [("a", ("Go", "Walk")), ("b", ("Go",))]
    assert dataset.episodes.tasks.tolist() == [0, 0, 1]
    assert has_warning(dataset, "share an instruction")
    split = "episode,task,split,instruction,obs,action\n1,a,train,Go,1,0.5\n2,a,{},Go,2,0.5\n"
    tasks = read_dataset(log(split.format("test"))).tasks
    assert [(task.name, task.split) for task in tasks] == [("a", "train"), ("a_test", "test")]
    assert "row 3, column split: The split 'tset'" in get_error_text(log(split.format("tset")))
