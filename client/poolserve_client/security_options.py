"""The TLS and token flags of the commands that connect to a server. Requires click."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import click

from .core.errors import InvalidArgumentError

if TYPE_CHECKING:
    from .transport.channel import Tls

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

_FILE_OPTIONS = {
    "--tls-ca": "Use TLS, and trust the CA in this PEM file.",
    "--tls-cert": "The client certificate, for mutual TLS.",
    "--tls-key": "The private key of --tls-cert.",
    "--token-file": "Send this file's first bearer token.",
}

CommandT = TypeVar("CommandT", bound=Callable[..., Any])


def add_security_options(command: CommandT) -> CommandT:
    """Return `command` with the flags that `SecurityOptions` reads. Use it as a decorator."""
    for flag, help_text in reversed(_FILE_OPTIONS.items()):
        command = click.option(flag, type=EXISTING_FILE, help=help_text)(command)
    help_text = "Use TLS, and trust the public root certificates."
    return click.option("--tls", is_flag=True, help=help_text)(command)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SecurityOptions:
    """The values of the flags. gRPC is imported only by the methods that read files."""

    tls: bool
    tls_ca: Path | None
    tls_cert: Path | None
    tls_key: Path | None
    token_file: Path | None

    @classmethod
    def from_parameters(cls, parameters: dict[str, Any]) -> Self:
        """Return the security options among `parameters`, a command's keyword arguments."""
        return cls(**{field.name: parameters[field.name] for field in dataclasses.fields(cls)})

    @property
    def uses_tls(self) -> bool:
        """Whether any of the --tls flags is set."""
        return any((self.tls, self.tls_ca, self.tls_cert, self.tls_key))

    def load_tls(self) -> "Tls | bool":
        """Return the `tls` argument of `Client`.

        Raise InvalidArgumentError if a file is invalid, or a certificate or key has no counterpart.
        """
        from .transport.channel import Tls

        if bool(self.tls_cert) != bool(self.tls_key):
            raise InvalidArgumentError("--tls-cert and --tls-key must be given together")
        return self.uses_tls and Tls(ca=self.tls_ca, cert=self.tls_cert, key=self.tls_key)

    def read_token(self) -> str | None:
        """Return the `token` argument of `Client`. Raise InvalidArgumentError on a bad file."""
        from .transport.channel import read_tokens

        return read_tokens(self.token_file)[0] if self.token_file else None
