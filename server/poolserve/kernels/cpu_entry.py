"""The entry point of a CPU kernel, which fetches tasks from its control block. See `abi`."""

from collections.abc import Callable, Iterator

from .abi import (
    BUFFER_COUNT,
    FIRST_ROW,
    NEXT_TASK_INDEX,
    ROW_WORDS,
    STATUS,
    STOP_TASK_INDEX,
    TASKS_PER_REQUEST,
)
from .context import CodegenContext, Merge, State
from .float_environment import use_default_float_environment
from .ir import (
    I64,
    Int,
    Pointer,
    Type,
    Value,
    allocate_stack_array,
    as_value,
    emit,
    emit_instruction,
    if_then,
    loop,
    minimum,
)
from .schedules.cpu import emit_cpu_schedule
from .schedules.gpu import emit_gpu_schedule
from .spec import GPU_ACCESS_BYTES, SHAPE_PARAM_NAMES, KernelSpec


def emit_cpu_kernel(kernel: KernelSpec) -> str:
    """Emit the body of `kernel` into the current function, and return its signature."""
    control = Pointer("%control", I64)
    tasks_per_request = control.load(TASKS_PER_REQUEST)
    stop_task_index = control.load(STOP_TASK_INDEX)
    counter = control.add_offset(NEXT_TASK_INDEX).name
    emit("br label %fetch_task\nfetch_task:")
    task_index = Value(emit_instruction(f"atomicrmw add ptr {counter}, i64 1 monotonic"), I64)
    with if_then(task_index < stop_task_index):
        row = control.add_offset(task_index // tasks_per_request * ROW_WORDS + FIRST_ROW)
        task = kernel, row, task_index % tasks_per_request, tasks_per_request
        if kernel.target.uses_gpu_schedules:
            emit_gpu_schedule(kernel, EmulatedGpuAbi(*task))
        else:
            context = CodegenContext(kernel, CpuAbi(*task))
            with use_default_float_environment(context):
                emit_cpu_schedule(context)
        emit("br label %fetch_task\nunreachable_after_fetch:")
    # Without no-builtins, LLVM turns a loop into a call to memset, which the JIT cannot resolve.
    attributes = (
        f'nounwind "no-builtins" "min-legal-vector-width"="{8 * kernel.target.vector_bytes}"'
    )
    return f"void @{kernel.name}(ptr %arguments, ptr %control) {attributes}"


class CpuAbi:
    def __init__(
        self, kernel: KernelSpec, row: Pointer, task_index: Value, task_count: Value
    ) -> None:
        self._index_type = Type("s", kernel.index_bits)
        self._task_index, self._task_count = task_index, task_count
        self._addresses = [row.load(1 + slot) for slot in range(BUFFER_COUNT)]
        self.batch_size = row.load(0)

    def load_argument(self, word: int) -> Value:
        return Pointer("%arguments", I64, read_only=True).load(word)

    def get_buffer(self, slot: int, type: Type) -> Pointer:
        return Pointer.from_address(self._addresses[slot], type)

    def report_status(self, status: int) -> None:
        Pointer("%control", I64).store(STATUS, as_value(status, I64))

    def parallel_for(self, count: Int) -> Iterator[Int]:
        total = as_value(count, I64)
        start, stop = (total * (self._task_index + end) // self._task_count for end in (0, 1))
        return loop(start.cast(self._index_type), stop.cast(self._index_type))


class EmulatedGpuAbi(CpuAbi):
    """Runs a GPU schedule on a CPU. Each task is one block, whose threads run in sequence.

    The word after the row holds the address of the block's shared memory.
    """

    def __init__(
        self, kernel: KernelSpec, row: Pointer, task_index: Value, task_count: Value
    ) -> None:
        super().__init__(kernel, row, task_index, task_count)
        self.block_index = task_index.cast(self._index_type)
        self._shared_address = row.load(ROW_WORDS)

    def parallel_for(self, count: Int) -> Iterator[Int]:
        block_threads = self.load_argument(SHAPE_PARAM_NAMES.index("block_threads")).cast(
            self._index_type
        )
        start = self.block_index * block_threads
        return loop(start, minimum(start + block_threads, count))

    def iterate_threads(self, block_threads: Int) -> Iterator[Int]:
        return loop(0, as_value(block_threads, self._index_type))

    def reduce_in_groups(
        self, block_threads: Int, group_size: int, reduce: Callable[[Int], State], merge: Merge
    ) -> Iterator[tuple[Int, State]]:
        """Merge the partial results in the same order as a warp's shuffles."""
        for group in self.iterate_threads(block_threads // group_size):
            parts: list[Pointer] = []
            for rank in loop(0, group_size):
                state = reduce(group * group_size + rank)
                parts = [allocate_stack_array(value.type, group_size) for value in state]
                for part, value in zip(parts, state, strict=True):
                    part.store(rank, value)
            states = [tuple(part.load(rank) for part in parts) for rank in range(group_size)]
            while (half := len(states) // 2) > 0:
                states = [merge(a, b) for a, b in zip(states[:half], states[half:], strict=True)]
            yield group, states[0]

    def get_shared_memory(self, byte_offset: Int, type: Type) -> Pointer:
        address = self._shared_address + as_value(byte_offset, I64)
        return Pointer.from_address(address, type)._replace(is_aligned=True)

    def copy_vector(self, target: Pointer, source: Pointer) -> None:
        target.store(0, source.load(0, GPU_ACCESS_BYTES // source.type.byte_size))

    def synchronize_block(self) -> None:
        """Emit nothing: each loop over the threads ends before the next one starts."""
