"""Service benchmarks, over loopback."""
