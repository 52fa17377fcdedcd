"""The one training loop: precision, progress, metrics and checkpoints."""
