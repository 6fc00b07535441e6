"""Typed scalars and vectors. A scalar operand of a vector operation is broadcast."""

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple, overload

import numpy as np

from .function import declare, emit_instruction


class Type(NamedTuple):
    kind: str  # "f" for IEEE floats, "bf" for bfloat, "s" and "u" for signed and unsigned integers.
    bits: int

    @property
    def is_float(self) -> bool:
        return self.kind in ("f", "bf")

    @property
    def byte_size(self) -> int:
        return self.bits // 8

    def format_type(self, lanes: int = 1) -> str:
        scalar = _FLOAT_NAMES.get(self) or f"i{self.bits}"
        return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


BOOL = Type("u", 1)
I16, I32, I64 = Type("s", 16), Type("s", 32), Type("s", 64)
U16, U32, U64 = Type("u", 16), Type("u", 32), Type("u", 64)
F16, F32, F64 = Type("f", 16), Type("f", 32), Type("f", 64)
BF16 = Type("bf", 16)
_FLOAT_NAMES = {F16: "half", BF16: "bfloat", F32: "float", F64: "double"}

Operator = Callable[["Value", "Value | float"], "Value"]


def _define_operator(
    on_floats: str, on_signed: str, on_unsigned: str, neutral: int | None
) -> Operator:
    opcodes = {"f": on_floats, "s": on_signed, "u": on_unsigned}

    def apply(self: "Value", other: "Value | float") -> "Value":
        if isinstance(other, int) and other == neutral and not self.type.is_float:
            return self
        a, b = _broadcast_operands(self, other)
        opcode = opcodes[a.type.kind]
        name = emit_instruction(f"{opcode} {a.typed_name}, {b.name}")
        return Value(name, BOOL if "cmp" in opcode else a.type, a.lanes)

    return apply


def _reflect_operator(operator: Operator) -> Operator:
    return lambda self, other: operator(as_value(other, self.type), self)


class Value:
    """`//` and `%` are for operands that are not negative. Float comparisons are false on NaN."""

    __slots__ = ("lanes", "name", "type")

    def __init__(self, name: str, type: Type, lanes: int = 1) -> None:
        self.name, self.type, self.lanes = name, type, lanes

    __add__ = __radd__ = _define_operator("fadd", "add", "add", 0)
    __mul__ = __rmul__ = _define_operator("fmul", "mul", "mul", 1)
    __sub__ = _define_operator("fsub", "sub", "sub", 0)
    __truediv__ = _define_operator("fdiv", "", "", None)
    __floordiv__ = _define_operator("", "udiv", "udiv", 1)
    __mod__ = _define_operator("", "urem", "urem", None)
    __and__ = __rand__ = _define_operator("", "and", "and", None)
    __or__ = __ror__ = _define_operator("", "or", "or", 0)
    __xor__ = __rxor__ = _define_operator("", "xor", "xor", 0)
    __lshift__ = _define_operator("", "shl", "shl", 0)
    __rshift__ = _define_operator("", "ashr", "lshr", 0)
    __lt__ = _define_operator("fcmp olt", "icmp slt", "icmp ult", None)
    __le__ = _define_operator("fcmp ole", "icmp sle", "icmp ule", None)
    __gt__ = _define_operator("fcmp ogt", "icmp sgt", "icmp ugt", None)
    __ge__ = _define_operator("fcmp oge", "icmp sge", "icmp uge", None)
    equals = _define_operator("fcmp oeq", "icmp eq", "icmp eq", None)
    _unordered = _define_operator("fcmp uno", "", "", None)
    __rsub__ = _reflect_operator(__sub__)
    __rtruediv__ = _reflect_operator(__truediv__)
    __rfloordiv__ = _reflect_operator(__floordiv__)
    __rmod__ = _reflect_operator(__mod__)
    __rlshift__ = _reflect_operator(__lshift__)

    def __neg__(self) -> "Value":
        return self._emit_unary(f"fneg {self.typed_name}") if self.type.is_float else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return (
            call_overloaded_intrinsic("fabs", self) if self.type.is_float else maximum(self, -self)
        )

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth value during code generation")

    @property
    def typed_name(self) -> str:
        return f"{self.type.format_type(self.lanes)} {self.name}"

    def is_nan(self) -> "Value":
        return self._unordered(self)

    def cast(self, type: Type) -> "Value":
        """Convert to `type`. A float is truncated toward zero to make an integer."""
        source_type = self.type
        if source_type.is_float != type.is_float:
            opcode = f"fpto{type.kind}i" if source_type.is_float else f"{source_type.kind}itofp"
        elif source_type.bits == type.bits:
            return Value(self.name, type, self.lanes)
        elif source_type.bits > type.bits:
            opcode = "fptrunc" if source_type.is_float else "trunc"
        else:
            opcode = {"f": "fpext", "s": "sext", "u": "zext"}[source_type.kind]
        return self._emit_unary(
            f"{opcode} {self.typed_name} to {type.format_type(self.lanes)}", type
        )

    def bitcast(self, type: Type) -> "Value":
        """Reinterpret the bits as `type`, with as many lanes as they fill."""
        lanes = self.lanes * self.type.bits // type.bits
        return Value(
            emit_instruction(f"bitcast {self.typed_name} to {type.format_type(lanes)}"), type, lanes
        )

    def broadcast(self, lanes: int) -> "Value":
        return self if self.lanes == lanes else self.shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """Return `lanes` of the concatenation of this value and `other`, which is as wide."""
        if len(lanes) == 1 and other is None:
            if self.lanes == 1:
                return self
            return Value(
                emit_instruction(f"extractelement {self.typed_name}, i32 {lanes[0]}"), self.type
            )
        first = self._as_vector()
        second = (
            other._as_vector()
            if other is not None
            else f"<{self.lanes} x {self.type.format_type()}> poison"
        )
        mask = ", ".join(f"i32 {lane}" for lane in lanes)
        name = emit_instruction(f"shufflevector {first}, {second}, <{len(lanes)} x i32> <{mask}>")
        return Value(name, self.type, len(lanes))

    def _as_vector(self) -> str:
        if self.lanes > 1:
            return self.typed_name
        vector = f"<1 x {self.type.format_type()}>"
        name = emit_instruction(f"insertelement {vector} poison, {self.typed_name}, i32 0")
        return f"{vector} {name}"

    def _emit_unary(self, text: str, type: Type | None = None) -> "Value":
        return Value(emit_instruction(text), type or self.type, self.lanes)


