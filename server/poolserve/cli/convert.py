"""`poolserve convert`."""

import json
from typing import Any

import click

from poolserve_client import Layer
from poolserve_client.core.dtypes import Shape, get_dtype_name

from ..porting import NotPortableError, compare, convert, format_source
from ..porting.comparison import resolve_pooling
from ..porting.conversion import SEQUENCE_HINT
from ..porting.runtime_differences import describe_runtime_differences
from ..porting.sequence import convert_to_sequence
from . import options


@click.command(epilog=options.LAYER_HELP)
@options.add_layer_argument
@options.add_input_options
@click.option(
    "--to",
    required=True,
    type=options.parse_system,
    metavar="SYSTEM",
    help="The system to port to.",
)
@click.option(
    "--sequence",
    "as_sequence",
    is_flag=True,
    help="Print the shortest equivalent sequence of ops, which may be a single layer.",
)
@options.add_json_option
def command(
    layer: Layer, shape: Shape, dtype: str, to: str, as_sequence: bool, as_json: bool
) -> int:
    """Print the equivalent of a layer in another system, as source code.

    Remaining differences (layout, NaN, infinity, rounding, other input sizes, ONNX Runtime) are
    printed on standard error. If no single layer is equivalent, the command prints the differing
    rule and a counterexample, then any equivalent sequence of ops, and exits with 1.

    \b
    Examples:
      poolserve convert torch max_pool2d kernel_size=3 stride=2 --shape 1,64,112,112 --to caffe
      poolserve convert caffe Pooling pool=AVE kernel_size=3 pad=1 --shape 1,8,7,7 --to onnx --json
      poolserve convert 'MaxPool2d(3, 2, 1)' --shape 1,64,112,112 --to tflite --sequence
    """
    build_report = build_sequence_report if as_sequence else build_conversion_report
    report = build_report(layer, shape, dtype, to)
    if as_json:
        click.echo(json.dumps(report))
    elif report["portable"]:
        _print_code(report)
    else:
        click.echo(f"poolserve: {report['message']}", err=True)
        if sequence := report.get("sequence"):
            steps = ", ".join(sequence["steps"])
            click.echo(f"note: a sequence is equivalent ({steps}); see --sequence", err=True)
            _print_code(sequence)
    return 0 if report["portable"] else 1


def _print_code(report: dict[str, Any]) -> None:
    click.echo(report["code"])
    for rule, detail in report["differences"].items():
        click.echo(f"note: {rule}: {detail}", err=True)


def build_sequence_report(layer: Layer, shape: Shape, dtype: str, system: str) -> dict[str, Any]:
    """Return the `--json` object for converting `layer` to a sequence of the ops of `system`."""
    try:
        sequence = convert_to_sequence(layer, to=system, shape=shape, dtype=dtype)
    except NotPortableError as error:
        return _build_error_report(layer, shape, dtype, error)
    return {
        "portable": True,
        "steps": [type(step).__name__.lower() for step in sequence.steps],
        "code": str(sequence),
        "differences": dict(sequence.differences),
    }


def _build_error_report(
    layer: Layer, shape: Shape, dtype: str, error: NotPortableError
) -> dict[str, Any]:
    counterexample, message = error.counterexample, str(error).removesuffix(SEQUENCE_HINT)
    source = None if layer.is_unpooling else resolve_pooling(layer, shape, dtype)
    if source and (detail := describe_runtime_differences(source)):
        message += f"; note: onnxruntime: {detail}"
    encoded_counterexample = None
    if counterexample:
        nearest = options.encode_layer(counterexample.nearest)
        encoded_counterexample = counterexample.encode_arrays() | {"nearest": nearest}
    return {
        "portable": False,
        "rule": error.rule,
        "detail": error.detail,
        "message": message,
        "counterexample": encoded_counterexample,
    }


def build_conversion_report(layer: Layer, shape: Shape, dtype: str, system: str) -> dict[str, Any]:
    """Return the `--json` object for converting `layer` to `system`, whether portable or not."""
    try:
        converted = convert(layer, to=system, shape=shape, dtype=dtype)
    except NotPortableError as error:
        sequence = build_sequence_report(layer, shape, dtype, system)
        report = _build_error_report(layer, shape, dtype, error)
        return report | {"sequence": sequence if sequence["portable"] else None}
    differences = (
        ()
        if layer.is_unpooling
        else compare(layer, converted, shape=shape, dtype=dtype).differences
    )
    return {
        "portable": True,
        "layer": options.encode_layer(converted),
        "words": options.format_layer(converted),
        "code": format_source(converted, get_dtype_name(dtype)),
        "differences": dict(differences),
    }
