"""docs/lerobot.md as it is printed, with openpi's own client, on a generated recording."""

import json
import shlex
import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from data.samples import save_parquet, save_text
from manual import find_code_block, run_commands, run_python, start_server
from support import SMOKE_SETTINGS, merge_settings

import t2da
from t2da.runtime import load_export

pytestmark = pytest.mark.slow

CAMERA, JOINTS, FPS = "observation.images.top", ["pan.pos", "lift.pos"], 100
TASKS, EPISODE_STEPS = ["pick up the red cube", "pick up the blue cube"], 48
VIDEO_PATH = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
# It has the methods of LeRobot's `Robot` that the page uses. Its frames and joints follow a script.
ROBOT_MODULE = """
import json
import numpy as np

class Robot:
    step = 0

    def get_observation(self):
        rng = np.random.default_rng(self.step)
        frame = rng.integers(1, 256, (48, 64, 3), np.uint8)
        return {"pan.pos": rng.normal(), "lift.pos": rng.normal(), "top": frame}

    def send_action(self, action):
        self.step += 1
        print(json.dumps(action))

robot = Robot()
"""
# As openpi's LIBERO and ALOHA examples send it: padded to a square, under their keys.
OPENPI_EXAMPLES = """
import json, sys
import numpy as np
from openpi_client import image_tools, websocket_client_policy

port, token = sys.argv[1:]
client = websocket_client_policy.WebsocketClientPolicy("localhost", int(port), api_key=token)
frame = image_tools.resize_with_pad(np.full((480, 640, 3), (200, 30, 90), np.uint8), 224, 224)
for request in (
    {"observation/image": frame, "observation/state": np.zeros(2), "prompt": "pick up the red cube"},
    {"images": {"cam_high": frame.transpose(2, 0, 1), "cam_low": frame}, "state": np.zeros(2, np.float32)},
    {"images": {"cam_low": frame}, "state": np.zeros(2)},
):
    try:
        print(json.dumps(client.infer(request)["actions"].tolist()))
    except RuntimeError as error:
        print(json.dumps(str(error)))
"""


def save_recording(directory):
    """A LeRobot v2.1 dataset with one episode for each task."""
    rng, vector = np.random.default_rng(0), {"dtype": "float32", "shape": [2], "names": JOINTS}
    features = {
        CAMERA: {"dtype": "video", "shape": [48, 64, 3]},
        "observation.state": vector,
        "action": vector,
    }
    info = {"codebase_version": "v2.1", "fps": FPS, "chunks_size": 1000, "video_path": VIDEO_PATH}
    for name in ("meta", "data/chunk-000", f"videos/chunk-000/{CAMERA}"):
        (directory / name).mkdir(parents=True)
    save_text(directory / "meta/info.json", json.dumps(info | {"features": features}))
    tasks = [json.dumps({"task_index": index, "task": task}) for index, task in enumerate(TASKS)]
    save_text(directory / "meta/tasks.jsonl", "\n".join(tasks))
    for episode in range(len(TASKS)):
        joints = rng.normal(0, 0.1, (EPISODE_STEPS + 1, 2)).cumsum(0).tolist()
        rows = [
            {"observation.state": joints[step], "action": joints[step + 1], "task_index": episode}
            | {"episode_index": episode, "frame_index": step, "timestamp": step / FPS}
            for step in range(EPISODE_STEPS)
        ]
        save_parquet(directory / f"data/chunk-000/episode_{episode:06d}.parquet", rows)
        video = directory / VIDEO_PATH.format(episode_chunk=0, video_key=CAMERA, episode_index=episode)
        with av.open(video, "w") as container:
            stream = container.add_stream("libx264", FPS)
            stream.cctx.height, stream.cctx.width = 48, 64
            for step in range(EPISODE_STEPS):
                frame = av.VideoFrame.from_ndarray(rng.integers(0, 256, (48, 64, 3), np.uint8))
                frame.pts, frame.time_base = step, Fraction(1, FPS)
                container.mux(stream.encode(frame))
            container.mux(stream.encode())


@pytest.fixture(scope="module")
def directory(tmp_path_factory, tiny_bert):
    """The page's run, with small budgets, and its client's packages beside the robot's module."""
    directory = tmp_path_factory.mktemp("lerobot")
    save_recording(directory / "recording")
    settings = merge_settings(SMOKE_SETTINGS, language={"refusal": False}, policy={"warmup": 0})
    options = [f"--set={stage}.{key}={value}" for stage in settings for key, value in settings[stage].items()]
    commands = find_code_block("lerobot.md", "t2da train").strip()
    run_commands(directory, f"{commands} {shlex.join([*options, f'--text-encoder={tiny_bert}'])}")
    for command in find_code_block("lerobot.md", "pip install").splitlines():
        subprocess.run(
            [sys.executable, "-m", *command.split(), "-q", "--target", directory / "robot"], check=True
        )
    (directory / "robot/my_robot.py").write_text(ROBOT_MODULE)
    return directory


@pytest.fixture(autouse=True)
def disable_proxies(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


def test_control_loop_and_export_give_the_local_actors_actions(directory):
    with start_server(directory, find_code_block("lerobot.md", "t2da serve")) as port:
        script = find_code_block("lerobot.md", "ActionChunkBroker").replace("8000", str(port))
        output = run_python(directory / "robot", "-c", script)
    actual = [[action[joint] for joint in JOINTS] for action in map(json.loads, output.splitlines())]
    run_commands(directory, find_code_block("lerobot.md", "t2da export"))
    agent, namespace = t2da.load(directory / "runs/arm"), {}
    exec(ROBOT_MODULE, namespace)
    robot = namespace["robot"]
    for actor in (agent.instruct(TASKS[0]), load_export(directory / "exported").instruct(TASKS[0])):
        for step, action in enumerate(actual):
            robot.step = step
            np.testing.assert_allclose(action, actor.act(robot.get_observation()), atol=1e-5)
    assert len(actual) == 200 and agent.replan_interval > 1 and np.std(actual, axis=0).min() > 1e-3
    assert (directory / "frames.png").exists()


def test_requests_of_openpis_examples_are_answered(directory):
    token = "a-token-for-the-tests"
    options = f"--token {token} --rename images/cam_high={CAMERA} --default-prompt '{TASKS[0]}'"
    with start_server(directory, f"t2da serve runs/arm {options}") as port:
        output = run_python(directory / "robot", "-c", OPENPI_EXAMPLES, str(port), token)
    libero, aloha, error = map(json.loads, output.splitlines())
    observation = {CAMERA: np.full((480, 640, 3), (200, 30, 90), np.uint8), "state": [0, 0]}
    expected = t2da.load(directory / "runs/arm").instruct(TASKS[0]).predict_chunk(observation)
    np.testing.assert_allclose([libero, aloha], [expected] * 2, atol=1e-6)
    assert f"lacks the camera {CAMERA!r}" in error
