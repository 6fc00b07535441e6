"""Rejects misspelt POOLSERVE_* variables, which would silently leave a setting at its default."""

import dataclasses
import difflib
import re
from collections.abc import Mapping

from poolserve_client.core.errors import InvalidArgumentError

from .settings import Settings

PREFIX = "POOLSERVE_"
MISSPELT_PREFIX_SIMILARITY = 0.9

# Matched against NAME=VALUE. Kubernetes injects the last three kinds for each Service whose name
# is "poolserve" or starts with "poolserve-".
_NON_SETTING_PATTERN = re.compile(
    r"""POOLSERVE_(
        TEST_\w+=
        | PORT= | \w+_PORT=(tcp|udp|sctp)://
        | (\w+_)?SERVICE_(HOST|PORT(_\w+)?)=
        | (\w+_)?PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?=
    )""",
    re.VERBOSE,
)


def get_variable_name(setting_name: str) -> str:
    """Return the environment variable for the `Settings` field `setting_name`."""
    return PREFIX + setting_name.upper()


def check_environment(environment: Mapping[str, str]) -> None:
    """Raise InvalidArgumentError for the first unknown POOLSERVE_* variable in `environment`.

    The message omits the value, which may be a secret.
    """
    known_names = [get_variable_name(field.name) for field in dataclasses.fields(Settings)]
    known_names.append("POOLSERVE_CPU")  # Read by the engine.
    for name, value in sorted(environment.items()):
        if name in known_names or _NON_SETTING_PATTERN.match(f"{name}={value}"):
            continue
        cutoff = 0 if name.upper().startswith(PREFIX) else MISSPELT_PREFIX_SIMILARITY
        for nearest_name in difflib.get_close_matches(name.upper(), known_names, 1, cutoff):
            message = f"unknown environment variable {name}: the nearest setting is {nearest_name}"
            raise InvalidArgumentError(message, name)
