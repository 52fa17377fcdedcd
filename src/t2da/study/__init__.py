"""Grids of runs: study files, executors, tables and figures."""
