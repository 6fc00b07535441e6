"""Tensor elements in memory, and the values that kernels compute with.

16-bit floats are float32 in registers. They are converted with integer operations wherever
LLVM would otherwise call a library function that a JIT does not have.
"""

from .ir import (
    BF16,
    F16,
    F32,
    F64,
    I16,
    I32,
    I64,
    U16,
    U32,
    Int,
    Pointer,
    Type,
    Value,
    call_overloaded_intrinsic,
    minimum,
    select,
)
from .spec import Target

PREFETCH_BYTES, CACHE_LINE_BYTES = 4096, 64
STORAGE_TYPES = {
    "float16": U16,
    "bfloat16": U16,
    "float32": F32,
    "float64": F64,
    "int8": Type("s", 8),
    "uint8": Type("u", 8),
    "int16": I16,
    "int32": I32,
    "int64": I64,
}
COMPUTE_TYPES = STORAGE_TYPES | {"float16": F32, "bfloat16": F32}


class TensorBuffer:
    """One tensor's memory. Loads and stores convert between its storage and compute types."""

    def __init__(self, memory: Pointer, dtype: str, target: Target) -> None:
        self.memory, self._dtype, self._target = memory, dtype, target

    def load(self, offset: Int, lanes: int = 1) -> Value:
        return self.decode(self.memory.load(offset, lanes))

    def decode(self, stored: Value) -> Value:
        """Convert from the storage type to the compute type."""
        if self._dtype == "float16":
            return _from_float16(stored, self._target)
        return _from_bfloat16(stored, self._target) if self._dtype == "bfloat16" else stored

    def store(self, offset: Int, value: Value) -> None:
        value = value.cast(COMPUTE_TYPES[self._dtype])
        if self._dtype == "float16":
            value = _to_float16(value, self._target)
        elif self._dtype == "bfloat16":
            value = _to_bfloat16(value, self._target)
        self.memory.store(offset, value)

    def prefetch_ahead(self, offset: Int, lanes: int) -> None:
        """Prefetch the elements that are PREFETCH_BYTES after these."""
        size = self.memory.type.byte_size
        for distance in range(PREFETCH_BYTES, PREFETCH_BYTES + lanes * size, CACHE_LINE_BYTES):
            self.memory.prefetch(offset + distance // size)


def round_to_float16(value: Value, target: Target) -> Value:
    return _from_float16(_to_float16(value, target), target)


def _from_float16(stored: Value, target: Target) -> Value:
    if target.has_float16_conversion:
        value = stored.bitcast(F16).cast(F32)
        # Without the fence, LLVM narrows comparisons to float16, which x86 must widen again.
        return call_overloaded_intrinsic("arithmetic.fence", value) if target.is_x86 else value
    bits = stored.cast(U32)
    shifted = (bits & 0x7FFF) << 13
    finite = (shifted.bitcast(F32) * 2.0**112).bitcast(U32)  # Rebiases, subnormals included.
    magnitude = select(shifted >= 0x7C00 << 13, shifted | 0x7F800000, finite)
    return (magnitude | (bits & 0x8000) << 16).bitcast(F32)


def _to_float16(value: Value, target: Target) -> Value:
    if target.has_float16_conversion:
        return value.cast(F16).bitcast(U16)
    magnitude = abs(value)
    bits = magnitude.bitcast(U32)
    normal = minimum(_round_to_nearest_even(bits - (112 << 23), 13), 0x7C00)
    subnormal = (magnitude + 0.5).bitcast(U32) & 0x7FF  # The addition does the rounding.
    result = select(value.is_nan(), 0x7E00, select(magnitude < 2.0**-14, subnormal, normal))
    return (result | (value.bitcast(U32) >> 16) & 0x8000).cast(U16)


def _from_bfloat16(stored: Value, target: Target) -> Value:
    if (
        target.uses_gpu_schedules and stored.lanes > 1
    ):  # One instruction for each half of a register.
        words = stored.bitcast(U32)
        order = [lane // 2 + lane % 2 * words.lanes for lane in range(stored.lanes)]
        return (words << 16).shuffle(order, words & 0xFFFF0000).bitcast(F32)
    return (stored.cast(U32) << 16).bitcast(F32)


def _to_bfloat16(value: Value, target: Target) -> Value:
    if target.has_packed_16_bit_floats:
        return value.cast(BF16).bitcast(U16)
    return select(value.is_nan(), 0x7FC0, _round_to_nearest_even(value.bitcast(U32), 16)).cast(U16)


def _round_to_nearest_even(bits: Value, count: int) -> Value:
    """Drop the lowest bits, rounding ties to even."""
    return (bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) >> count
