"""The test oracle: pooling in plain NumPy, one window at a time.

It shares no code with the kernels or the geometry module. It only reads a `Descriptor`'s fields.
"""

import itertools
import math
from fractions import Fraction

import numpy as np


def broadcast_to_axes(value, rank):
    return value if isinstance(value, tuple) else (value,) * rank


def compute_axis_windows(size, window, stride, dilation, padding, output_size, ceil):
    """Return the taps of each window, and the index at which the padding ends."""
    if window is None:
        output_size = size if output_size is None else output_size
        bounds = [
            (i * size // output_size, math.ceil(Fraction((i + 1) * size, output_size)))
            for i in range(output_size)
        ]
        return [range(*bound) for bound in bounds], size
    stride, span = stride or window, (window - 1) * dilation + 1
    if isinstance(padding, str):
        total = max(0, (math.ceil(size / stride) - 1) * stride + span - size)
        pad_begin = total - total // 2 if padding == "same_lower" else total // 2
        padding = pad_begin, total - pad_begin
    pad_begin, pad_end = broadcast_to_axes(padding, 2)
    starts = list(range(-pad_begin, size + pad_end - span + 1, stride))
    next_start = starts[-1] + stride if starts else -pad_begin
    if ceil and next_start < size and next_start - stride + span < size + pad_end:
        starts.append(next_start)
    elif ceil and next_start - stride + span == size + pad_end and starts[-1] >= size:
        starts.pop()
    if output_size is not None:
        starts = [i * stride - pad_begin for i in range(output_size)]
    return [range(start, start + span, dilation) for start in starts], size + pad_end


def enumerate_windows(pooling, sizes):
    """Return the output spatial shape and each window's (coordinates, element_count, taps).

    `coordinates` lists the in-bounds elements only.
    """
    rank = len(sizes)
    output_size = (
        1 if pooling.window is None and pooling.output_size is None else pooling.output_size
    )
    fields = (pooling.window, pooling.stride, pooling.dilation, pooling.padding, output_size)
    axes = [
        compute_axis_windows(*params, pooling.rounding == "ceil")
        for params in zip(sizes, *(broadcast_to_axes(field, rank) for field in fields), strict=True)
    ]
    windows = []
    for taps in itertools.product(*(axis_taps for axis_taps, _ in axes)):
        in_bounds_taps = [
            [tap for tap in axis_taps if 0 <= tap < size]
            for axis_taps, size in zip(taps, sizes, strict=True)
        ]
        padded_count = math.prod(
            sum(tap < end for tap in axis_taps)
            for axis_taps, (_, end) in zip(taps, axes, strict=True)
        )
        coordinates = list(itertools.product(*in_bounds_taps))
        windows.append(
            (coordinates, padded_count if pooling.count_padding else len(coordinates), taps)
        )
    return tuple(len(axis_taps) for axis_taps, _ in axes), windows


def is_channels_last(pooling):
    return pooling.layout == "channels_last" or pooling.layout.endswith("C")


def to_channels_first(array, pooling):
    return np.moveaxis(array, -1, 1) if is_channels_last(pooling) else array


def restore_layout(array, pooling):
    return np.ascontiguousarray(np.moveaxis(array, 1, -1) if is_channels_last(pooling) else array)


def reduce_max(values, pooling):
    """Return the extremum along the last axis, and its index: -1 if no element is selected."""
    lowest, highest = -np.inf, np.inf
    if values.dtype.kind in "iu":
        lowest, highest = np.iinfo(values.dtype).min, np.iinfo(values.dtype).max
    identity, is_beyond = (highest, np.less) if pooling.reduction == "min" else (lowest, np.greater)
    initial = identity if pooling.initial is None else pooling.initial
    maximum = np.full(values.shape[:-1], initial, values.dtype)
    argmax = np.full(values.shape[:-1], -1)
    for tap in range(values.shape[-1]):
        value = values[..., tap]
        is_new_maximum = is_beyond(value, maximum) | ((argmax < 0) & (pooling.initial is None))
        if pooling.nan == "propagate":
            is_new_maximum |= np.isnan(value)
        else:
            is_new_maximum |= np.isnan(maximum) & ~np.isnan(value)
        maximum = np.where(is_new_maximum, value, maximum)
        argmax = np.where(is_new_maximum, tap, argmax)
    return maximum, argmax


def round_half_away_from_zero(values):
    return np.sign(values) * np.floor(np.abs(values.astype(np.float64)) + 0.5)


def compute_integer_mean(values, divisor, pooling):
    zero_point = pooling.quantization.input_zero_point if pooling.quantization else 0
    total = (values.astype(object) - zero_point).sum(-1)
    half = abs(divisor) // 2 if pooling.integer_rounding != "toward_zero" else 0
    mean = (abs(total) + half) // abs(divisor) * np.where((total < 0) != (divisor < 0), -1, 1)
    return mean + (pooling.quantization.output_zero_point if pooling.quantization else 0)


def reduce_float(values, divisor, pooling):
    is_linear = pooling.reduction in ("average", "sum")
    p = 1 if is_linear else pooling.p
    if math.isinf(p):
        return np.abs(values).max(-1) if p > 0 else np.abs(values).min(-1)
    terms = values if is_linear else compute_powers(values, pooling)
    if pooling.accumulator != "accurate" or values.dtype == np.float32:  # Sequential sum.
        total = np.zeros(values.shape[:-1], np.float32)
        for tap in range(values.shape[-1]):
            total = total + terms[..., tap].astype(np.float32)
            if pooling.accumulator != "accurate":
                total = total.astype(np.float16).astype(np.float32)
    else:
        total = terms.sum(-1)
    mean = total if pooling.reduction in ("lp", "sum") else total / total.dtype.type(divisor)
    return np.sqrt(mean * pooling.gain) if p == 2 else (mean * pooling.gain) ** (1 / p)


def compute_powers(values, pooling):
    return (values if pooling.signed_powers else np.abs(values)) ** pooling.p


def reduce_window(values, element_count, pooling, dtype):
    quantization = pooling.quantization
    has_scales = quantization is not None and quantization.input_scale is not None
    if has_scales:
        centered = values.astype(np.int32) - quantization.input_zero_point
        values = centered.astype(np.float32) * np.float32(quantization.input_scale)
    if pooling.reduction in ("max", "min"):
        if element_count > values.shape[-1]:  # Counted padding adds a zero element.
            values = np.pad(values, [(0, 0), (0, 0), (0, 1)])
        result, _ = reduce_max(values, pooling)
    elif values.dtype.kind in "iu" and pooling.reduction == "average":
        result = compute_integer_mean(values, pooling.divisor or element_count, pooling)
    elif values.dtype.kind in "iu" and pooling.reduction == "sum":
        result = values.astype(object).sum(-1)
    else:
        values = values if has_scales else values.astype(np.float64)
        result = reduce_float(values, pooling.divisor or element_count, pooling)
    if has_scales:
        result = round_half_away_from_zero(result / np.float32(quantization.output_scale))
        result += quantization.output_zero_point
    if dtype.kind in "iu":
        result = round_half_away_from_zero(result) if result.dtype.kind == "f" else result
        result = np.clip(result.astype(object), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return result


def gather_window(x, coordinates):
    return x[(..., *np.array(coordinates, int).reshape(len(coordinates), x.ndim - 2).T)]


def widen_to_channels_first(x, pooling):
    return to_channels_first(x if x.dtype.kind in "iu" else x.astype(np.float64), pooling)


@np.errstate(all="ignore")
def pool(x, pooling, sample_mask=None):
    """`sample_mask` has the spatial shape of `x`, and removes elements from their windows."""
    if pooling.reduction == "sum" and x.dtype.kind in "iu":
        x = x.astype(np.int64)
    widened = widen_to_channels_first(x, pooling)
    shape, windows = enumerate_windows(pooling, widened.shape[2:])
    if sample_mask is not None:
        windows = [remove_masked_elements(window, sample_mask) for window in windows]
    results = [
        np.full(widened.shape[:2], get_stored_empty(pooling))
        if not coordinates and pooling.empty is not None
        else reduce_window(gather_window(widened, coordinates), element_count, pooling, x.dtype)
        for coordinates, element_count, _ in windows
    ]
    y = np.stack([result.astype(widened.dtype) for result in results], -1).reshape(
        widened.shape[:2] + shape
    )
    if pooling.clamp:
        y = np.clip(y, *pooling.clamp)
    return restore_layout(y.astype(x.dtype), pooling)


def get_stored_empty(pooling):
    quantization = pooling.quantization
    if quantization is None or quantization.input_scale is None:
        return pooling.empty
    return round(pooling.empty / quantization.output_scale) + quantization.output_zero_point


def remove_masked_elements(window, sample_mask):
    coordinates, element_count, taps = window
    present = [coordinate for coordinate in coordinates if sample_mask[coordinate]]
    return present, element_count - len(coordinates) + len(present), taps


def pool_masked(x, mask, pooling):
    return np.concatenate([pool(x[i : i + 1], pooling, mask[i]) for i in range(len(x))])


def compute_indices(x, pooling):
    widened = widen_to_channels_first(x, pooling)
    sizes, space = widened.shape[2:], pooling.index_space
    shape, windows = enumerate_windows(pooling, sizes)
    offsets = to_channels_first(np.arange(x.size).reshape(x.shape), pooling)
    if space == "tensor_column_major":
        transposed = offsets.reshape(widened.shape[:2] + sizes[::-1])
        offsets = transposed.transpose(0, 1, *range(x.ndim - 1, 1, -1))
    elif space == "sample":
        offsets = offsets % x[0].size
    elif space == "plane":
        offsets = np.broadcast_to(np.arange(math.prod(sizes)).reshape(sizes), widened.shape)
    results = []
    for coordinates, _, taps in windows:
        candidates = gather_window(offsets, coordinates)
        if space == "window":
            tap_indices = {
                coordinate: tap_index
                for tap_index, coordinate in enumerate(itertools.product(*taps))
            }
            candidates = np.broadcast_to(
                [tap_indices[coordinate] for coordinate in coordinates], candidates.shape
            )
        candidates = np.concatenate(
            [candidates, np.full((*widened.shape[:2], 1), pooling.missing_index)], -1
        )
        _, argmax = reduce_max(gather_window(widened, coordinates), pooling)
        results.append(np.take_along_axis(candidates, argmax[..., None], -1))
    result = np.concatenate(results, -1).astype(np.int64)
    return restore_layout(result.reshape(widened.shape[:2] + shape), pooling)


@np.errstate(all="ignore")
def pool_backward(x, grad_y, pooling):
    widened = widen_to_channels_first(x, pooling)
    grads = widen_to_channels_first(grad_y, pooling).reshape(*widened.shape[:2], -1)
    grad_x = np.zeros(widened.shape)
    _, windows = enumerate_windows(pooling, widened.shape[2:])
    for window_index, (coordinates, element_count, _) in enumerate(windows):
        derivatives = compute_derivatives(
            gather_window(widened, coordinates), element_count, pooling
        )
        for tap, derivative in enumerate(np.moveaxis(derivatives, -1, 0)):
            grad_x[(..., *coordinates[tap])] += grads[..., window_index] * derivative
    return restore_layout(grad_x.astype(x.dtype), pooling)


def compute_derivatives(values, element_count, pooling):
    """Return the derivative of a window's output with respect to each of its elements."""
    taps, p = np.arange(values.shape[-1]), pooling.p
    if pooling.reduction in ("max", "min"):
        maximum, argmax = reduce_max(values, pooling)
        if pooling.gradient == "all_ties":
            return values == maximum[..., None]
        return taps == argmax[..., None]
    if math.isinf(p):
        _, argmax = reduce_max(np.abs(values) * np.sign(p), pooling)
        return (taps == argmax[..., None]) * np.sign(values)
    weight = np.float64(pooling.gain) / (
        1 if pooling.reduction in ("lp", "sum") else pooling.divisor or element_count
    )
    if pooling.reduction in ("average", "sum"):
        return np.full(values.shape, weight)
    y = reduce_float(values, pooling.divisor or element_count, pooling)[..., None]
    return np.where(y == 0, 0, weight * np.sign(values) * (np.abs(values) / y) ** (p - 1))
