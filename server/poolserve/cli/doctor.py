"""`poolserve doctor`."""

import importlib.metadata
import json
import mmap
import platform

import click

from poolserve_client import __version__
from poolserve_client.core.errors import DeviceError
from poolserve_client.job import Device

from ..engine.cpu import CpuBackend
from ..engine.cuda import CudaDriver
from ..engine.device_router import DeviceRouter
from ..engine.gpu import GpuBackend
from ..service.memfd import open_sealed_memfd

REPORTED_LIBRARIES = ("numpy", "llvmlite", "grpcio", "protobuf")
REPORTED_CPU_FEATURES = ("sse4.2", "avx2", "f16c", "avx512f", "avx512bw", "neon")


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(as_json: bool) -> None:
    """Show versions, the CPU's features, and whether shared memory and CUDA work.

    \b
    Examples:
      poolserve doctor
      CUDA_VISIBLE_DEVICES=1 poolserve doctor --json
    """
    cpu = CpuBackend()
    cpu_features = cpu.target.features.split(",")
    report: dict[str, object] = {"poolserve": __version__, "python": platform.python_version()}
    report |= {library: importlib.metadata.version(library) for library in REPORTED_LIBRARIES}
    report |= {
        "cpu": cpu.target.cpu,
        "cpu_features": " ".join(
            name for name in REPORTED_CPU_FEATURES if f"+{name}" in cpu_features
        ),
        "vector_bits": 8 * cpu.target.vector_bytes,
        "threads": cpu.thread_count,
    }
    try:
        with open_sealed_memfd(mmap.PAGESIZE):
            report |= {"shared_memory_works": True, "shared_memory": "sealed memfd"}
    except OSError as error:
        report |= {"shared_memory_works": False, "shared_memory": error.strerror}
    router = DeviceRouter(cpu, on_fallback=lambda reason, detail: None)
    try:
        router.start_gpu(Device.CUDA, lambda: GpuBackend(CudaDriver(0)))
        assert router.gpu is not None
        report |= {"cuda_works": True, "cuda": router.gpu.driver.name}
    except DeviceError as error:
        report |= {"cuda_works": False, "cuda": str(error.__cause__)}
    name_width = max(map(len, report))
    lines = (f"{name:<{name_width}} {value}" for name, value in report.items())
    click.echo(json.dumps(report) if as_json else "\n".join(lines))
