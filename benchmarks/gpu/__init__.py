"""GPU benchmarks. All except `instructions` require an NVIDIA GPU."""
