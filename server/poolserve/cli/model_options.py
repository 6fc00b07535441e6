"""The options and the output of the commands that read model files."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click

from poolserve_client import PoolError

from ..porting.inspection import NodeReport, format_symbolic_shape
from ..porting.readers.common import Overrides
from ..porting.readers.loading import parse_overrides
from . import options

FORMATS_HELP = (
    "The suffix selects the format: .prototxt (Caffe), .tflite, .keras, .h5, .hdf5 or .json "
    "(Keras), .pt2 (torch.export), and ONNX otherwise."
)
MODEL_PATH = click.Path(exists=True, dir_okay=False, path_type=Path)


def add_override_options(command: options.Command) -> options.Command:
    """Add --dim and --input to `command`, as the parameters `dim` and `inputs`."""
    dim_option = click.option(
        "--dim", multiple=True, metavar="NAME=SIZE", help="Set a symbolic dimension."
    )
    input_option = click.option(
        "--input",
        "inputs",
        multiple=True,
        metavar="NAME=SIZES",
        help="Set the shape of an input, or of a tensor whose shape cannot be inferred.",
    )
    return dim_option(input_option(command))


def parse_override_options(dim: tuple[str, ...], inputs: tuple[str, ...]) -> Overrides:
    """Parse the values of --dim and --input."""
    sizes = {
        name: _parse_dim_size(name, text) for name, text in options.parse_assignments(dim).items()
    }
    shapes = {
        name: options.parse_shape(text) for name, text in options.parse_assignments(inputs).items()
    }
    return parse_overrides(sizes, shapes)


@contextlib.contextmanager
def report_errors(error_class: type[click.ClickException]) -> Iterator[None]:
    """Raise any error as `error_class`, which sets the exit code. Its message is escaped."""
    try:
        yield
    except (PoolError, OSError) as error:
        raise error_class(options.escape_control_characters(str(error))) from error


def encode_node(node: NodeReport) -> dict[str, Any]:
    """Return `node` as a JSON object."""
    names = ("name", "op", "dtype", "input_shape", "output_shape", "gives_indices")
    report = {name: getattr(node, name) for name in names}
    if layer := node.layer:
        report |= {"layer": options.encode_layer(layer), "words": options.format_layer(layer)}
    return report


def format_signature(node: NodeReport) -> str:
    """Format the dtype and the shapes of `node`, as in float32 1x3x8x8 -> 1x3x4x4."""
    shapes = map(format_symbolic_shape, filter(None, [node.input_shape, node.output_shape]))
    return " ".join(filter(None, [node.dtype, " -> ".join(shapes) or "(unknown shape)"]))


def print_lines(lines: Iterable[str]) -> None:
    """Print `lines`, which may contain text from a model file."""
    click.echo("\n".join(map(options.escape_control_characters, lines)))


def _parse_dim_size(name: str, text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise click.UsageError(f"--dim {name[:60]}={text[:60]!r}: must be an integer") from None
