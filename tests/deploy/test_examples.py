"""Runs the examples in docs/other-languages.md as they are written."""

import re
import shutil

import pytest

from support.subprocesses import REPOSITORY_ROOT, requires_programs, run_command

DOCUMENT_TEXT = (REPOSITORY_ROOT / "docs/other-languages.md").read_text()


def run_examples(program, server, working_directory=None):
    blocks = [
        block for block in re.findall(r"```sh\n(.*?)```", DOCUMENT_TEXT, re.S) if program in block
    ]
    script = "".join(blocks).replace("localhost:50051", server.address)
    return run_command("sh", "-ec", script, cwd=working_directory)


@requires_programs("grpcurl")
def test_grpcurl_examples_match_documented_output(server):
    output = "".join(run_examples("grpcurl", server).split())
    for expected in (
        '"DEVICE_CPU"',
        '"SERVING"',
        '"data":"BQM="',
        '["1","64","56","56"]',
        '"raw_output_contents":["BQM="]',
    ):
        assert expected in output


@pytest.mark.slow
@requires_programs("node", "npm")
def test_node_example_matches_documented_output(server, tmp_path):
    for directory in ("examples/node", "protos"):
        shutil.copytree(REPOSITORY_ROOT / directory, tmp_path / directory, symlinks=True)
    [expected_output] = re.findall(r"```text\n(.*?)```", DOCUMENT_TEXT, re.S)
    assert run_examples("npm", server, tmp_path).endswith(expected_output)
