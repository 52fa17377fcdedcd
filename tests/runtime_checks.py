"""Compare an exported agent with the PyTorch agent that it was exported from."""

from random import Random

import numpy as np

INSTRUCTIONS = [
    "",
    "\x01 \u200b",
    "make me a coffee",
    "go to (0.3, -0.4)",
    "go to 0,35",
    "move 40 cm left and 0.7 m up, thank you",
    "do not go to the goal position of (0.1, 0.2)",
    "please navigate to the goal position of 0.5",
    "navigate to 1, 2, 3, 4, 5",
    "请移动到 0.3 和 -0.4",
]


def assert_same_interpretations(runtime, agent):
    """On `INSTRUCTIONS`, training instructions, and copies of both with their words shuffled."""
    rng, texts = Random(0), [*INSTRUCTIONS, *agent.metadata.instructions[:5]]
    texts += [" ".join(rng.sample(text.split(), len(text.split()))) for text in texts]
    actual, expected = (each.instruction_processor.interpret(texts) for each in (runtime, agent))
    assert actual == expected
    for first, second in zip(actual, expected, strict=True):
        np.testing.assert_allclose(first.embedding, second.embedding, atol=1e-3)


def assert_same_actions(runtime, agent):
    """On a batch of two tasks, over two episodes."""
    assert runtime.spec == agent.spec
    tasks, rng = agent.instruction_processor.task_embeddings[[0, -1]].numpy(), np.random.default_rng(0)
    actors = runtime.create_actor(tasks.tolist(), 3), agent.create_actor(tasks, 3)
    for step in range(12):
        observation = {name: rng.uniform(-1, 1, 2) for name in agent.spec.observation_names}
        observation |= {key: rng.integers(0, 256, (2, 6, 9, 3), np.uint8) for key in agent.spec.image_shapes}
        reward = rng.normal(size=2)
        np.testing.assert_allclose(*(actor.act(observation, reward) for actor in actors), atol=1e-4)
        np.testing.assert_array_equal(*(actor.outside for actor in actors))
        for actor in actors if step == 6 else ():
            actor.finish(observation, reward)
            actor.reset()
