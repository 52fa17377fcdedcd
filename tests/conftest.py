import gc
import os

import pytest
from filelock import FileLock
from support import QUICK_SETTINGS, make_point_robot_dataset, write_tiny_bert

import t2da
from t2da.files import CACHE_VARIABLE

gc.set_threshold(100_000)  # PyTorch and transformers create millions of objects, which each collection scans


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """A temporary directory that all xdist workers of this session share."""
    base_directory = tmp_path_factory.getbasetemp()
    return base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory


@pytest.fixture(scope="session")
def create_once(shared_directory):
    """create_once(name, create) returns a directory that `create` has filled, in this worker or another."""

    def create_directory(name, create):
        directory, marker = shared_directory / name, shared_directory / f"{name}.created"
        with FileLock(shared_directory / f"{name}.lock"):
            if not marker.exists():
                create(directory)
                marker.touch()
        return directory

    return create_directory


@pytest.fixture(scope="session", autouse=True)
def cache_home(shared_directory):
    """Tests never touch the user's cache of stages. Downloaded text models stay where they are."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(CACHE_VARIABLE, str(shared_directory / "cache"))
        yield


@pytest.fixture
def empty_cache(tmp_path_factory, monkeypatch):
    """Starts the test on an empty cache. Call it for another."""

    def reset_cache():
        monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path_factory.mktemp("cache")))

    reset_cache()
    return reset_cache


@pytest.fixture(scope="session")
def tiny_bert(create_once):
    return create_once("bert", write_tiny_bert)


@pytest.fixture(scope="session")
def quick_run(create_once, tiny_bert):
    """quick_run(policy, preset) is a finished Point-Robot run. Tests share it, so they must not change it."""

    def get_run(policy="transformer", preset="fast"):
        options = {"policy": policy, "preset": preset, "text_encoder": tiny_bert, "settings": QUICK_SETTINGS}
        return create_once(
            f"{policy}-{preset}",
            lambda out: t2da.train(make_point_robot_dataset(), out, suite="point-robot", **options),
        )

    return get_run
