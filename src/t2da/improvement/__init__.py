"""Offline improvement: an actor optimized in a learned dynamics model, where the data supports one."""
