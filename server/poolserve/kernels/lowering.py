"""Lowers a descriptor to a `ComputeSpec`.

A feature that the geometry never exercises is left out, so that similar poolings share a kernel.
"""

import functools
import math

from poolserve_client.core.descriptor import (
    EXTREMUM_REDUCTIONS,
    LINEAR_REDUCTIONS,
    Descriptor,
    Gradient,
    IntegerRounding,
    NanRule,
    Quantization,
    Reduction,
)
from poolserve_client.core.dtypes import INTEGER_RANGES
from poolserve_client.core.geometry import Axis
from poolserve_client.job import get_output_dtype

from .spec import MAX_SMALL_SUM, ComputeSpec, Divisor, OpKind, ScalarParams

_NOT_QUANTIZED = Quantization()
# The largest abs(log2(abs(x))) of a finite, nonzero element. For an integer it is at most 64.
_MAX_INPUT_EXPONENTS = {"float16": 24, "bfloat16": 133, "float32": 149, "float64": 1074}
# The same for a term of a sum that keeps its precision, with a margin for the number of terms.
_MAX_SAFE_EXPONENTS = {"float32": 90, "float64": 960}


def lower_forward(
    pooling: Descriptor, dtype: str, axes: tuple[Axis, ...], is_masked: bool
) -> tuple[ComputeSpec, int]:
    """Return the forward computation, and its divisor if that is fixed."""
    volume = math.prod([axis.window for axis in axes])
    overhangs = has_padding = may_be_empty = False
    for axis in axes:
        overhang = axis.overhang
        overhangs |= axis.is_adaptive or overhang > axis.pad_end
        has_padding |= axis.is_adaptive or overhang > 0 or axis.pad_begin > 0
        may_be_empty |= axis.may_be_empty
    is_uniform = not (overhangs if pooling.count_padding else has_padding) and volume < 2**31
    if is_masked:
        compute = _lower_descriptor(pooling, dtype, False, has_padding, True)
        compute = compute._replace(is_masked=True, has_wide_positions=volume >= 2**31)
    else:
        compute = _lower_descriptor(pooling, dtype, is_uniform, has_padding, may_be_empty)
    divisor = (pooling.divisor or volume) if compute.divisor is Divisor.FIXED else 1
    if compute.kind is OpKind.INTEGER_SUM:
        compute = _select_integer_accumulator(compute, volume, divisor)
    return compute, divisor


@functools.lru_cache(maxsize=256)
def _lower_descriptor(
    pooling: Descriptor, dtype: str, is_uniform: bool, has_padding: bool, may_be_empty: bool
) -> ComputeSpec:
    quantization = pooling.quantization or _NOT_QUANTIZED
    is_integer = dtype in INTEGER_RANGES
    compute = ComputeSpec(
        OpKind.FLOAT_SUM,
        input_dtype=dtype,
        output_dtype=get_output_dtype(pooling, dtype),
        accumulator_dtype="float64" if dtype == "float64" else "float32",
        has_scales=quantization.input_scale is not None,
        has_zero_points=bool(quantization.input_zero_point or quantization.output_zero_point),
        has_empty=may_be_empty and pooling.empty is not None,
        has_clamp=pooling.clamp is not None,
    )
    if math.isinf(pooling.p):
        sign = 1 if pooling.p > 0 else -1
        return compute._replace(kind=OpKind.MAX, magnitude_sign=sign, has_empty=may_be_empty)
    if pooling.reduction in EXTREMUM_REDUCTIONS:
        ignores_nan = pooling.nan == NanRule.IGNORE and not is_integer
        return compute._replace(
            kind=OpKind.MAX,
            accumulator_dtype=dtype if is_integer else compute.accumulator_dtype,
            is_minimum=pooling.reduction == Reduction.MIN,
            ignores_nan=ignores_nan,
            has_initial=pooling.initial is not None,
            padding_is_zero=pooling.count_padding and has_padding,
            has_scales=compute.has_scales or compute.has_zero_points,
        )

    if pooling.reduction == Reduction.SUM:  # Its identity is -0.0, but an empty sum is 0.0.
        compute = compute._replace(has_empty=compute.has_empty or (may_be_empty and not is_integer))
    if pooling.reduction in (Reduction.LP, Reduction.SUM):
        divisor = Divisor.NONE
    elif pooling.divisor or is_uniform:
        divisor = Divisor.FIXED
    else:
        divisor = Divisor.PADDED if pooling.count_padding else Divisor.IN_BOUNDS
    compute = compute._replace(divisor=divisor, has_gain=pooling.gain != 1)
    if pooling.reduction not in LINEAR_REDUCTIONS:
        signed = pooling.signed_powers or pooling.p % 2 == 0
        compute = compute._replace(power=pooling.p, root=1 / pooling.p, has_signed_powers=signed)
    elif is_integer and not (compute.has_scales or compute.has_gain):
        may_overflow = compute.has_zero_points or pooling.divisor is not None
        return compute._replace(
            kind=OpKind.INTEGER_SUM,
            rounding=pooling.integer_rounding,
            has_clamp=compute.has_clamp or may_overflow,
        )
    if is_integer and not compute.has_scales:
        compute = compute._replace(accumulator_dtype="float64")
    else:
        compute = compute._replace(accumulator=pooling.accumulator)
    if not is_integer:  # An ordered sum is a system's own arithmetic, overflow included.
        return compute._replace(
            detects_range_errors=can_leave_range(compute) and not compute.is_ordered
        )
    # An integer result cannot show that its sum overflowed.
    if compute.power not in (1, 2) and (compute.has_scales or can_leave_range(compute)):
        return compute._replace(accumulator_dtype="float64", is_scaled=True)
    return compute


