"""Small datasets, settings and a text encoder, with which a whole run takes seconds."""

import string

import numpy as np

from t2da.data.dataset import Dataset
from t2da.data.episodes import Episode, Episodes
from t2da.data.tasks import Task
from t2da.features import FeatureMetadata
from t2da.suites import SUITES

POINT_ROBOT = SUITES["point-robot"]
# These copy a value or a size to the host, or a tensor from it.
SYNCHRONIZING_OPS = {"aten::_local_scalar_dense", "aten::nonzero", "aten::masked_select", "aten::lift_fresh"}
WORDS = [
    "please",
    "navigate",
    "to",
    "the",
    "goal",
    "position",
    "of",
    "go",
    "move",
    "left",
    "right",
    "up",
    "down",
    "and",
    "hold",
    "at",
    "me",
    "make",
    "a",
]

# Enough for an agent that follows the paper's instructions on Point-Robot, in a few seconds.
QUICK_SETTINGS = {
    "world": {"steps": 20, "width": 16, "layers": 1, "decoder_width": 16, "batch": 8},
    "language": {"steps": 120, "suite_captions": 0, "bfloat16": False, "learning_rate": 1e-2},
    "rank": {"steps": 100},
    "improve": {"model_steps": 2000, "actor_steps": 80, "width": 64, "horizon": 8, "imagined_steps": 20_000}
    | {"policy_fraction": 1.0},
    "policy": {"steps": 300, "width": 32, "layers": 1, "learning_rate": 1e-2},
    "evaluation": {"episodes": 1, "fresh": 8, "rephrased": 2, "watched": 2},
}
# Every stage runs, and nothing is learned.
SMOKE_SETTINGS = {
    "world": {"steps": 3, "width": 8, "layers": 1, "decoder_width": 8, "batch": 4},
    "language": {"steps": 3, "suite_captions": 20, "bfloat16": False},
    "rank": {"steps": 3},
    "improve": {"model_steps": 4, "actor_steps": 2, "width": 8, "imagined_steps": 200},
    "policy": {"steps": 3, "width": 8, "layers": 1},
    "evaluation": {"episodes": 1, "fresh": 0, "watched": 0},
}


def merge_settings(settings, **stages):
    return {stage: settings.get(stage, {}) | stages.get(stage, {}) for stage in settings | stages}


def write_tiny_bert(directory):
    """A random two-layer BERT whose vocabulary is WORDS and single characters."""
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    letters = string.ascii_lowercase + string.digits
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *letters, *string.punctuation]
    vocabulary = {token: i for i, token in enumerate(dict.fromkeys(tokens + [f"##{c}" for c in letters]))}
    config = BertConfig(
        vocab_size=len(vocabulary),
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        initializer_range=0.1,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        BertModel(config).save_pretrained(directory)
    BertTokenizer(vocab=vocabulary).save_pretrained(directory)
    return directory


def write_tiny_backbone(directory, model_type):
    """A random DINOv2 or ResNet."""
    import torch
    from transformers import AutoConfig, AutoModel

    sizes = {
        "dinov2": {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 7},
        "resnet": {"embedding_size": 4, "hidden_sizes": [8] * 4, "depths": [1] * 4},
    }
    with torch.random.fork_rng():
        torch.manual_seed(0)
        AutoModel.from_config(AutoConfig.for_model(model_type, **sizes[model_type])).save_pretrained(
            directory
        )
    return directory


def make_point_robot_dataset(tasks=20, episodes=20, seed=0, splits=("train",)):
    """Scripted episodes of increasing skill for the tasks in `splits`. The task table has every split."""
    rng = np.random.default_rng(seed)
    table = [
        task
        for split in ("train", "validation", "test")
        for task in POINT_ROBOT.sample_tasks(split, split, tasks if split == "train" else 5)
    ]
    logged = []
    for index, task in enumerate(table):
        goal = np.array(POINT_ROBOT.evaluation_spec.get_goal_position(task.params))
        for skill in np.linspace(0, 0.7, episodes) if task.split in splits else ():
            path, actions = [np.zeros(2)], []
            for _ in range(20):
                direct = np.clip(10 * (goal - path[-1]), -1, 1)
                actions.append(np.clip(skill * direct + rng.normal(0, 0.6, 2), -1, 1))
                path.append(path[-1] + 0.1 * actions[-1])
            rewards = -np.linalg.norm(np.array(path[1:]) - goal, axis=1)
            logged.append(Episode(np.array(path), np.array(actions), rewards, False, index))
    return Dataset(
        tuple(table), Episodes.concatenate_episodes(logged), FeatureMetadata(("x", "y"), ("dx", "dy"), 0.1)
    )


def make_random_dataset(lengths, tasks=None, observations=2, actions=1, seed=0, rewards=True, terminated=()):
    """Random episodes of these lengths.

    `tasks` gives the task of each, and `terminated` the indices of those that terminate.
    """
    rng, tasks = np.random.default_rng(seed), tasks or [0] * len(lengths)
    episodes = [
        Episode(
            rng.normal(size=(steps + 1, observations)),
            rng.uniform(-1, 1, (steps, actions)),
            rng.normal(size=steps) if rewards else None,
            index in terminated,
            task,
        )
        for index, (steps, task) in enumerate(zip(lengths, tasks, strict=True))
    ]
    table = tuple(Task(f"task_{i}", "train", (f"go to {i}",)) for i in range(max(tasks) + 1))
    return Dataset(
        table, Episodes.concatenate_episodes(episodes), FeatureMetadata.from_sizes(observations, actions)
    )


def make_buffer(dataset):
    from t2da.data.processors import Normalizer
    from t2da.data.trajectory_buffer import TrajectoryBuffer

    return TrajectoryBuffer(dataset.episodes, Normalizer.from_dataset(dataset))


def read_agent_files(run):
    """The agent's files, byte for byte."""
    return {file.name: file.read_bytes() for file in (run / "agent").iterdir()}
