"""Instruction parsing, refusal and slot filling, in NumPy. A subclass of `BaseEncoder` runs the networks."""

MAX_INSTRUCTION_CHARACTERS = 1000
