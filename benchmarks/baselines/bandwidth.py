"""A lower bound on a kernel's time: the memory traffic alone."""

import ctypes
import functools

import llvmlite.binding as llvm
import numpy as np

_READ_LOOP_IR = """
define void @read(ptr %start, i64 %size, ptr %sink) {
entry:
  br label %loop
loop:
  %offset = phi i64 [0, %entry], [%next_offset, %loop]
  %accumulator = phi <32 x i32> [zeroinitializer, %entry], [%updated, %loop]
  %address = getelementptr i8, ptr %start, i64 %offset
  %loaded = load <32 x i32>, ptr %address, align 1
  %updated = or <32 x i32> %accumulator, %loaded
  %next_offset = add i64 %offset, 128
  %has_next = icmp ult i64 %next_offset, %size
  br i1 %has_next, label %loop, label %done
done:
  store <32 x i32> %updated, ptr %sink, align 1
  ret void
}
"""


@functools.cache
def _compile_read_loop():
    features = llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_default_triple().create_target_machine(
        llvm.get_host_cpu_name(), features
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(_READ_LOOP_IR), machine)
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
    return signature(engine.get_function_address("read")), engine


def make_bandwidth_baseline(inputs, outputs):
    """Return a single-threaded function that reads `inputs` and fills new arrays like `outputs`."""
    (read, _), sink = _compile_read_loop(), ctypes.create_string_buffer(128)
    spans = [(x.ctypes.data, x.nbytes - 127) for x in inputs]

    def call():
        for start, size in spans:
            read(start, size, sink)
        for y in outputs:
            np.empty(y.nbytes, np.uint8).fill(1)

    return call
