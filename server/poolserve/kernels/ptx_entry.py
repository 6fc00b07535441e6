"""The entry point of a GPU kernel, and the NVVM intrinsics behind its thread operations."""

from collections.abc import Callable, Iterator

from .abi import ARGUMENT_WORDS, BUFFER_COUNT, GPU_CALL_WORDS
from .context import Merge, State
from .ir import (
    I32,
    I64,
    U32,
    Int,
    Pointer,
    Type,
    Value,
    as_value,
    call_intrinsic,
    call_void_intrinsic,
    declare_global,
    emit_instruction,
    if_then,
)
from .schedules.gpu import emit_gpu_schedule
from .spec import (
    GPU_ACCESS_BYTES,
    MAX_BLOCK_THREADS,
    SHAPE_PARAM_NAMES,
    WARP_THREADS,
    KernelSpec,
)

_GLOBAL_POINTER, _SHARED_POINTER = "ptr addrspace(1)", "ptr addrspace(3)"
_ARGUMENTS, _CALL = f"[{ARGUMENT_WORDS} x i64] %arguments", f"[{GPU_CALL_WORDS} x i64] %call"


def emit_ptx_kernel(kernel: KernelSpec) -> str:
    """Emit the body of `kernel` into the current function, and return its signature."""
    emit_gpu_schedule(kernel, PtxAbi(kernel))
    # Without a minimum block count, ptxas spills a few registers to fit one more block. With
    # run-time strides, each load of a tile needs address registers of its own.
    has_constant_strides = kernel.constants[SHAPE_PARAM_NAMES.index("block_threads")] is not None
    limits = f'"nvvm.maxntid"="{MAX_BLOCK_THREADS}" "nvvm.minctasm"="{1 + has_constant_strides}"'
    return f"ptx_kernel void @{kernel.name}({_ARGUMENTS}, {_CALL}) {limits}"


class PtxAbi:
    """The `GpuLaunch` of a real GPU."""

    def __init__(self, kernel: KernelSpec) -> None:
        self._has_async_copy = kernel.target.cpu != "sm_75"
        index_type = Type("s", kernel.index_bits)
        self.batch_size = _extract_word(_CALL, 0)
        self.block_index = call_intrinsic("nvvm.read.ptx.sreg.ctaid.x", I32).cast(index_type)
        self._thread_index = call_intrinsic("nvvm.read.ptx.sreg.tid.x", I32).cast(index_type)

    def load_argument(self, word: int) -> Value:
        return _extract_word(_ARGUMENTS, word)

    def get_buffer(self, slot: int, type: Type) -> Pointer:
        return Pointer.from_address(_extract_word(_CALL, 1 + slot), type, _GLOBAL_POINTER)

    def report_status(self, status: int) -> None:
        """Write the status word. A CUDA graph has none, so there the kernel traps."""
        with if_then(_extract_word(_CALL, 1 + BUFFER_COUNT).equals(0)):
            call_void_intrinsic("trap")
        self.get_buffer(BUFFER_COUNT, I64)._replace(is_aligned=True).store(0, as_value(status, I64))

    def parallel_for(self, count: Int) -> Iterator[Int]:
        block_threads = call_intrinsic("nvvm.read.ptx.sreg.ntid.x", I32).cast(self.block_index.type)
        index = self.block_index * block_threads + self._thread_index
        with if_then(index < count):
            yield index

    def iterate_threads(self, block_threads: Int) -> Iterator[Int]:
        yield self._thread_index

    def reduce_in_groups(
        self, block_threads: Int, group_size: int, reduce: Callable[[Int], State], merge: Merge
    ) -> Iterator[tuple[Int, State]]:
        state, distance = reduce(self._thread_index), group_size
        while (distance := distance // 2) > 0:
            state = merge(state, tuple(_shuffle_down(value, distance) for value in state))
        with if_then((self._thread_index % group_size).equals(0)):
            yield self._thread_index // group_size, state

    def get_shared_memory(self, byte_offset: Int, type: Type) -> Pointer:
        declare_global(f"@shared = external addrspace(3) global [0 x i8], align {GPU_ACCESS_BYTES}")
        start = Pointer("@shared", Type("u", 8), _SHARED_POINTER, is_aligned=True)
        return start.add_offset(byte_offset)._replace(type=type)

    def copy_vector(self, target: Pointer, source: Pointer) -> None:
        if self._has_async_copy and target.pointer_type == _SHARED_POINTER:
            pointers = (_SHARED_POINTER, target.name), (_GLOBAL_POINTER, source.name)
            call_void_intrinsic(f"nvvm.cp.async.cg.shared.global.{GPU_ACCESS_BYTES}", *pointers)
        else:
            target, source = (m._replace(type=U32, is_aligned=True) for m in (target, source))
            target.store(0, source.load(0, GPU_ACCESS_BYTES // U32.byte_size))

    def synchronize_block(self) -> None:
        if self._has_async_copy:
            call_void_intrinsic("nvvm.cp.async.wait.all")
        call_void_intrinsic("nvvm.barrier.cta.sync.aligned.all", ("i32", "0"))


def _extract_word(parameter: str, index: int) -> Value:
    return Value(emit_instruction(f"extractvalue {parameter}, {index}"), I64)


def _shuffle_down(value: Value, distance: int) -> Value:
    """Return `value` from the thread `distance` lanes further on, moved 32 bits at a time."""
    word_type = Type("u", value.type.bits)
    bits, result = value.bitcast(word_type), as_value(0, word_type)
    for shift in range(0, value.type.bits, 32):
        operands = -1, bits >> shift, distance, WARP_THREADS - 1  # -1 selects the whole warp.
        word = call_intrinsic(
            "nvvm.shfl.sync.down.i32", I32, *(as_value(each, I32) for each in operands)
        )
        result = result | word.cast(U32).cast(word_type) << shift
    return result.bitcast(value.type)
