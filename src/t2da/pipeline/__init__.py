"""The stages in order, source resolution and the run directory."""
