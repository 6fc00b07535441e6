"""The examples in the README and docs/ run unmodified, and the tables match the code."""

import dataclasses
import importlib
import re
import shlex
import subprocess
from pathlib import Path

import click
import pytest

from poolserve.cli import COMMANDS
from poolserve.service import metrics, settings
from poolserve_client.core.descriptor import FIELD_DEFAULTS
from support.servers import POOLSERVE_COMMAND

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
parametrize_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def find_code_blocks(page, *languages):
    """Return the language and the text of each fenced block, or of those in `languages`."""
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)
    return [block for block in blocks if block[0] in languages or not languages]


def find_shell_commands(program):
    """Return the arguments of each call of `program` in the `sh` blocks, which are not run."""
    blocks = [block for page in PAGES for _, block in find_code_blocks(page, "sh")]
    lines = re.findall(rf"^{program} (.*)", "".join(blocks).replace("\\\n", " "), re.M)
    assert lines, f"no sh block calls {program}"
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if find_code_blocks(page, "python", "console")],
    ids=lambda page: page.name,
)
def test_doc_examples_run(page, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for language, text in find_code_blocks(page, "python", "console"):
        block = text.replace("localhost:50051", server.address)
        if language == "python":
            exec(compile(block, page.name, "exec"), namespace)
            continue
        commands = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.M)
        assert commands, f"a console block has no command: {block}"
        for command, expected_output in commands:
            program, *arguments = shlex.split(command)
            assert program == "poolserve"
            streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            assert (
                subprocess.run([*POOLSERVE_COMMAND, *arguments], **streams).stdout
                == expected_output
            )


def test_code_blocks_use_known_languages():
    languages = {language for page in PAGES for language, _ in find_code_blocks(page)}
    assert languages - {"json", "text", "toml", "yaml"} == {"console", "python", "sh"}


@pytest.mark.parametrize("arguments", find_shell_commands("poolserve"), ids=" ".join)
def test_shell_examples_use_existing_options(arguments):
    name, *options = arguments
    command = importlib.import_module(COMMANDS[name]).command
    command.make_parser(click.Context(command)).parse_args(options)


def test_shell_examples_use_existing_make_targets():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    tokens = {token for arguments in find_shell_commands("make") for token in arguments}
    assert {token for token in tokens if "=" not in token} <= set(targets)


@parametrize_page
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_flag_metric_and_field_is_documented():
    operations, descriptor = (
        (ROOT / "docs" / f"{name}.md").read_text() for name in ("operations", "descriptor")
    )
    flags = [settings.get_flag_name(field.name) for field in dataclasses.fields(settings.Settings)]
    names = flags + [family.name for family in metrics.FAMILIES]
    assert [name for name in names if f"`{name}" not in operations] == []
    assert [field for field in FIELD_DEFAULTS if f"`{field}`" not in descriptor] == []
