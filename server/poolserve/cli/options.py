"""The options that commands share, and the parsing and formatting of their values."""

import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from poolserve_client import InvalidArgumentError, Layer, layer
from poolserve_client.core import validation
from poolserve_client.core.dtypes import Shape
from poolserve_client.dialects import SYSTEMS
from poolserve_client.layer_parsing import LAYER_FIELD, split_system

Command = TypeVar("Command", bound=Callable[..., Any])

LAYER_HELP = (
    "A layer is SYSTEM OP NAME=VALUE..., with that system's names. Write a list as 3,2 or "
    "[3,2]. Source code in quotes also works, as in 'MaxPool2d(3, stride=2)' or "
    f"caffe 'pool: MAX kernel_size: 3'. The systems are {', '.join(SYSTEMS)}."
)


def parse_system(text: str) -> str:
    """Return the system that `text` names. Unlike click.Choice, the error is a single line."""
    return validation.parse_choice("--to", text, SYSTEMS)


def parse_layer(tokens: tuple[str, ...]) -> Layer:
    """Parse `tokens` as the text of one layer. Raise UsageError or InvalidArgumentError."""
    if not split_system(" ".join(tokens))[1]:
        example = "torch max_pool2d kernel_size=3 stride=2"
        raise click.UsageError(f"a layer is SYSTEM OP NAME=VALUE..., as in: {example}")
    try:
        return layer(" ".join(tokens))
    except InvalidArgumentError as error:
        if error.field != LAYER_FIELD:
            raise
        raise click.UsageError(str(error)) from error


def parse_assignments(tokens: tuple[str, ...]) -> dict[str, str]:
    """Parse NAME=VALUE `tokens`. Raise UsageError for a malformed token or a duplicate name."""
    values: dict[str, str] = {}
    for token in tokens:
        name, _, text = token.rpartition("=")
        if not name or not text:
            raise click.UsageError(f"{token[:60]!r} is not NAME=VALUE")
        if name in values:
            raise click.UsageError(f"{name[:60]!r} is given twice")
        values[name] = text
    return values


def format_layer(layer: Layer) -> str:
    """Format `layer` in the syntax that `parse_layer` reads."""
    assignments = (f"{name}={_format_value(value)}" for name, value in layer.params)
    return " ".join([layer.system, layer.op, *assignments])


def _format_value(value: object) -> str:
    if isinstance(value, str):
        return value
    if value == float("inf") or value == float("-inf"):
        return str(value)
    text = json.dumps(value, separators=(",", ":"))
    is_flat_list = text.count("[") == 1 and "," in text
    return text[1:-1] if is_flat_list else text


def encode_layer(layer: Layer) -> dict[str, Any]:
    """Return `layer` as a JSON object with the keys system, op and params."""
    infinities = (float("inf"), float("-inf"))  # Encoded as strings, which the dialects parse.
    params = {name: str(value) if value in infinities else value for name, value in layer.params}
    return {"system": layer.system, "op": layer.op, "params": params}


def parse_shape(text: str) -> Shape:
    """Parse `text` as sizes separated by commas or x. Raise BadParameter if it is malformed."""
    contents = text.strip().removeprefix("torch.Size").removeprefix("TensorShape").strip("()[], ")
    sizes = re.split(r"\s*[,xX]\s*", contents)
    if sizes[0].lower() in ("-1", "none", "null", "?"):  # Any batch size.
        sizes[0] = "1"
    if not all(re.fullmatch(r"[0-9]{1,19}", size) for size in sizes):
        raise click.BadParameter(f"{text[:60]!r} is not a shape such as 1,64,112,112")
    return tuple(map(int, sizes))


def add_layer_argument(command: Command) -> Command:
    """Add the variadic `layer` argument to `command`."""
    return click.argument(
        "layer",
        nargs=-1,
        metavar="SYSTEM OP [NAME=VALUE]...",
        callback=lambda context, parameter, tokens: parse_layer(tokens),
    )(command)


def add_input_options(command: Command) -> Command:
    """Add --shape and --dtype to `command`."""
    shape_option = click.option(
        "--shape",
        required=True,
        type=parse_shape,
        metavar="SIZES",
        help="The input's shape in the layer's own layout, as in 1,64,112,112.",
    )
    dtype_option = click.option(
        "--dtype", default="float32", show_default=True, help="The input's dtype."
    )
    return shape_option(dtype_option(command))


def add_json_option(command: Command) -> Command:
    """Add --json to `command`, as the parameter `as_json`."""
    return click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")(command)


def escape_control_characters(text: str) -> str:
    """Return `text` with non-printable characters escaped, so that it is safe for a terminal."""
    return "".join(
        char if char.isprintable() else char.encode("unicode_escape").decode() for char in text
    )


def format_table(rows: list[list[str]]) -> list[str]:
    """Return one line for each of `rows`, with left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
