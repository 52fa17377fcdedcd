"""Simulated worlds whose model-written instructions combine a verb, an object and a number."""

from benchmarks.worlds.boat import Boat
from benchmarks.worlds.tanks import Tanks
from benchmarks.worlds.world import World

WORLDS: dict[str, type[World]] = {"boat": Boat, "tanks": Tanks}
