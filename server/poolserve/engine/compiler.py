"""Compiles a `KernelSpec` with LLVM, to machine code or to PTX."""

import contextlib
import ctypes
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding.newpassmanagers import NewPassManager

from poolserve_client.core import validation

from ..kernels.module import emit_module
from ..kernels.spec import KernelSpec, Target

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
if hasattr(os, "register_at_fork"):
    # Any thread may free a kernel. A child that inherited llvmlite's lock could never compile.
    _lock = llvm.ffi.lib._lock._lock
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )

Function = Callable[..., None]

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
PORTABLE_TARGETS = {
    "x86-64": Target(X86, "x86-64", "", 16),
    "avx2": Target(X86, "x86-64-v3", "+sse4.2,+avx2,+f16c", 32),
    "avx512": Target(X86, "x86-64-v4", "+sse4.2,+avx2,+f16c,+avx512f,+avx512bw", 64),
    "aarch64": Target(ARM, "generic", "+neon", 16),
}
# The driver compiles PTX for any later GPU. sm_80 adds a maximum that propagates NaN,
# bfloat16 and asynchronous copies.
CUDA_TARGETS = {
    capability: Target(
        "nvptx64-nvidia-cuda", f"sm_{capability}", "+ptx70", 16, uses_gpu_schedules=True
    )
    for capability in (75, 80)
}


@functools.cache
def get_host_target() -> Target:
    """Return the target of this CPU, or the older one that POOLSERVE_CPU names."""
    features = llvm.get_host_cpu_features()
    width = 64 if features.get("avx512bw") else 32 if features.get("avx2") else 16
    native = Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features.flatten(), width)
    supported_targets = {"native": native} | {
        name: target._replace(triple=native.triple)
        for name, target in PORTABLE_TARGETS.items()
        if target.is_x86 == native.is_x86 and target.vector_bytes <= width
    }
    return validation.lookup_choice(
        "POOLSERVE_CPU", os.environ.get("POOLSERVE_CPU") or "native", supported_targets
    )


def _create_target_machine(target: Target) -> llvm.TargetMachine:
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, jit=not target.is_ptx
    )


@contextlib.contextmanager
def _optimize_module(
    code: str, target: Target, is_hot: bool
) -> Iterator[tuple[llvm.ModuleRef, llvm.TargetMachine]]:
    """Yield the optimized module. LLVM's objects are freed in order, since another can crash."""
    with (
        llvm.create_context() as context,
        _create_target_machine(target) as machine,
        llvm.parse_assembly(code, context) as module,
        llvm.create_pipeline_tuning_options(speed_level=2) as options,
    ):
        module.data_layout = str(machine.target_data)
        # The IR is already vectorized and unrolled.
        options.loop_vectorization = options.slp_vectorization = False
        options.loop_unrolling = options.loop_interleaving = False
        with llvm.create_pass_builder(machine, options) as builder:
            passes = builder.getModulePassManager() if is_hot else _create_baseline_pipeline()
            passes.run(module, builder)
            NewPassManager._dispose(passes)  # In llvmlite 0.50, `close` does not free it.
            passes.detach()
        yield module, machine


def _create_baseline_pipeline() -> llvm.ModulePassManager:
    """Return passes that take half the time of -O2, for a kernel that a caller is waiting on."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_reassociate_pass()
    passes.add_new_gvn_pass()
    passes.add_simplify_cfg_pass()
    return passes


def compile_to_assembly(kernel: KernelSpec) -> str:
    """Return the kernel as assembly text, which for a GPU is PTX."""
    with _optimize_module(emit_module(kernel), kernel.target, kernel.is_hot) as (module, machine):
        return str(machine.emit_assembly(module))


def compile_to_function(kernel: KernelSpec) -> Function:
    function: Function = jit_load_functions(
        emit_module(kernel), kernel.target, {kernel.name: create_prototype(2)}, kernel.is_hot
    )[0]
    return function


def get_function_address(function: Any) -> int:
    return ctypes.c_size_t.from_buffer(function).value


def create_prototype(pointer_count: int) -> Any:
    """Return the ctypes type of a function that takes only pointers, and has no result."""
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * pointer_count)


def jit_load_functions(
    code: str, target: Target, prototypes: dict[str, Any], is_hot: bool = False
) -> list[Any]:
    """Compile IR text, and return its functions that `prototypes` names, with those ctypes types.

    They release the GIL. The code is freed with the first of them.
    """
    with _optimize_module(code, target, is_hot) as (module, machine):
        object_code = machine.emit_object(module)
    # An engine that compiled the code itself would keep a megabyte of tables.
    with contextlib.ExitStack() as resources:
        empty = llvm.parse_assembly("", resources.enter_context(llvm.create_context()))
        engine = resources.enter_context(
            llvm.create_mcjit_compiler(empty, _create_target_machine(target))
        )
        engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        engine.finalize_object()
        functions = [
            prototype(engine.get_function_address(name)) for name, prototype in prototypes.items()
        ]
        weakref.finalize(functions[0], resources.pop_all().close).atexit = False
    return functions
