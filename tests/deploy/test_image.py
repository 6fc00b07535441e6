"""Builds each image with buildah, and serves from it on a read-only file system. Needs root.

Where the base image cannot be pulled, name a local substitute in POOLSERVE_TEST_BASE_IMAGE.
"""

import json
import os
import signal
import subprocess
import uuid
from pathlib import Path

import psutil
import pytest

from support.servers import wait_until
from support.subprocesses import (
    REPOSITORY_ROOT,
    find_free_ports,
    requires_programs,
    run_command,
    start_process,
)

BUILDAH = ["buildah", "--storage-driver=vfs"]
CA_BUNDLE_PATH = Path("/etc/ssl/certs/ca-certificates.crt")
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), requires_programs("buildah")]


@pytest.fixture(params=["cpu", "cuda"])
def container(request):
    name = f"poolserve-test-{uuid.uuid4().hex}"
    flags = ["--format=docker", "--isolation=chroot", f"--target={request.param}", f"--tag={name}"]
    if base := os.environ.get("POOLSERVE_TEST_BASE_IMAGE"):
        flags += [f"--build-arg=BASE_IMAGE={base}", "--pull-never"]
    if CA_BUNDLE_PATH.exists():  # The host may use a package mirror with a private CA.
        flags.append(f"--volume={CA_BUNDLE_PATH}:{CA_BUNDLE_PATH}:ro")
    run_command(*BUILDAH, "build", *flags, REPOSITORY_ROOT)
    run_command(*BUILDAH, "from", "--pull-never", f"--name={name}", name)
    yield name
    run_command(*BUILDAH, "rm", name)
    run_command(*BUILDAH, "rmi", name)


def test_image_serves_as_non_root_on_a_read_only_file_system(container, tmp_path):
    config = json.loads(run_command(*BUILDAH, "inspect", container))["Docker"]["config"]
    port, admin_port = find_free_ports(2)
    # buildah has no read-only mode, so mount each writable directory read-only.
    mounts = [f"--volume={tmp_path}:{path}:ro" for path in ("/tmp", "/var/tmp", "/run/poolserve")]
    run_prefix = [
        *[*BUILDAH, "run", "--isolation=chroot", *mounts],
        f"--env=POOLSERVE_LISTEN=127.0.0.1:{port}",
        f"--env=POOLSERVE_METRICS_LISTEN=127.0.0.1:{admin_port}",
        *[container, "--"],
    ]

    def is_healthy():
        command = [*run_prefix, *config["Healthcheck"]["Test"][1:]]
        return subprocess.run(command, capture_output=True).returncode == 0

    assert not is_healthy()
    with start_process(*run_prefix, *config["Entrypoint"], *config["Cmd"]) as runner:
        wait_until(is_healthy)
        server = psutil.Process(runner.pid).children(recursive=True)[-1]
        try:
            assert server.uids().effective == 10001
            arguments = ["loadtest", f"127.0.0.1:{port}", "--duration=1", "--json"]
            report = json.loads(run_command(*run_prefix, "poolserve", *arguments))
            assert report["stages"][0]["ok"] > 0
        finally:
            server.send_signal(signal.SIGTERM)
        assert runner.wait(40) == 0
