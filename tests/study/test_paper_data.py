"""The importer, on a synthetic checkout with the authors' file names and arrays."""

import pickle
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import t2da
from t2da.cli import app
from t2da.data.task_table import read_tasks
from t2da.errors import UserError
from t2da.study.paper_data import build_paper_tasks, import_paper_data


@pytest.fixture
def files(tmp_path):
    directory, rng = tmp_path / "checkout" / "some" / "where", np.random.default_rng(0)
    directory.mkdir(parents=True)
    for index, task in enumerate(build_paper_tasks("point-robot")):
        actions = rng.uniform(-1, 1, (2, 20, 2))
        next_observations = 0.1 * actions.cumsum(1)
        observations = np.concatenate([np.zeros((2, 1, 2)), next_observations[:, :-1]], 1)
        arrays = {"observations": observations, "actions": actions, "next_observations": next_observations}
        arrays = {name: values.reshape(40, 2) for name, values in arrays.items()}
        arrays["rewards"] = -np.linalg.norm(arrays["next_observations"] - list(task.params.values()), axis=1)
        arrays["terminals"] = np.zeros(40, bool)
        (directory / f"dataset_task_{index}.pkl").write_bytes(pickle.dumps(arrays))
    return directory


def test_import_writes_task_tables_and_training_data(files, tmp_path):
    out = tmp_path / "checkout" / "imported"
    for _ in range(2):
        assert not CliRunner().invoke(app, ["import-authors", str(files), "--out", str(out)]).exit_code
    data = t2da.read_dataset(out / "point-robot")
    assert (len(data.episodes), len(list(out.glob("*/*.pkl")))) == (90, 45)
    assert [task.split for task in data.tasks] == ["train"] * 45 + ["test"] * 5
    # The optimum on the authors' five test goals.
    assert np.mean(
        [
            t2da.suites.SUITES["point-robot"].evaluation_spec.compute_optimal_return(t.params)
            for t in data.tasks[45:]
        ]
    ) == (pytest.approx(-2.98, abs=0.005))
    # In the authors' tasks, these instructions are in both splits.
    for suite, number in (("ant-dir", "3.74"), ("cheetah-vel", "1.03")):
        assert {t.split for t in read_tasks(out / suite) if t.instruction.endswith(number)} == {
            "train",
            "test",
        }


class FileCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (shutil.rmtree, "has no dataset_task_0.pkl in any directory"),
        (lambda files: (files / "dataset_task_7.pkl").unlink(), "lacks dataset_task_7.pkl"),
        (lambda files: shutil.copytree(files, files.with_name("else")), "Several directories"),
        (
            lambda files: shutil.copy(files / "dataset_task_1.pkl", files / "dataset_task_2.pkl"),
            "_2.pkl is not",
        ),
        (lambda files: (files / "dataset_task_0.pkl").write_text("version https://git-lfs"), "git lfs pull"),
        (
            lambda files: (files / "dataset_task_3.pkl").write_bytes(
                pickle.dumps(FileCreator(files / "ran"))
            ),
            "where/dataset_task_3.pkl: A pickle may hold only",
        ),
    ],
)
def test_import_rejects_invalid_data_and_writes_nothing(files, tmp_path, corrupt, message):
    corrupt(files)
    with pytest.raises(UserError, match=message):
        import_paper_data(tmp_path / "checkout", tmp_path / "out")
    assert not list(tmp_path.glob("out/*")) and not (files / "ran").exists()


def test_import_does_not_overwrite_other_contents(files, tmp_path):
    (tmp_path / "out" / "ant-dir").mkdir(parents=True)
    (tmp_path / "out" / "ant-dir" / "tasks.csv").write_text("mine")
    with pytest.raises(UserError, match="already exists"):
        import_paper_data(files, tmp_path / "out")
    assert [file.read_text() for file in tmp_path.glob("out/*/*")] == ["mine"]
