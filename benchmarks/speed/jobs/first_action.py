"""Time each call up to the first action, in a process that has imported nothing. Then time `interpret`."""

from functools import partial
from itertools import pairwise
from pkgutil import resolve_name

from benchmarks.speed.jobs import clock, time_action

INTERPRET_COUNT = 30
SHORT_INSTRUCTION, UNRELATED_INSTRUCTION = "Go to (0.3, -0.4)", "Make me a cup of coffee"


def time_first_action(loader: str, path: str, instruction: str) -> dict[str, float]:
    """`loader` is "module:function"."""
    times = {"": clock()}
    load = resolve_name(loader)
    times["Imports"] = clock()
    agent = load(path)
    times["Loading"] = clock()
    actor = agent.instruct(instruction, force=True)
    times["The first `instruct`"] = clock()
    actor.act([0.0, 0.0])
    times["The first `act`"] = clock()
    return {name: times[name] - times[before] for before, name in pairwise(times)}


def time_interpret(loader: str, path: str, instruction: str) -> dict[str, float]:
    interpret = partial(resolve_name(loader)(path).interpret, force=True)
    return {
        f'`interpret("{text}")`': time_action(partial(interpret, text), lambda: None, 1, INTERPRET_COUNT)
        for text in (SHORT_INSTRUCTION, instruction, UNRELATED_INSTRUCTION)
    }
