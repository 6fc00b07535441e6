"""Converts between an element's position in its plane and the index that callers see."""

from poolserve_client.core.descriptor import IndexSpace

from .context import CodegenContext, OutputSlice, product, ravel, unravel
from .ir import I64, Int, Value, as_value, iota


def encode_index(context: CodegenContext, position: Value, output_slice: OutputSlice) -> Value:
    space, sizes = context.compute.index_space, _get_input_sizes(context, position)
    index: Int = position
    if space == IndexSpace.WINDOW:
        taps = [
            (coordinate - as_value(axis.get_start(window), position.type))
            // as_value(axis.dilation, position.type)
            for axis, coordinate, window in zip(
                context.axes, unravel(position, sizes), output_slice.coordinates, strict=True
            )
        ]
        index = ravel(taps, [as_value(axis.window, position.type) for axis in context.axes])
    elif space == IndexSpace.TENSOR_COLUMN_MAJOR:
        index = ravel(unravel(position, sizes)[::-1], sizes[::-1])
    if space in (IndexSpace.PLANE, IndexSpace.WINDOW):
        return as_value(index, I64)
    first_index, step = _get_plane_layout(context, output_slice)
    return first_index + as_value(index, I64) * step


def decode_index(
    context: CodegenContext, index: Value, output_slice: OutputSlice
) -> tuple[Value, Value]:
    """Return the position that `index` encodes, and whether it is in the output's own plane."""
    space, sizes = context.compute.index_space, _get_input_sizes(context, index)
    position: Int = index
    if space == IndexSpace.WINDOW:
        taps = unravel(index, [as_value(axis.window, I64) for axis in context.axes])
        coordinates = [
            as_value(axis.get_start(window), I64) + tap * as_value(axis.dilation, I64)
            for axis, tap, window in zip(context.axes, taps, output_slice.coordinates, strict=True)
        ]
        position = ravel(coordinates, sizes)
    elif space != IndexSpace.PLANE:
        first_index, step = _get_plane_layout(context, output_slice)
        position = (index - first_index) // step
        if space == IndexSpace.TENSOR_COLUMN_MAJOR:
            position = ravel(unravel(position, sizes[::-1])[::-1], sizes)
    position = as_value(position, I64)
    is_in_bounds = (position >= 0) & (position < product(sizes))
    return position, is_in_bounds & encode_index(context, position, output_slice).equals(index)


def _get_input_sizes(context: CodegenContext, reference: Value) -> list[Int]:
    return [
        axis.input_size
        if isinstance(axis.input_size, int)
        else axis.input_size.cast(reference.type)
        for axis in context.axes
    ]


def _get_plane_layout(context: CodegenContext, output_slice: OutputSlice) -> tuple[Value, Int]:
    """Return the index of the first element of the output's channel, and the element stride.

    Both follow the layout that the caller named, whichever order the memory is in.
    """
    sample, channel = (
        output_slice.plane // context.planes_per_sample,
        output_slice.plane % context.planes_per_sample,
    )
    channel = as_value(channel, I64) + as_value(output_slice.channel, I64)
    if not (isinstance(context.channels, int) and context.channels == 1):
        channel = channel + iota(output_slice.lanes, I64)
    channel_count = as_value(context.planes_per_sample * context.channels, I64)
    volume = as_value(product([axis.input_size for axis in context.axes]), I64)
    sample = as_value(0 if context.compute.index_space == IndexSpace.SAMPLE else sample, I64)
    if context.compute.indexes_channels_last:
        return sample * channel_count * volume + channel, channel_count
    return (sample * channel_count + channel) * volume, 1
