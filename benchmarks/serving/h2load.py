"""Times unary gRPC calls from `h2load`, an HTTP/2 client in C that favours no server."""

import re
import subprocess
import tempfile

from .load_generator import TIMEOUT_SECONDS, ClientConfig, compute_expected_output


def measure_unary_calls(
    target: str, path: str, message: bytes, config: ClientConfig, seconds: float
) -> dict[str, float]:
    """Send `message` to the method at `path` on one connection, and return the call rate.

    h2load does not read gRPC's status, so the bytes received show that every call succeeded.
    """
    output_bytes = compute_expected_output(config.x).nbytes
    with tempfile.NamedTemporaryFile() as body:
        body.write(b"\0" + len(message).to_bytes(4, "big") + message)
        body.flush()

        def run_calls(call_count: int) -> float:
            command = ["h2load", f"--requests={call_count}", f"--data={body.name}"]
            command += [f"--max-concurrent-streams={config.in_flight}", "--header=te: trailers"]
            command += ["--header=content-type: application/grpc", f"http://{target}{path}"]
            report = subprocess.check_output(command, text=True, timeout=TIMEOUT_SECONDS)
            assert int(re.findall(r"\((\d+)\) data", report)[0]) >= call_count * output_bytes, (
                report
            )
            return float(re.findall(r"([\d.]+) req/s", report)[0])

        rate = run_calls(config.in_flight)
        for duration in (seconds / 8, seconds / 4, seconds):  # The first two warm up.
            rate = run_calls(max(round(rate * duration), 2 * config.in_flight))
    return {"requests_per_s": rate}
