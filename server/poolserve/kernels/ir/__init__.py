"""A small typed builder of LLVM IR: values with operators, and loops as `for` statements.

Python numbers mix freely with values and fold at once. So one emitter serves a size that is
compiled in (an `int`) and one that arrives at run time (a `Value`).
"""

from .control import Variable, either, loop, spans, when
from .function import Function, declare, emit, instruction
from .memory import Memory, stack_array
from .values import (
    BOOL,
    F32,
    F64,
    I16,
    I32,
    I64,
    U16,
    U32,
    U64,
    Condition,
    Int,
    Type,
    Value,
    as_value,
    ceil_div,
    concatenate,
    equal,
    intrinsic,
    iota,
    maximum,
    minimum,
    select,
)

__all__ = [
    "BOOL",
    "F32",
    "F64",
    "I16",
    "I32",
    "I64",
    "U16",
    "U32",
    "U64",
    "Condition",
    "Function",
    "Int",
    "Memory",
    "Type",
    "Value",
    "Variable",
    "as_value",
    "ceil_div",
    "concatenate",
    "declare",
    "either",
    "emit",
    "equal",
    "instruction",
    "intrinsic",
    "iota",
    "loop",
    "maximum",
    "minimum",
    "select",
    "spans",
    "stack_array",
    "when",
]
