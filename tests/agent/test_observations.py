import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from t2da import Actor, UserError
from t2da.runtime.backend import BackendSpec
from t2da.runtime.images import resize_frame

TOP, WRIST, SHAPE = "observation.images.top", "observation.images.wrist", (8, 12)
JOINTS = ("shoulder.pos", "elbow.pos")
FRAME = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)


class RecordingBackend:
    def __init__(self, names, cameras):
        shapes = dict.fromkeys(cameras, SHAPE)
        self.spec = BackendSpec(names, ("u",), 1, 1, 0, False, False, False, image_shapes=shapes)

    def run_step(self, memory, task, observation, last_action, reward, noise, *frames):
        self.vector, self.frames = observation, frames
        return [task, memory, np.zeros(len(task), bool)]


def run_step(observation, names=JOINTS, cameras=(TOP,), batch_shape=()):
    backend = RecordingBackend(names, cameras)
    actor = Actor(backend, None, np.zeros((*batch_shape, 1), np.float32), 0)
    actor.act(observation)
    actor.finish(observation)
    return backend


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(5, 40), st.integers(5, 40))
def test_layouts_and_sizes_give_the_resized_frame(height, width):
    frame = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    for value in (frame, frame.transpose(2, 0, 1), frame.tolist(), np.dstack([frame, frame[..., 0]])):
        backend = run_step(value, names=())
        assert backend.vector.shape == (1, 0)
        assert backend.frames[0].dtype == np.uint8
        np.testing.assert_array_equal(backend.frames[0], [resize_frame(frame, SHAPE)])


@pytest.mark.parametrize(
    "observation",
    [
        {TOP: FRAME, WRIST: ~FRAME, "observation.state": [1, 2], "prompt": "go", "depth": None},
        {"observation/images/wrist": ~FRAME, "observation/images/top": FRAME, "observation/state": [1, 2]},
        {"images": {"top": FRAME, "wrist": ~FRAME}, "state": [1, 2]},
        {"top": FRAME, "wrist": ~FRAME, "elbow.pos": 2, "shoulder.pos": 1, "state": "running"},
    ],
)
def test_robot_client_keys_are_matched(observation):
    backend = run_step(observation, cameras=(TOP, WRIST))
    assert backend.vector.tolist() == [[1, 2]]
    np.testing.assert_array_equal(backend.frames, [[resize_frame(each, SHAPE)] for each in (FRAME, ~FRAME)])


def test_state_key_supplies_only_the_features_of_no_other_vector():
    names = (*JOINTS, "observation.velocity_0", "observation.velocity_1")
    backend = run_step({"observation/velocity": [3, 4], "observation.state": [1, 2]}, names, ())
    assert backend.vector.tolist() == [[1, 2, 3, 4]]
    with pytest.raises(UserError, match=r"lacks observation\.velocity_0"):
        run_step({"shoulder.pos": 1, "elbow.pos": 2, "observation.state": [1, 2]}, names, ())
    with pytest.raises(UserError, match=r"lacks elbow\.pos"):
        run_step({"shoulder.pos": 1, "state": 2}, cameras=())


def test_batch_is_an_array_or_a_list_of_frames():
    state = [[1, 2], [3, 4]]
    for frames in (np.stack([FRAME, ~FRAME]), [FRAME, ~FRAME[:10]]):
        backend = run_step({TOP: frames, "state": state}, batch_shape=(2,))
        np.testing.assert_array_equal(backend.frames[0], [resize_frame(frame, SHAPE) for frame in frames])
        assert backend.vector.tolist() == state
    with pytest.raises(UserError, match="expected a batch of 2 frames"):
        run_step({TOP: FRAME, "state": state}, batch_shape=(2,))


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (FRAME, "must be a dict with observation.images.top, shoulder.pos"),
        ({"side": FRAME, "state": [1, 2]}, "lacks the camera 'observation.images.top'. It has side, state"),
        ({"top": FRAME, "images.top": FRAME, "state": [1, 2]}, "all match the camera"),
        ({TOP: FRAME / 255, "state": [1, 2]}, "dtype float64"),
        ({TOP: FRAME.astype(np.uint16), "state": [1, 2]}, "dtype uint16"),
        ({TOP: FRAME.astype(int) + 300, "state": [1, 2]}, "expected 0 to 255"),
        ({TOP: FRAME[:3], "state": [1, 2]}, "channel axis is ambiguous"),
        ({TOP: FRAME[None], "state": [1, 2]}, r"shape \(1, 20, 30, 3\)"),
        ({TOP: None, "state": [1, 2]}, r"shape \(\)"),
        ({TOP: [[1], []], "state": [1, 2]}, "not an array"),
        ({TOP: FRAME, "state": [1, 2, 3]}, "'state' has 3 values"),
        ({TOP: FRAME}, "lacks shoulder.pos"),
    ],
)
def test_invalid_observation_is_an_error(observation, message):
    with pytest.raises(UserError, match=message):
        run_step(observation)
