"""Convert a checkout of NJU-RL/T2DA to a study's data directory. No code in the checkout is run."""

import hashlib
import math
from pathlib import Path

import numpy as np

from t2da.data import read_dataset
from t2da.data.task_table import TABLE_NAME, format_table
from t2da.data.tasks import Task
from t2da.errors import UserError
from t2da.files import write_atomically
from t2da.suites import SUITES
from t2da.training.progress import console

# The authors' tasks are uniform samples from NumPy's legacy generator, whose stream never changes.
SEED, TASK_COUNT, TRAIN_TASK_COUNT = 123456, 50, 45
DISTRIBUTIONS = {  # parameter names, their range, and the number of samples to skip
    "point-robot": (("goal_x", "goal_y"), (-1.0, 1.0), 0),
    "cheetah-vel": (("velocity",), (0.0, 3.0), 0),
    "ant-dir": (("direction",), (0.0, 2 * math.pi), 2),
}
PUBLISHED_SUITE = "point-robot"  # the only suite whose trajectories they published
DATA_FILES = [f"dataset_task_{index}.pkl" for index in range(TRAIN_TASK_COUNT)]
MIXED_DIGEST = "0e3b91b57ad5787a2d40c97841d988d51f250fdcb71f91b89b51e8c138cd9a67"  # of DATA_FILES


def build_paper_tasks(suite: str) -> list[Task]:
    names, bounds, offset = DISTRIBUTIONS[suite]
    samples = np.random.RandomState(SEED).uniform(*bounds, (offset + TASK_COUNT, len(names)))[offset:]
    return [
        Task(
            f"task_{i}",
            "train" if i < TRAIN_TASK_COUNT else "test",
            (SUITES[suite].instruction_generator.write_instruction(params),),
            params,
        )
        for i, params in enumerate(dict(zip(names, row, strict=True)) for row in samples.tolist())
    ]


def import_paper_data(checkout: Path, output_directory: Path) -> list[Path]:
    """Write a directory for each suite, and return their paths. The call is idempotent."""
    source, contents = _find_data_directory(checkout.expanduser()), {}
    for suite in DISTRIBUTIONS:
        names = DATA_FILES if suite == PUBLISHED_SUITE else []
        files = {TABLE_NAME: format_table(build_paper_tasks(suite), names + [""] * (TASK_COUNT - len(names)))}
        files |= {name: (source / name).read_bytes() for name in names}
        contents[output_directory.expanduser() / suite] = files
    for directory, files in contents.items():
        paths = [directory / name for name in files]
        if directory.exists() and not all(p.is_file() and p.read_bytes() == files[p.name] for p in paths):
            raise UserError(f"{directory} already exists, with other contents. Use another --out.")
    for directory in (directory for directory in contents if not directory.exists()):
        with write_atomically(directory) as partial:
            partial.mkdir()
            for name, content in contents[directory].items():
                (partial / name).write_bytes(content)
            if directory.name == PUBLISHED_SUITE:
                _check_goals(partial, source)
    if _compute_digest(source) != MIXED_DIGEST:
        console.print(f"Warning: {source} is not the Mixed dataset that t2da's published results use.")
    return list(contents)


def _find_data_directory(checkout: Path) -> Path:
    """Search by file name at any depth. Among several datasets, prefer the one with MIXED_DIGEST."""
    if not checkout.is_dir():
        raise UserError(f"{checkout} is not a directory. Pass a clone of https://github.com/NJU-RL/T2DA.")
    candidates = sorted(file.parent for file in checkout.rglob(DATA_FILES[0]))
    if not candidates:
        raise UserError(
            f"{checkout} has no {DATA_FILES[0]} in any directory. Unpack any archive in it first."
        )
    complete = [path for path in candidates if all((path / name).is_file() for name in DATA_FILES)]
    if not complete:
        missing = next(name for name in DATA_FILES if not (candidates[0] / name).is_file())
        raise UserError(
            f"{candidates[0]} lacks {missing}. Each of the {TRAIN_TASK_COUNT} tasks needs a file."
        )
    complete = [path for path in complete if _compute_digest(path) == MIXED_DIGEST][:1] or complete
    if len(complete) > 1:
        listing = "".join(f"\n  {path}" for path in complete)
        raise UserError(
            f"Several directories hold data. Pass the one with Point-Robot's Mixed data:{listing}"
        )
    with (complete[0] / DATA_FILES[0]).open("rb") as file:
        if file.read(40).startswith(b"version https://git-lfs"):
            raise UserError(f"{complete[0]} holds Git LFS pointers, not data. Run `git lfs pull` there.")
    return complete[0]


def _compute_digest(directory: Path) -> str:
    digest = hashlib.sha256()
    for name in DATA_FILES:
        with (directory / name).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _check_goals(copy: Path, source: Path) -> None:
    """Each file's rewards must be the negative distances to its task's goal."""
    try:
        dataset = read_dataset(copy)
    except UserError as error:  # the message names the temporary copy
        raise UserError(str(error).replace(str(copy), str(source))) from None
    suite = SUITES[PUBLISHED_SUITE]
    for episode in dataset.episodes:
        task, positions = dataset.tasks[episode.task], episode.observations[1:]
        goal, path = suite.get_task_features(task.params), source / f"dataset_{task.name}.pkl"
        if (
            episode.rewards is None
            or positions.shape[1:] != goal.shape
            or not np.allclose(episode.rewards, -np.linalg.norm(positions - goal, axis=1), atol=1e-3)
        ):
            raise UserError(
                f"{path} is not the authors' Point-Robot data: its rewards are not "
                f"the negative distances to their goal ({goal[0]:.2f}, {goal[1]:.2f})."
            )
