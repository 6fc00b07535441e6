"""Selects a schedule and its tile sizes for each kernel, on a CPU or a GPU."""
