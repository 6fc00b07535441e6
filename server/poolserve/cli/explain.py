"""`poolserve explain`."""

import json
import math
from collections.abc import Iterator
from typing import Any

import click

from poolserve_client import Layer, PoolError
from poolserve_client.core.dtypes import Shape
from poolserve_client.core.geometry import Axis
from poolserve_client.dialects import SYSTEMS

from ..porting import explanation
from ..porting.comparison import resolve_pooling
from ..porting.explanation import AxisReport
from ..porting.search import match_with_defaults
from ..porting.semantics import ResolvedPooling, format_shape
from . import diagram, options

# The JSON keys of the fields of an `Axis`.
_AXIS_KEYS = ("size", "out", "window", "stride", "dilation", "before", "after")


@click.command(epilog=options.LAYER_HELP)
@options.add_layer_argument
@options.add_input_options
@click.option(
    "--compare",
    is_flag=True,
    help="Also show what the same window, stride and padding give under each system's defaults.",
)
@options.add_json_option
def command(layer: Layer, shape: Shape, dtype: str, compare: bool, as_json: bool) -> None:
    """Draw a layer's windows, and describe its behavior at the borders.

    \b
    Examples:
      poolserve explain caffe Pooling pool=AVE kernel_size=3 stride=2 pad=1 --shape 1,1,6,6
      poolserve explain torch max_pool2d kernel_size=3 stride=2 --shape 1,64,112,112 --compare
    """
    resolved = resolve_pooling(layer, shape, dtype)
    if compare and any(axis.is_adaptive for axis in resolved.axes):
        raise click.UsageError(
            "--compare requires a window and a stride, but this layer is adaptive"
        )
    comparisons = [_compare_with_defaults(resolved, system) for system in SYSTEMS if compare]
    if as_json:
        report = _build_report(layer, resolved) | ({"compare": comparisons} if compare else {})
        click.echo(json.dumps(report))
    else:
        lines = [*_format_layer_lines(layer, resolved), *_format_comparison_lines(comparisons)]
        click.echo("\n".join(lines))


def _compare_with_defaults(resolved: ResolvedPooling, system: str) -> dict[str, Any]:
    layer, difference = match_with_defaults(resolved, system)
    try:
        output_sizes = resolved.resolve_on_same_input(layer).output_sizes
    except PoolError:
        output_sizes = ()
    return {
        "layer": options.encode_layer(layer),
        "output_size": output_sizes if len(output_sizes) == len(resolved.axes) else None,
        "difference": difference and difference._asdict(),
    }


def _build_report(layer: Layer, resolved: ResolvedPooling) -> dict[str, Any]:
    empty_result = explanation.compute_first_empty_result(resolved)
    return {
        "layer": options.encode_layer(layer),
        "input_shape": resolved.shape,
        "output_shape": resolved.result_shape,
        "reduction": resolved.descriptor.reduction,
        "axes": [
            _encode_axis_report(report) for report in explanation.build_axis_reports(resolved)
        ],
        "divisors": [
            {"output": output_index, "divisor": _encode_number(divisor)}
            for output_index, divisor in explanation.compute_border_divisors(resolved).items()
        ],
        "empty_result": None if empty_result is None else _encode_number(empty_result),
    }


def _encode_axis_report(report: AxisReport) -> dict[str, Any]:
    return {
        "name": report.name,
        "overhang": report.overhang,
        "unread": report.unread_count,
        "dropped": report.drop_reason,
        "empty": report.empty_ranges,
        **dict(zip(_AXIS_KEYS, report.axis, strict=True)),
        "adaptive": report.axis.is_adaptive,
    }


def _encode_number(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


def _format_layer_lines(layer: Layer, resolved: ResolvedPooling) -> Iterator[str]:
    yield options.format_layer(layer)
    input_shape, output_shape = format_shape(resolved.shape), format_shape(resolved.result_shape)
    yield f"{resolved.dtype} {input_shape} -> {output_shape}"
    reports_by_axis: dict[Axis, list[AxisReport]] = {}
    for report in explanation.build_axis_reports(resolved):
        reports_by_axis.setdefault(report.axis, []).append(report)
    for group in reports_by_axis.values():
        yield ""
        yield from _format_axis_lines(" and ".join(report.name for report in group), group[0])
    yield from ("", diagram.LEGEND)
    if (empty_result := explanation.compute_first_empty_result(resolved)) is not None:
        yield from ("", f"The first empty window gives {empty_result:g}.")
    if divisors := explanation.compute_border_divisors(resolved):
        yield ""
        yield from _format_divisor_lines(divisors, explanation.get_border_indices(resolved)[-1])


def _format_axis_lines(name: str, report: AxisReport) -> Iterator[str]:
    axis = report.axis
    description = f"window {axis.window}, stride {axis.stride}"
    description += f", dilation {axis.dilation}" * (axis.dilation > 1)
    description += f", padding {axis.pad_begin} before and {axis.pad_end} after"
    if axis.is_adaptive:
        description = f"adaptive windows of up to {axis.window}"
    yield f"{name}: {axis.input_size} -> {axis.output_size} ({description})"
    yield from (f"  {line}" for line in diagram.draw_axis(axis))
    if report.overhang:
        yield f"  Window {axis.output_size - 1} overhangs by {report.overhang}."
    if report.drop_reason:
        yield f"  Window {axis.output_size} is dropped: {report.drop_reason}."
    if report.unread_count:
        elements = "element" if report.unread_count == 1 else f"{report.unread_count} elements"
        yield f"  No window reads the last {elements}."
    for first, last in report.empty_ranges:
        subject = f"Window {first} is" if first == last else f"Windows {first} to {last} are"
        yield f"  {subject} empty."


def _format_divisor_lines(
    divisors: dict[tuple[int, ...], float], columns: list[int]
) -> Iterator[str]:
    if len(distinct_divisors := set(divisors.values())) == 1:
        yield f"The divisor is {distinct_divisors.pop():g} at the borders and in the middle."
        return
    rows: dict[tuple[int, ...], list[str]] = {}
    for output_index, divisor in divisors.items():
        rows.setdefault(output_index[:-1], []).append(f"{divisor:g}")
    header = ["", *(f"column {column}" for column in columns)]
    body = [
        [f"row {','.join(map(str, row_index))}" if row_index else "", *row]
        for row_index, row in rows.items()
    ]
    yield "Divisors:"
    yield from (f"  {line}" for line in options.format_table([header, *body]))


def _format_comparison_lines(comparisons: list[dict[str, Any]]) -> list[str]:
    rows = [
        [
            row["layer"]["system"],
            format_shape(row["output_size"] or "-"),
            "{rule}: {detail}".format(**row["difference"]) if row["difference"] else "same values",
        ]
        for row in comparisons
    ]
    title = "The same window, stride and padding under each system's defaults:"
    return ["", title, *(f"  {line}" for line in options.format_table(rows))] if rows else []
