"""The parameters of the GPU heuristics. `benchmarks/gpu/sweep.py` times other values."""

from typing import NamedTuple


class GpuTuning(NamedTuple):
    use_staging: bool | None = None  # None stages only where direct accesses would be narrow.
    shared_bytes: int = 24 << 10  # The most shared memory for one block.
    staged_thread_bytes: int = 192  # The most input and output per thread, with staging.
    direct_thread_bytes: int = 256  # The same without.
    block_threads: int = 256  # Without staging. With it, the block's tile decides.
    channel_group_bytes: int = 256  # The channels that adjacent threads take from one pixel.
    max_state_registers: int = 96  # A thread has 128, and needs some for addresses.
    max_loads: int = 400  # Per thread tile. It bounds the code size and the compile time.
