"""Loops and branches.

The body of a `for` over one of these generators is emitted once per yield: never if it cannot run,
and several times if it is unrolled or has variants.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from .function import allocate_stack_slot, emit, emit_instruction, get_current_function
from .values import BOOL, Condition, Int, Type, Value, as_value, minimum


class Variable:
    """Mutable values, which a loop or a branch may assign."""

    def __init__(self, initial: Sequence[Value]) -> None:
        self._slots = [
            (allocate_stack_slot(value.type.format_type(value.lanes)), value) for value in initial
        ]
        self.set(initial)

    def get(self) -> tuple[Value, ...]:
        return tuple(
            Value(
                emit_instruction(f"load {value.type.format_type(value.lanes)}, ptr {slot}"),
                value.type,
                value.lanes,
            )
            for slot, value in self._slots
        )

    def set(self, values: Sequence[Value]) -> None:
        for (slot, prototype), value in zip(self._slots, values, strict=True):
            emit(f"store {value.broadcast(prototype.lanes).typed_name}, ptr {slot}")


def loop(start: Int, stop: Int, step: Int = 1, *, unroll: int = 1) -> Iterator[Int]:
    """Like `range`. A loop with at most `unroll` constant iterations yields Python integers."""
    match start, stop, step:
        case int(first), int(last), int(stride) if last - first <= unroll * stride:
            yield from range(first, last, stride)
            return
    type = next((bound.type for bound in (start, stop, step) if isinstance(bound, Value)), None)
    counter = Variable([as_value(start, type or Type("s", get_current_function().index_bits))])
    body, done = (
        get_current_function().make_unique_name("loop"),
        get_current_function().make_unique_name("done"),
    )
    _emit_branch(counter.get()[0] < stop, body, done)
    emit(f"{body}:")
    (index,) = counter.get()
    yield index
    next_index = index + step
    counter.set([next_index])
    _emit_branch(next_index < stop, body, done)
    emit(f"{done}:")


@contextlib.contextmanager
def while_loop(get_condition: Callable[[], Condition]) -> Iterator[None]:
    test, body, done = map(get_current_function().make_unique_name, ("while", "loop", "done"))
    emit(f"br label %{test}\n{test}:")
    _emit_branch(get_condition(), body, done)
    emit(f"{body}:")
    yield
    emit(f"br label %{test}\n{done}:")


@contextlib.contextmanager
def if_then(condition: Condition) -> Iterator[None]:
    then, done = (
        get_current_function().make_unique_name("then"),
        get_current_function().make_unique_name("done"),
    )
    _emit_branch(condition, then, done)
    emit(f"{then}:")
    yield
    emit(f"br label %{done}\n{done}:")


def if_else(condition: Condition) -> Iterator[bool]:
    """Emit the loop body for each outcome that `condition` can have."""
    if not isinstance(condition, Value):
        yield bool(condition)
        return
    then, otherwise, done = (
        get_current_function().make_unique_name(name) for name in ("then", "else", "done")
    )
    _emit_branch(condition, then, otherwise)
    for outcome, label in ((True, then), (False, otherwise)):
        emit(f"{label}:")
        yield outcome
        emit(f"br label %{done}")
    emit(f"{done}:")


def vectorized_loop(
    length: Int, lanes: int, unroll: int = 1, *, may_be_short: bool = True
) -> Iterator[tuple[Int, int]]:
    """Cover `range(length)` with (start, width) pairs. The main loop's width is `unroll * lanes`.

    The last pair overlaps the previous one rather than pass the end, and a short range gets
    narrower vectors. So no access needs a mask, and the body must be idempotent. If `length`
    is certain to be at least `lanes`, clearing `may_be_short` omits the narrower vectors' code.
    """
    main_width = lanes * unroll
    main_length = length // main_width * main_width
    if isinstance(length, int) and isinstance(main_length, int):
        for start in loop(0, main_length, main_width, unroll=2):
            yield start, main_width
        while main_length < length:
            remainder = length - main_length
            width = (
                _floor_power_of_two(remainder)
                if remainder > lanes
                else 1 << (remainder - 1).bit_length()
            )
            width = min(max(width, min(lanes, 4)), _floor_power_of_two(length))
            yield min(main_length, length - width), width
            main_length += width
        return
    for start in loop(0, main_length, main_width) if unroll > 1 else ():
        yield start, main_width
    widths = sorted(
        {lanes, min(lanes, max(lanes // 4, 4)), 1} if may_be_short else {lanes}, reverse=True
    )
    for wider, width in zip([None, *widths], widths, strict=False):
        with if_then(length >= width if wider is None else (length >= width) & (length < wider)):
            for start in loop(main_length if unroll > 1 else 0, length, width):
                yield minimum(start, length - width), width


def _floor_power_of_two(number: int) -> int:
    return 1 << (number.bit_length() - 1)


def _emit_branch(condition: Condition, then: str, otherwise: str) -> None:
    emit(f"br {as_value(condition, BOOL).typed_name}, label %{then}, label %{otherwise}")
