"""The LLVM module of one kernel."""

from .cpu_entry import emit_cpu_kernel
from .ir import Function
from .ptx_entry import emit_ptx_kernel
from .spec import KernelSpec


def emit_module(kernel: KernelSpec) -> str:
    """Return the kernel as LLVM IR text."""
    with Function(kernel.index_bits) as function:
        signature = emit_ptx_kernel(kernel) if kernel.target.is_ptx else emit_cpu_kernel(kernel)
    return f'target triple = "{kernel.target.triple}"\n{function.format_definition(signature)}'
