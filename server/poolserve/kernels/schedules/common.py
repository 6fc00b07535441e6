"""The loads and window reductions that the CPU and GPU schedules share."""

from collections.abc import Callable, Sequence

from ..axes import Taps
from ..context import Coordinates, OutputSlice, State
from ..ir import (
    Condition,
    Int,
    Value,
    Variable,
    if_then,
    select,
)
from ..reductions import InputSlice, Reduction


def shuffle_state(state: State, lanes: Sequence[int]) -> State:
    return tuple(part.shuffle(lanes) for part in state)


def create_reader(
    reduction: Reduction,
    plane: Int,
    channel: Int,
    lanes: int,
    output_slice: OutputSlice | None = None,
) -> Callable[[Coordinates], State]:
    """Return a function that reads `lanes` elements at any coordinates of `plane`."""
    context = reduction.context

    def read(coordinates: Coordinates) -> State:
        offset = context.get_input_offset(plane, coordinates, channel)
        position = context.get_input_position(coordinates)
        return reduction.read(
            InputSlice(offset, lanes, position, output_slice, coordinates, plane=plane)
        )

    return read


def load_predicated(
    reduction: Reduction, is_in_bounds: Condition, lanes: int, read: Callable[[], State]
) -> State:
    """Return `read()` if `is_in_bounds`, and otherwise the identity. A GPU needs no branch."""
    if isinstance(is_in_bounds, bool):
        return read() if is_in_bounds else reduction.get_identity(lanes)
    state = Variable(reduction.get_identity(lanes))
    with if_then(is_in_bounds):
        state.set(read())
    return state.get()


def mask_lanes(reduction: Reduction, state: State, mask: Value | None) -> State:
    """Return `state` with the identity in each lane where `mask` is false."""
    if mask is None:
        return state
    pairs = zip(state, reduction.get_identity(state[0].lanes), strict=True)
    return tuple(select(mask, *pair) for pair in pairs)


def emit_window(reduction: Reduction, output_slice: OutputSlice, taps: Sequence[Taps]) -> None:
    """Reduce one window directly from the input, and store it. The lanes are channels."""
    read = create_reader(
        reduction, output_slice.plane, output_slice.channel, output_slice.lanes, output_slice
    )
    reduction.write(reduction.fold_window(taps, output_slice.lanes, read), output_slice)


def reduce_lanes(reduction: Reduction, state: State, lanes: int, output_lanes: int = 1) -> State:
    """Merge the halves of each group of `lanes` lanes, until each has `output_lanes`."""
    while lanes > output_lanes:
        total, lanes = state[0].lanes, lanes // 2
        low = [lane for lane in range(total) if lane // lanes % 2 == 0]
        state = reduction.merge(
            shuffle_state(state, low), shuffle_state(state, [lane + lanes for lane in low])
        )
    return state
