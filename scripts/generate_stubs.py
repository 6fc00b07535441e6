"""Write the gRPC stubs, or with --check fail if the committed ones are stale."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent


class StubSpec(NamedTuple):
    proto_path: str
    directory: str
    kinds: tuple[str, ...]
    replacements: dict[str, str]  # Applied to the generated text.


STUB_SPECS = [
    StubSpec(
        "poolserve/v1/pooling.proto",
        "client/poolserve_client/wire",
        ("python", "pyi", "grpc_python"),
        {
            "from poolserve.v1 import": "from . import",
            "'poolserve.v1.pooling_pb2'": "'poolserve_client.wire.pooling_pb2'",
        },
    ),
    StubSpec(
        "inference/inference.proto",
        "server/poolserve/service/frontends/inference",
        ("python", "pyi"),
        {
            "'inference.inference_pb2'": "__name__",
            # tritonclient and kserve define the same message names in the default pool.
            "_descriptor_pool.Default()": "_descriptor_pool.DescriptorPool()",
            "from google.protobuf.internal import containers": (
                "# mypy: ignore-errors\nfrom google.protobuf.internal import containers"
            ),
        },
    ),
]


def generate_stubs(spec: StubSpec) -> Iterator[tuple[Path, str]]:
    """Run protoc, and yield the destination path and the text of each stub."""
    with tempfile.TemporaryDirectory() as output_directory:
        output_flags = [f"--{kind}_out={output_directory}" for kind in spec.kinds]
        protoc = [sys.executable, "-m", "grpc_tools.protoc", "-Iprotos", *output_flags]
        subprocess.run([*protoc, spec.proto_path], cwd=ROOT, check=True)
        for path in Path(output_directory).rglob("*.py*"):
            text = path.read_text()
            for old_text, new_text in spec.replacements.items():
                text = text.replace(old_text, new_text)
            yield ROOT / spec.directory / path.name, text


for path, text in [stub for spec in STUB_SPECS for stub in generate_stubs(spec)]:
    if "--check" not in sys.argv:
        path.write_text(text)
    elif path.read_text() != text:
        sys.exit(f"{path.relative_to(ROOT)} is stale: run `make stubs`")
