"""Benchmarks. Run each as `python -m benchmarks.PACKAGE.MODULE` from the repository root."""
