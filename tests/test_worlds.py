"""The benchmark worlds are solvable, and success depends on the verb, the object and the number."""

import numpy as np
import pytest

from benchmarks.worlds import WORLDS
from benchmarks.worlds.world import SPLITS, create_operator, run_episode, sample_episodes


@pytest.mark.parametrize("name", WORLDS)
@pytest.mark.parametrize("wrong_field", [None, "verb", "object_index", "number"])
def test_operator_succeeds_only_with_the_correct_task(name, wrong_field):
    world_type, rng, successes = WORLDS[name], np.random.default_rng(0), []
    for split in SPLITS:
        for world, _ in sample_episodes(world_type, split, 10, rng):
            task = world.task
            wrong_values = {
                "verb": rng.choice([verb for verb in world_type.TEMPLATES if verb != task.verb]),
                "object_index": (task.object_index + rng.integers(1, 3)) % len(world_type.OBJECTS),
                "number": rng.uniform(*world_type.NUMBER_RANGE),
            }
            if wrong_field:
                task = task._replace(**{wrong_field: wrong_values[wrong_field]})
            run_episode(world, create_operator(world_type, task, rng))
            successes.append(world.is_successful())
    assert np.mean(successes) <= 0.15 if wrong_field else np.mean(successes) >= 0.95
