"""Generates LLVM IR for pooling kernels. It does no I/O, and names no framework.

spec, schedule_config  what a kernel computes, its schedule, and its compile-time sizes
planner, launch        the kernels that a job needs
lowering               from a descriptor to a `ComputeSpec`
heuristics/            selects a schedule and its tile sizes, for a CPU or a GPU
schedules/             the order in which windows are computed
reductions/            the computation over one window, written once for any lane count
abi, cpu_entry, ptx_entry  the parameters and the entry points
ir/                    a typed builder of LLVM IR
"""
