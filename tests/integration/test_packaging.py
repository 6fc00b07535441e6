"""Installation tests: each distribution, in a fresh virtual environment outside the checkout."""

import importlib.resources
import os
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest

from support.servers import Server

ROOT = Path(__file__).parents[2]
CLIENT_SCRIPT = (
    "import sys, poolserve_client as p;"
    "print(p.Client(sys.argv[1]).max_pool([[[1., 3., 2., 0.]]], 2).ravel().tolist())"
)
EXPECTED_OUTPUT = "[3.0, 2.0]"
MINIMUM_VERSION_SUITES = [
    "unit/test_inspect.py",
    "unit/test_local.py",
    "integration/test_client.py",
    "integration/test_fork.py",
    "integration/test_fuzz.py",
    "integration/test_interrupts.py",
    "integration/test_isolation.py",
    "integration/test_logging.py",
    "integration/test_server_lifecycle.py",
    "integration/test_service.py",
    "integration/test_shared_memory.py",
    "integration/test_soak.py",
]


def create_environment(directory, *requirements, constraints=ROOT / "constraints.txt"):
    """Install `requirements` in a new virtual environment, and return its interpreter."""
    venv.create(directory)
    python = directory / "bin" / "python"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile"]
    subprocess.run([*pip, "--constraint", constraints, *requirements], check=True)
    return python


def list_proto_files(directory):
    return sorted(path.relative_to(directory) for path in directory.glob("**/*.proto"))


def check_installed_proto_files(environment_directory):
    (directory,) = environment_directory.glob("lib/*/site-packages/poolserve_client/protos")
    assert not directory.is_symlink()
    assert list_proto_files(directory) == list_proto_files(ROOT / "protos")


def run_client(python, address, directory, **variables):
    command = [python, "-c", CLIENT_SCRIPT, address]
    environment = os.environ | variables
    return subprocess.check_output(command, cwd=directory, env=environment, text=True).strip()


def read_minimum_versions():
    """Return a `name==version` pin for the lower bound of each CPU dependency."""
    server, client = (
        tomllib.loads((directory / "pyproject.toml").read_text())["project"]
        for directory in (ROOT, ROOT / "client")
    )
    requirements = {
        *server["dependencies"],
        *server["optional-dependencies"]["onnx"],
        *client["dependencies"],
        *client["optional-dependencies"]["loadtest"],
    }
    return sorted(requirement.split(",")[0].replace(">=", "==") for requirement in requirements)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_server_handles_a_request(tmp_path, monkeypatch, source):
    requirement = f"git+file://{ROOT}"
    if source == "wheel":
        build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, ROOT]
        subprocess.run(build, check=True)
        (requirement,) = tmp_path.glob("*.whl")
    python = create_environment(tmp_path / "venv", requirement)
    assert len(list(tmp_path.glob("venv/lib/*/site-packages/poolserve*/py.typed"))) == 2
    check_installed_proto_files(tmp_path / "venv")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("support.servers.POOLSERVE_COMMAND", [python.with_name("poolserve")])
    with Server() as server:
        assert run_client(python, server.address, tmp_path) == EXPECTED_OUTPUT


@pytest.mark.slow
def test_client_installs_without_llvmlite(tmp_path, server):
    python = create_environment(tmp_path / "venv", ROOT / "client")
    assert not list(tmp_path.glob("venv/lib/*/site-packages/llvmlite"))
    check_installed_proto_files(tmp_path / "venv")
    assert run_client(python, server.address, tmp_path) == EXPECTED_OUTPUT


@pytest.mark.slow
def test_suites_pass_on_the_declared_minimum_versions(tmp_path):
    constraints = tmp_path / "minimum-versions.txt"
    constraints.write_text("\n".join(read_minimum_versions()))
    test_tools = ["cryptography", "hypothesis", "pytest", "pytest-timeout"]
    python = create_environment(
        tmp_path / "venv", f"{ROOT}[onnx]", *test_tools, constraints=constraints
    )
    paths = [ROOT / "tests" / suite for suite in MINIMUM_VERSION_SUITES]
    subprocess.run([python, "-m", "pytest", "--quiet", *paths], check=True)


def test_package_resources_include_the_proto_files():
    assert list_proto_files(importlib.resources.files("poolserve_client") / "protos") == [
        Path("inference/inference.proto"),
        Path("poolserve/v1/pooling.proto"),
    ]


def test_client_works_with_minimum_protobuf_and_grpcio(tmp_path, server):
    python = ROOT / ".venv-stubs" / "bin" / "python"
    if not python.exists():
        pytest.skip(".venv-stubs does not exist: `make test` creates it")
    output = run_client(python, server.address, tmp_path, PYTHONPATH=str(ROOT / "client"))
    assert output == EXPECTED_OUTPUT
