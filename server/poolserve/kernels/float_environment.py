"""Runs a CPU kernel in the default floating-point mode, and reads the exception flags it raised.

A caller may have set flush-to-zero or a rounding mode, and worker threads do not share that state.
The flags are sticky, so they detect a NaN or a range error at no cost inside the kernel's loops.
"""

import contextlib
import sys
from collections.abc import Iterator

from .abi import STATUS_NAN_DETECTED, STATUS_RANGE_ERROR
from .context import CodegenContext
from .ir import (
    F64,
    I32,
    I64,
    Value,
    allocate_stack_array,
    as_value,
    call_intrinsic,
    call_void_intrinsic,
    emit,
    if_then,
    maximum,
)


class _X86Environment:
    INVALID, OVERFLOW, UNDERFLOW = 0x01, 0x08, 0x10
    # Every exception is masked. The inexact flag is set, as it nearly always is in the caller,
    # since a load that changes the register is slower than one that does not.
    DEFAULT_MXCSR = 0x1FA0

    def __init__(self) -> None:
        self._slot = allocate_stack_array(I32, 1)
        self._saved = self.read_flags()
        self._write(as_value(self.DEFAULT_MXCSR, I32))

    def read_flags(self) -> Value:
        call_void_intrinsic("x86.sse.stmxcsr", ("ptr", self._slot.name))
        return self._slot.load_volatile(0)  # Otherwise LLVM removes a second read as redundant.

    def restore(self) -> None:
        self._write(self._saved)

    def _write(self, mxcsr: Value) -> None:
        self._slot.store(0, mxcsr)
        call_void_intrinsic("x86.sse.ldmxcsr", ("ptr", self._slot.name))


class _ArmEnvironment:
    INVALID, OVERFLOW, UNDERFLOW = 0x01, 0x04, 0x08

    def __init__(self) -> None:
        self._saved = {
            name: call_intrinsic(f"aarch64.get.{name}", I64) for name in ("fpcr", "fpsr")
        }
        for name in self._saved:
            call_void_intrinsic(f"aarch64.set.{name}", ("i64", "0"))

    def read_flags(self) -> Value:
        return call_intrinsic("aarch64.get.fpsr", I64)

    def restore(self) -> None:
        for name, value in self._saved.items():
            call_void_intrinsic(f"aarch64.set.{name}", ("i64", value.name))


@contextlib.contextmanager
def use_default_float_environment(context: CodegenContext) -> Iterator[None]:
    """Run the block in the default mode, and report the exceptions that the kernel detects."""
    environment = _X86Environment() if context.target.is_x86 else _ArmEnvironment()
    yield
    compute = context.compute
    if compute.assume_no_nan or compute.detects_range_errors:
        flags, probe = environment.read_flags(), allocate_stack_array(F64, 1)
        if compute.assume_no_nan:
            status, probed_flag, mask = (
                STATUS_NAN_DETECTED,
                environment.INVALID,
                environment.INVALID,
            )
            probe.store(0, context.load_scalar_param("nan", F64))
            result = maximum(probe.load_volatile(0), probe.load_volatile(0))
        else:
            status, probed_flag = STATUS_RANGE_ERROR, environment.OVERFLOW
            mask = probed_flag | environment.UNDERFLOW * (compute.power != 1 or compute.root != 1)
            probe.store(0, as_value(sys.float_info.max, F64))
            result = probe.load_volatile(0) * probe.load_volatile(0)
        # Some emulators never set a flag. If the probe raises none, the worst case is assumed.
        emit(f"store volatile {result.typed_name}, ptr {probe.name}")
        with if_then(((flags & mask) > 0) | (environment.read_flags() & probed_flag).equals(0)):
            context.abi.report_status(status)
    environment.restore()