def can_leave_range(compute: ComputeSpec) -> bool:
    """Return whether a sum of powers can overflow or underflow the accumulator."""
    term_exponent = abs(compute.power) * _MAX_INPUT_EXPONENTS.get(compute.input_dtype, 64)
    return term_exponent > _MAX_SAFE_EXPONENTS[compute.accumulator_dtype] or (
        compute.has_gain and compute.power != 1
    )


def create_repair_spec(compute: ComputeSpec) -> ComputeSpec:
    """Return the computation that replaces the outputs of `compute` that have a range error."""
    return compute._replace(
        accumulator_dtype="float64",
        detects_range_errors=False,
        has_canonical_nan=False,
        is_scaled=True,
        repairs=True,
    )


def _select_integer_accumulator(compute: ComputeSpec, volume: int, divisor: int) -> ComputeSpec:
    """Return `compute` with the narrowest integer accumulator that cannot overflow."""
    lowest, highest = INTEGER_RANGES[compute.input_dtype]
    max_sum = (highest - lowest + 1) * (volume + 1) + abs(divisor)
    accumulator_dtype = "int16" if max_sum < 2**15 else "int32" if max_sum < 2**31 else "int64"
    if compute.rounding == IntegerRounding.FIXED_POINT and max_sum < 2**29:
        compute = compute._replace(
            rounding=IntegerRounding.NEAREST
        )  # The two are equal in this range.
    return compute._replace(
        accumulator_dtype=accumulator_dtype,
        fits_float32=max_sum < 2**23,
        has_small_sums=max_sum < MAX_SMALL_SUM and not compute.is_masked,
    )


def lower_sum_gradient(
    forward: ComputeSpec, pooling: Descriptor
) -> tuple[ComputeSpec, ComputeSpec]:
    """Return the two passes of a sum's gradient: one over the windows, and one over x."""
    # With a power other than 2, the first pass leaves float32's range long before the result does.
    accumulator_dtype = forward.accumulator_dtype if forward.power in (1, 2) else "float64"
    common = ComputeSpec(
        OpKind.SUM_GRAD_SCALE,
        input_dtype=accumulator_dtype,
        output_dtype=accumulator_dtype,
        accumulator_dtype=accumulator_dtype,
        power=forward.power,
        has_signed_powers=forward.has_signed_powers,
        is_linear=pooling.reduction in LINEAR_REDUCTIONS,
        guards_zero=pooling.gradient != Gradient.UNGUARDED,
    )
    first_pass = common._replace(
        input_dtype=forward.input_dtype,
        root=forward.root,
        divisor=forward.divisor,
        has_gain=forward.has_gain,
    )
    second_pass = common._replace(
        kind=OpKind.SUM_GRAD_ACCUMULATE, output_dtype=forward.output_dtype
    )
    if forward.power == 1 or not can_leave_range(first_pass):
        return first_pass, second_pass
    return first_pass._replace(detects_range_errors=True), second_pass._replace(
        detects_range_errors=True
    )


def _get_trusted_range(pooling: Descriptor, dtype: str) -> tuple[float, float]:
    """Return the magnitudes of the results whose sums, before and after the gain, are in range."""
    exponent = _MAX_SAFE_EXPONENTS["float64" if dtype == "float64" else "float32"]
    gain_exponent = abs(math.log2(abs(pooling.gain))) if pooling.gain else 0
    bound = 2.0 ** min(max(exponent - gain_exponent, 0) / abs(pooling.p), 1023)
    return (
        1 / bound,
        bound if pooling.p < 0 else math.inf,
    )  # Overflow gives infinity if p > 0.


@functools.lru_cache(maxsize=256)
def pack_scalar_params(pooling: Descriptor, dtype: str) -> bytes:
    quantization = pooling.quantization or _NOT_QUANTIZED
    lowest, highest = INTEGER_RANGES.get(get_output_dtype(pooling, dtype), (-math.inf, math.inf))

    def clamp_to_dtype(number: float) -> float:
        return min(max(number, lowest), highest)

    low, high = pooling.clamp or (lowest, highest)
    identity = highest if pooling.reduction == Reduction.MIN else lowest
    default_empty = identity if pooling.reduction in EXTREMUM_REDUCTIONS else 0
    empty = default_empty if pooling.empty is None else pooling.empty
    min_trusted, max_trusted = _get_trusted_range(pooling, dtype)
    return ScalarParams(
        min_trusted=min_trusted,
        max_trusted=max_trusted,
        initial=identity if pooling.initial is None else clamp_to_dtype(pooling.initial),
        empty=empty if quantization.input_scale else clamp_to_dtype(empty),
        gain=pooling.gain,
        clamp_min=clamp_to_dtype(low),
        clamp_max=clamp_to_dtype(high),
        input_scale=quantization.input_scale or 1.0,
        output_scale=quantization.output_scale or 1.0,
        input_zero_point=quantization.input_zero_point,
        output_zero_point=quantization.output_zero_point or 0,
        missing_index=pooling.missing_index,
        power=pooling.p,
        root=1 / pooling.p,
    ).pack()
