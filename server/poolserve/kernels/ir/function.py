"""The function being generated. It is a context variable, so expressions need not pass it."""

import contextvars
import itertools
from typing import Self

_current_function: contextvars.ContextVar["Function"] = contextvars.ContextVar("function")


class Function:
    def __init__(self, index_bits: int) -> None:
        self.index_bits = index_bits
        self.declarations: dict[str, None] = {}
        self.allocations: list[str] = []
        self.body: list[str] = []
        self._name_counter = itertools.count()

    def __enter__(self) -> Self:
        self._token = _current_function.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _current_function.reset(self._token)

    def make_unique_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._name_counter)}"

    def format_definition(self, signature: str, result: str = "void") -> str:
        lines = [f"define {signature} {{", "entry:", *self.allocations, *self.body, f"ret {result}"]
        return "\n".join([*self.declarations, *lines, "}", ""])


def get_current_function() -> Function:
    return _current_function.get()


def declare(declaration: str) -> None:
    declare_global(f"declare {declaration}")


def declare_global(declaration: str) -> None:
    _current_function.get().declarations[declaration] = None


def emit(line: str) -> None:
    _current_function.get().body.append(line)


def call_void_intrinsic(name: str, *arguments: tuple[str, str]) -> None:
    """Call an intrinsic that has no result. Each argument is a type and a value."""
    declare(f"void @llvm.{name}({', '.join(type for type, _ in arguments)})")
    emit(f"call void @llvm.{name}({', '.join(map(' '.join, arguments))})")


def emit_instruction(text: str) -> str:
    """Append an instruction that has a result, and return the result's name."""
    function = _current_function.get()
    name = function.make_unique_name("%v")
    function.body.append(f"{name} = {text}")
    return name


def allocate_stack_slot(type: str) -> str:
    """Allocate in the entry block, the only one from which LLVM promotes slots to registers."""
    function = _current_function.get()
    name = function.make_unique_name("%slot")
    function.allocations.append(f"{name} = alloca {type}")
    return name
