"""`python -m poolserve_client.loadtest`, for hosts that have the client and no server."""

import sys


def main() -> None:
    """Run the load tester. Print any error as one line, and exit with a nonzero status."""
    try:
        import click

        from .cli import command
    except ModuleNotFoundError as error:
        sys.exit(f"loadtest: {error.name} is missing: install 'poolserve-client[loadtest]'")
    try:
        command.main(prog_name="python -m poolserve_client.loadtest", standalone_mode=False)
    except click.ClickException as error:
        click.echo(f"loadtest: {error.format_message()}", err=True)
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(130)


if __name__ == "__main__":
    main()
