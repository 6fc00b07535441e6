"""The `poolserve` command. Each subcommand is a module that is imported on first use."""

import importlib
import sys

import click

from poolserve_client import PoolError, __version__

COMMANDS = {
    "serve": "poolserve.cli.serve",
    "run": "poolserve.cli.run",
    "explain": "poolserve.cli.explain",
    "convert": "poolserve.cli.convert",
    "inspect": "poolserve.cli.inspect",
    "diff": "poolserve.cli.diff",
    "loadtest": "poolserve_client.loadtest.cli",
    "doctor": "poolserve.cli.doctor",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        module_name = COMMANDS.get(cmd_name.lower())
        return importlib.import_module(module_name).command if module_name else None


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def root_command() -> None:
    """Pooling with the exact semantics of the framework that you specify.

    \b
    Examples:
      poolserve serve
      poolserve doctor
    """


def main() -> None:
    """Run the command in `sys.argv` and exit. Print any error as one line, without a traceback."""
    try:
        sys.exit(root_command.main(prog_name="poolserve", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        click.echo(f"poolserve: {error.format_message()}", err=True)
        sys.exit(error.exit_code)
    except (PoolError, OSError) as error:
        sys.exit(f"poolserve: {error}")
    except click.Abort:
        sys.exit(130)