Int = Value | int
Condition = Value | bool


def as_value(number: Value | float, type: Type, lanes: int = 1) -> Value:
    """Return a constant, or a value cast to `type`, broadcast to `lanes`."""
    if isinstance(number, Value):
        return number.cast(type).broadcast(max(lanes, number.lanes))
    if type.is_float:
        with np.errstate(over="ignore"):
            rounded = float(np.float32(number)) if type.bits == 32 else float(number)
        text = f"0x{struct.pack('>d', rounded).hex()}"
    else:
        half = 1 << (type.bits - 1)
        text = str((int(number) + half) % (2 * half) - half)
    return Value(text if lanes == 1 else f"splat ({type.format_type()} {text})", type, lanes)


def _broadcast_operands(a: Value | float, b: Value | float, lanes: int = 1) -> tuple[Value, Value]:
    values = [operand for operand in (a, b) if isinstance(operand, Value)]
    assert values[0].type == values[-1].type, f"{values[0].type} does not match {values[-1].type}"
    lanes = max(lanes, values[0].lanes, values[-1].lanes)
    return as_value(a, values[0].type, lanes), as_value(b, values[0].type, lanes)


def iota(lanes: int, type: Type, repeat_count: int = 1) -> Value:
    """Return 0, 1, 2... across the lanes, with each number repeated `repeat_count` times."""
    items = ", ".join(f"{type.format_type()} {lane // repeat_count}" for lane in range(lanes))
    return Value(f"<{items}>" if lanes > 1 else "0", type, lanes)


def concatenate(values: Sequence[Value]) -> Value:
    """Concatenate values of one width. Their count is padded to a power of two."""
    if len(values) == 1:
        return values[0]
    pairs = zip(values[::2], [*values[1::2], values[-1]], strict=False)
    return concatenate([a.shuffle(range(2 * a.lanes), b) for a, b in pairs])


def map_lanes(function: Callable[[Value], Value], value: Value) -> Value:
    """Apply a scalar `function` to each lane of `value`, whose lane count is a power of two."""
    return concatenate([function(value.shuffle([lane])) for lane in range(value.lanes)])


def call_intrinsic(name: str, result_type: Type, *arguments: Value) -> Value:
    """Call an intrinsic that is not overloaded, and return its scalar result."""
    head = f"{result_type.format_type()} @llvm.{name}"
    declare(f"{head}({', '.join(argument.type.format_type() for argument in arguments)})")
    return Value(
        emit_instruction(f"call {head}({', '.join(a.typed_name for a in arguments)})"), result_type
    )


def call_overloaded_intrinsic(name: str, *arguments: Value) -> Value:
    """Call an intrinsic that is overloaded on its first argument's type, and returns that type."""
    type, lanes = arguments[0].type, arguments[0].lanes
    suffix = f"{f'v{lanes}' if lanes > 1 else ''}{type.kind if type.is_float else 'i'}{type.bits}"
    head = f"{type.format_type(lanes)} @llvm.{name}.{suffix}"
    parameters = ", ".join(argument.type.format_type(argument.lanes) for argument in arguments)
    declare(f"{head}({parameters})")
    return Value(
        emit_instruction(f"call {head}({', '.join(a.typed_name for a in arguments)})"), type, lanes
    )


@overload
def select(condition: Value, a: Value, b: Value | float) -> Value: ...
@overload
def select(condition: Value, a: float, b: Value) -> Value: ...
def select(condition: Value, a: Value | float, b: Value | float) -> Value:
    a, b = _broadcast_operands(a, b, condition.lanes)
    return Value(
        emit_instruction(f"select {condition.typed_name}, {a.typed_name}, {b.typed_name}"),
        a.type,
        a.lanes,
    )


def are_equal(a: Int, b: Int) -> Condition:
    if isinstance(a, Value):
        return a.equals(b)
    return b.equals(a) if isinstance(b, Value) else a == b


@overload
def maximum(a: Value, b: Value | float) -> Value: ...
@overload
def maximum(a: Int, b: Int) -> Int: ...
def maximum(a: Value | float, b: Value | float) -> Value | float:
    """Return `b` if it is greater, else `a`. So a NaN in `a` stays, and one in `b` is skipped."""
    if not isinstance(a, Value) and not isinstance(b, Value):
        return max(a, b)
    a, b = _broadcast_operands(a, b)
    return select(b > a, b, a)


@overload
def minimum(a: Value, b: Value | float) -> Value: ...
@overload
def minimum(a: Int, b: Int) -> Int: ...
def minimum(a: Value | float, b: Value | float) -> Value | float:
    if not isinstance(a, Value) and not isinstance(b, Value):
        return min(a, b)
    a, b = _broadcast_operands(a, b)
    return select(b < a, b, a)


def ceil_div(numerator: Int, denominator: Int) -> Int:
    return (numerator + (denominator - 1)) // denominator
