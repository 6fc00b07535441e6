"""`poolserve serve`. Its flags are the fields of `Settings`."""

import dataclasses
import os
import re
import signal
import socket
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ..service.environment import check_environment, get_variable_name
from ..service.settings import Settings, create_settings, get_flag_name

_UNIT_MULTIPLIERS = {
    "": 1,
    "k": 10**3,
    "m": 10**6,
    "g": 10**9,
    "ki": 2**10,
    "mi": 2**20,
    "gi": 2**30,
}


def parse_byte_size(text: str | int) -> int:
    """Return the byte count of `text`, such as 65536 or 64MiB."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(|[kmg]i?)b?", str(text).strip().lower())
    if not match:
        raise click.BadParameter(f"{text!r} is not a size such as 65536 or 64MiB")
    return int(float(match[1]) * _UNIT_MULTIPLIERS[match[2]])


def _create_option(setting: dataclasses.Field[Any]) -> click.Option:
    option_type: Any = Path if setting.default is None else setting.type
    if "bytes" in setting.name:
        option_type = parse_byte_size
    return click.Option(
        [get_flag_name(setting.name)],
        type=option_type,
        default=setting.default,
        is_flag=option_type is bool,
        help=setting.metadata["help"],
        envvar=get_variable_name(setting.name),
        show_default=True,
    )


def _check_platform() -> None:
    for module, name in ((socket, "AF_UNIX"), (signal, "SIGHUP")):
        if not hasattr(module, name):
            raise click.ClickException(
                f"serve is supported on Linux: this system lacks {module.__name__}.{name}"
            )


@click.command(params=[_create_option(setting) for setting in dataclasses.fields(Settings)])
def command(**options: Any) -> None:
    """Run the gRPC server.

    Every flag is also an environment variable: --max-wait-ms is POOLSERVE_MAX_WAIT_MS.
    Under a cgroup memory limit, the default byte limits are reduced to fit it.

    \b
    Examples:
      poolserve serve
      poolserve serve --models models.toml
      poolserve serve --workers 4 --device cuda --max-queued-bytes 2GiB
      poolserve serve --listen 0.0.0.0:50051 --tls-cert server.pem --tls-key server.key
    """
    _check_platform()
    check_environment(os.environ)
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # gRPC logs per connection, and not as JSON.
    from ..engine.cgroup import read_memory_limit
    from ..service.supervisor import run_server

    get_source = click.get_current_context().get_parameter_source
    values = {
        name: value
        for name, value in options.items()
        if get_source(name) is not ParameterSource.DEFAULT
    }
    run_server(create_settings(values, read_memory_limit()))
    os._exit(0)  # Do not join threads that are still running after the grace period.
