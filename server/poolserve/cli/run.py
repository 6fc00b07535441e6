"""`poolserve run`: pools a .npy file in chunks, locally or on a server."""

import contextlib
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import Progress

from poolserve_client import Layer
from poolserve_client.job import Device
from poolserve_client.security_options import EXISTING_FILE, SecurityOptions, add_security_options

from .. import pool
from ..porting.comparison import resolve_pooling
from ..porting.semantics import format_shape
from . import npy, options
from .chunks import split_pooling
from .serve import parse_byte_size


@click.command(epilog=options.LAYER_HELP)
@click.argument("input_path", metavar="IN.npy", type=EXISTING_FILE)
@click.argument("output_path", metavar="OUT.npy", type=click.Path(dir_okay=False, path_type=Path))
@options.add_layer_argument
@click.option("--device", type=click.Choice(Device, case_sensitive=False), default="auto")
@click.option(
    "--chunk-bytes",
    type=parse_byte_size,
    default="16MiB",
    show_default=True,
    help="The approximate size of each chunk.",
)
@click.option("--server", metavar="HOST:PORT", help="Run on this server, not in this process.")
@click.option(
    "--timeout", default=60.0, show_default=True, help="Time limit per chunk, in seconds."
)
@add_security_options
@options.add_json_option
def command(
    input_path: Path,
    output_path: Path,
    layer: Layer,
    device: str,
    chunk_bytes: int,
    server: str | None,
    timeout: float,
    as_json: bool,
    **security_flags: Any,
) -> None:
    """Pool a .npy file of any size, and write the output to a .npy file.

    OUT.npy is replaced atomically, and may be the same file as IN.npy.

    \b
    Examples:
      poolserve run in.npy out.npy torch max_pool2d kernel_size=3 stride=2
      poolserve run in.npy out.npy onnx GlobalAveragePool --server localhost:50051
    """
    x = npy.open_memory_map(input_path)
    resolved = resolve_pooling(layer, x.shape, x.dtype)
    console = Console(stderr=True)
    with (
        _exit_on_sigterm(),
        _open_backend(
            server, timeout, SecurityOptions.from_parameters(security_flags)
        ) as pool_chunk,
        npy.write_atomically(output_path, resolved.result_shape, resolved.output_dtype) as y,
        Progress(console=console, transient=True, disable=not console.is_terminal) as progress,
    ):
        task = progress.add_task("Pooling", total=y.size)
        for chunk in split_pooling(resolved, chunk_bytes):
            output_view = y.reshape(resolved.output_shape)[chunk.output_slices]
            pool_chunk(x[chunk.input_slices], chunk.pooling, out=output_view, device=device)
            progress.advance(task, output_view.size)
    report = {
        "output": str(output_path),
        "shape": resolved.result_shape,
        "dtype": resolved.output_dtype,
    }
    summary = options.escape_control_characters(
        f"{output_path}: {resolved.output_dtype} {format_shape(resolved.result_shape)}"
    )
    click.echo(json.dumps(report) if as_json else summary)


@contextlib.contextmanager
def _open_backend(
    server: str | None, timeout: float, security: SecurityOptions
) -> Iterator[Callable[..., object]]:
    """Yield the `pool` function of a client of `server`, or the local one if `server` is None."""
    if server is None:
        if security.uses_tls:
            raise click.UsageError("the --tls options require --server")
        yield pool
        return
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC's log would duplicate the error.
    from poolserve_client import Client

    tls, token = security.load_tls(), security.read_token()
    with Client(server, tls=tls, token=token, timeout=timeout) as client:
        yield client.pool


@contextlib.contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Convert SIGTERM to SystemExit, so that the temporary output file is deleted."""
    previous_handler = signal.signal(
        signal.SIGTERM, lambda signal_number, frame: sys.exit(128 + signal_number)
    )
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
