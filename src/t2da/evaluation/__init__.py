"""Batched rollouts in an environment, their metrics, and offline checks."""
