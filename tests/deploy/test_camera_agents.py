"""Serving an agent with a camera, a state, a history and action chunks."""

from base64 import b64encode
from io import BytesIO

import numpy as np
import pytest
from deploy.conftest import run_server
from deploy.websocket_client import ServerError
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from playwright.sync_api import expect
from support import SMOKE_SETTINGS, merge_settings

import t2da
from t2da.runtime.images import compute_frame_size
from t2da.serve import Limits
from t2da.serve.frames import remove_padding

CAMERA, PROMPT, CHUNK_SIZE = "observation.images.top", "push the cube", 4
FRAME = np.random.default_rng(0).integers(1, 256, (48, 64, 3), np.uint8)
STATE = [0.25, -0.5]


def encode_file(frame, file_format="PNG"):
    Image.fromarray(frame).save(file := BytesIO(), file_format)
    return file.getvalue()


def encode_base64(frame, file_format="PNG"):
    return b64encode(encode_file(frame, file_format)).decode()


def pad_frame(frame, height, width):
    rows, columns = height - frame.shape[0], width - frame.shape[1]
    return np.pad(frame, [(rows // 2, rows - rows // 2), (columns // 2, columns - columns // 2), (0, 0)])


@pytest.fixture(scope="module")
def camera_run(tmp_path_factory, tiny_bert):
    rng, run = np.random.default_rng(0), tmp_path_factory.mktemp("camera")
    episodes = [
        {
            "observations": {
                CAMERA: rng.integers(0, 256, (7, 12, 16, 3), np.uint8),
                "observation.state": rng.normal(size=(7, 2)),
            },
            "actions": rng.normal(size=(6, 3)),
            "instruction": instruction,
        }
        for instruction in (PROMPT, "lift the cube")
    ]
    policy = {"batch": 4, "chunk": CHUNK_SIZE, "context": 2, "image_width": 8, "warmup": 0}
    language = {"refusal": False, "rewordings": False}
    overrides = merge_settings(SMOKE_SETTINGS, policy=policy, language=language, evaluation={"report": False})
    t2da.train(t2da.from_arrays(episodes), run, text_encoder=tiny_bert, settings=overrides)
    return run


@pytest.fixture(scope="module")
def camera_client(camera_run):
    with run_server(camera_run, limits=Limits(frame_pixels=100 * 100)) as client:
        yield client


@pytest.fixture(scope="module")
def predict_chunk(camera_run):
    agent = t2da.load(camera_run)
    return lambda frame=FRAME: agent.instruct(PROMPT).predict_chunk({CAMERA: frame, "state": STATE})


def post_frame(client, frame):
    episode = client.post("/episodes", json={"instruction": PROMPT}).json()["episode"]
    return client.post(f"/episodes/{episode}/act", json={"observation": {CAMERA: frame, "state": STATE}})


@pytest.mark.parametrize(
    "fields",
    [
        {CAMERA: FRAME, "observation.state": np.float32(STATE)},
        {"observation/image": FRAME, "observation/state": np.float64(STATE)},
        {"images": {"top": FRAME.transpose(2, 0, 1), "wrist": FRAME[::-1]}, "state": STATE},
        {"top": pad_frame(FRAME, 64, 64), "state": STATE},
        {"top": pad_frame(FRAME, 64, 64).transpose(2, 0, 1), "state": STATE},
        {"top": encode_file(FRAME), "state": STATE},
    ],
    ids=["lerobot", "libero", "aloha", "padded", "padded-channel-first", "png"],
)
def test_client_conventions_give_the_same_chunk(connect, camera_client, predict_chunk, fields):
    actions = connect(camera_client).infer_actions(fields | {"prompt": PROMPT})
    np.testing.assert_array_equal(actions, predict_chunk(), strict=True)


def test_chunk_does_not_depend_on_earlier_requests(connect, camera_client, predict_chunk):
    """The client executes an unknown number of steps between them, so they are no valid history."""
    policy, frames = connect(camera_client), [FRAME, FRAME // 2, FRAME]
    assert (policy.metadata["action_horizon"], policy.metadata["cameras"]) == (CHUNK_SIZE, {CAMERA: [12, 16]})
    chunks = [policy.infer_actions({"top": frame, "state": STATE, "prompt": PROMPT}) for frame in frames]
    np.testing.assert_array_equal(chunks, [predict_chunk(frame) for frame in frames])
    assert chunks[0].shape == (CHUNK_SIZE, 3) and not np.array_equal(*chunks[:2])


@pytest.mark.parametrize("frames", [{"wrist": FRAME}, {"image": FRAME, "wrist_image": FRAME}, {}])
def test_other_camera_is_never_substituted(connect, camera_client, frames):
    with pytest.raises(ServerError, match=f"lacks the camera.*--rename KEY={CAMERA}"):
        connect(camera_client).infer_actions(frames | {"state": STATE, "prompt": PROMPT})


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(200, 1300), st.integers(200, 1300), st.sampled_from([64, 96]), st.integers(128, 256))
def test_padding_is_removed_to_within_a_trained_pixel(height, width, image_size, side):
    trained_size, ratio = compute_frame_size((height, width), image_size), max(height, width) / side
    content = np.ones((int(height / ratio), int(width / ratio), 3), np.uint8)
    cropped = remove_padding(pad_frame(content, side, side), trained_size)
    assert abs(np.subtract(cropped.shape, content.shape)).max() <= side / image_size + 5
    assert remove_padding(content, trained_size).shape == content.shape
    assert remove_padding(np.ones((side, side, 3), np.uint8), trained_size).shape == (side, side, 3)


def test_http_takes_files_and_arrays(camera_client, predict_chunk):
    png = encode_base64(FRAME)
    for frame in (png, f"data:image/png;base64,{png}", FRAME.tolist()):
        assert post_frame(camera_client, frame).json()["action"] == predict_chunk()[0].tolist()
    expected = predict_chunk(np.asarray(Image.open(BytesIO(encode_file(FRAME, "JPEG")))))[0]
    assert post_frame(camera_client, encode_base64(FRAME, "JPEG")).json()["action"] == expected.tolist()
    assert camera_client.get("/agent").json()["limits"]["request_bytes"] > 1920 * 1080 * 3


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        ("é", "not a complete PNG or JPEG"),
        (encode_base64(FRAME)[:400], "not a complete PNG or JPEG"),
        (encode_base64(FRAME, "BMP"), "not a complete PNG or JPEG"),
        (encode_base64(np.zeros((101, 100), np.uint8)), "100 x 101 pixels; frame_pixels is 10,000"),
        (encode_base64(np.zeros((8, 8), np.uint16)), "pixel format I;16"),
        ((FRAME / 255).tolist(), "dtype float64"),
        ((FRAME + np.int64(255)).tolist(), "expected 0 to 255"),
        ([[[1, 2, 3]], [[1, 2]]], "must be an array of numbers"),
        ([1, 2, 3], "has shape (3,)"),
        (None, "must be an array of numbers"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_invalid_frame_names_cause(camera_client, frame, cause):
    response = post_frame(camera_client, frame)
    assert response.status_code == 422 and cause in response.json()["detail"]


def test_playground_plots_the_chunk_for_an_uploaded_frame(visit, camera_client, predict_chunk):
    page = visit(camera_client, reduced_motion="reduce")
    expect(page.locator("#about")).to_contain_text(f"It observes the camera {CAMERA}")
    page.get_by_role("button", name=PROMPT).click()
    expect(page.locator("#problem")).to_contain_text("Choose a frame")
    file = {"name": "frame.png", "mimeType": "image/png", "buffer": encode_file(FRAME)}
    page.get_by_label(CAMERA).set_input_files(file)
    expect(page.locator("#cameras img")).to_be_visible()
    page.locator("#state").fill(str(STATE))
    page.get_by_role("button", name=PROMPT).click()
    expect(page.locator("#clock")).to_have_text(f"step {CHUNK_SIZE} of {CHUNK_SIZE}")
    actual = [float(text.replace("−", "-")) for text in page.locator("#stage b").all_text_contents()]
    assert actual == pytest.approx(predict_chunk()[-1], rel=0.01)
