import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from data.camera_samples import decode_numbers, make_camera_episodes, render_frames

from t2da.data import from_arrays
from t2da.data.frame_cache import FrameCache, shrink_frame, store_frames
from t2da.data.frame_loader import FrameLoader
from t2da.data.frames import Frames
from t2da.errors import UserError


@pytest.fixture(autouse=True)
def use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("T2DA_CACHE", str(tmp_path / "cache"))


def generate_frames():
    return (shrink_frame(pixels, 96) for pixels in render_frames(range(5)))


@pytest.mark.parametrize("seed", range(5))
def test_gathering_equals_indexing(seed):
    rng = np.random.default_rng(seed)
    parts = [rng.integers(256, size=(count, 5, 7, 3), dtype=np.uint8) for count in rng.integers(1, 9, 4)]
    frames = Frames.concatenate_frames([store_frames(part) for part in parts * 2])
    order, rows = rng.permutation(len(frames)), rng.integers(len(frames), size=(3, 2))
    frames = pickle.loads(pickle.dumps(frames.select_rows(order)))
    expected = np.concatenate(parts * 2)[order]
    np.testing.assert_array_equal(frames.gather_frames(rows), expected[rows])
    assert frames.compute_digest() == store_frames(expected).compute_digest()


def test_stored_frames_are_resized_and_copied():
    buffer = render_frames(0)
    frames = store_frames((np.copyto(buffer, render_frames(number)) or buffer for number in range(3)), 24)
    assert (frames.size, decode_numbers(frames)) == ((16, 24), [0, 1, 2])
    with pytest.raises(UserError, match=r"uint8 \(H, W, 3\), not float64"):
        store_frames([buffer / 255])


def test_interrupted_and_truncated_entries_are_written_again():
    def interrupt_frames():
        yield from generate_frames()
        raise KeyboardInterrupt

    cache = FrameCache()
    with pytest.raises(KeyboardInterrupt):
        cache.load_or_write_frames("key", interrupt_frames)
    assert cache.find_frames("key") is None
    frames = cache.load_or_write_frames("key", generate_frames)
    path = frames.files[0].path
    path.write_bytes(path.read_bytes()[:5000])
    (partial := path.with_name(".killed.1.partial")).touch()
    with pytest.raises(UserError, match="deleted or truncated"):
        frames.gather_frames(4)
    assert decode_numbers(cache.load_or_write_frames("key", generate_frames)) == [0, 1, 2, 3, 4]
    assert not partial.exists()


def test_concurrent_readers_write_once():
    calls = []

    def load_frames(_):
        return FrameCache().load_or_write_frames("key", lambda: calls.append(1) or generate_frames())

    with ThreadPoolExecutor(4) as executor:
        assert [len(frames) for frames in executor.map(load_frames, range(4))] == [5] * 4
    assert calls == [1]


def test_source_that_changes_while_it_is_read_is_not_cached(tmp_path):
    (source := tmp_path / "video").write_text("old")
    loader = FrameLoader(96, source)
    with pytest.raises(UserError, match="changed while"):
        loader.load_frames("key", lambda: source.write_text("newer") and generate_frames())
    source.write_text("old")
    assert loader.find_frames("key") is None


def test_frames_beyond_the_free_space_are_refused(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(UserError, match=r"14 frames take .* set T2DA_CACHE"):
        from_arrays(make_camera_episodes())
