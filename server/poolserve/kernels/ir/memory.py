"""Typed pointers, with offsets in elements."""

from typing import NamedTuple

from .function import allocate_stack_slot, declare, emit, emit_instruction
from .values import I64, Int, Type, Value, as_value


class Pointer(NamedTuple):
    name: str
    type: Type
    pointer_type: str = "ptr"
    is_aligned: bool = False  # Whether each access is aligned to its size, as a GPU requires.
    read_only: bool = False

    @classmethod
    def from_address(cls, address: Value, type: Type, pointer_type: str = "ptr") -> "Pointer":
        return cls(
            emit_instruction(f"inttoptr {address.typed_name} to {pointer_type}"), type, pointer_type
        )

    def add_offset(self, offset: Int) -> "Pointer":
        index = offset if isinstance(offset, Value) else as_value(offset, I64)
        base = f"{self.type.format_type()}, {self.pointer_type} {self.name}"
        return self._replace(name=emit_instruction(f"getelementptr {base}, {index.typed_name}"))

    def select(self, condition: Value, other: "Pointer") -> "Pointer":
        """Return this pointer if `condition` holds, and otherwise `other`."""
        operands = ", ".join(f"{self.pointer_type} {pointer.name}" for pointer in (self, other))
        return self._replace(name=emit_instruction(f"select {condition.typed_name}, {operands}"))

    def load(self, offset: Int, lanes: int = 1) -> Value:
        constant = ", !invariant.load !{}" if self.read_only else ""
        text = (
            f"load {self.type.format_type(lanes)}, {self._format_operand(offset, lanes)}{constant}"
        )
        return Value(emit_instruction(text), self.type, lanes)

    def load_volatile(self, offset: Int) -> Value:
        """Emit a load that LLVM may neither duplicate nor remove."""
        text = f"load volatile {self.type.format_type()}, {self._format_operand(offset, 1)}"
        return Value(emit_instruction(text), self.type)

    def store(self, offset: Int, value: Value) -> None:
        assert value.type == self.type, f"{value.type} stored as {self.type}"
        emit(f"store {value.typed_name}, {self._format_operand(offset, value.lanes)}")

    def update_maximum(self, offset: Int, value: Value) -> None:
        """Replace an unsigned element with the maximum of it and `value`, atomically."""
        pointer = f"{self.pointer_type} {self.add_offset(offset).name}"
        emit_instruction(
            f'atomicrmw umax {pointer}, {value.typed_name} syncscope("device") monotonic'
        )

    def prefetch(self, offset: Int) -> None:
        """Prefetch a cache line. The address need not be valid."""
        declare("void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        emit(
            f"call void @llvm.prefetch.p0(ptr {self.add_offset(offset).name}, i32 0, i32 3, i32 1)"
        )

    def _format_operand(self, offset: Int, lanes: int) -> str:
        alignment = min(16, lanes * self.type.byte_size) if self.is_aligned else 1
        return f"{self.pointer_type} {self.add_offset(offset).name}, align {alignment}"


def allocate_stack_array(type: Type, length: int) -> Pointer:
    return Pointer(allocate_stack_slot(f"[{length} x {type.format_type()}], align 64"), type)
