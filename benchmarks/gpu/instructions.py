"""Instructions per byte and load width of the GPU kernels, from their disassembly. It needs no GPU.

An H100 issues about 10 thread-instructions per byte of memory traffic, so a kernel above
MAX_INSTRUCTIONS_PER_BYTE cannot stay near the memory bandwidth. Each thread is charged for every
instruction outside a loop, even if it skips some. A loop is charged in proportion to the bytes it
loads, which is valid only where windows do not overlap; elsewhere the kernels have no loop.
The loop that repairs an overflow is not charged.
"""

import argparse
import concurrent.futures
import importlib.util
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from poolserve.engine.compiler import CUDA_TARGETS, compile_to_assembly
from poolserve.kernels.heuristics.gpu import compute_grid
from poolserve.kernels.planner import create_plan, get_program_key
from poolserve_client.job import Operation, create_job

from .. import cases
from ..tables import print_header, print_row

MAX_INSTRUCTIONS_PER_BYTE = 7
INPUT_BYTES = 64 << 20
LOAD_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}


class Analysis(NamedTuple):
    instructions_per_byte: float
    widest_load_bytes: int
    register_count: int
    schedule: str


def find_tool(name):
    """Return a program of NVIDIA's wheels, or its bare name for a search of PATH."""
    directories = importlib.util.find_spec("nvidia").submodule_search_locations
    return next(
        (path for directory in directories for path in Path(directory).glob(f"*/bin/{name}")), name
    )


def disassemble(kernel):
    """Return the kernel's sm_90 instructions and labels, and its register count."""
    with tempfile.TemporaryDirectory() as directory:
        options = {"cwd": directory, "capture_output": True, "text": True, "check": True}
        Path(directory, "kernel.ptx").write_text(compile_to_assembly(kernel))
        command = [find_tool("ptxas"), "-arch=sm_90", "-v", "kernel.ptx", "-o", "kernel.cubin"]
        register_count = re.search(r"Used (\d+) reg", subprocess.run(command, **options).stderr)[1]
        listing = subprocess.run([find_tool("nvdisasm"), "-c", "kernel.cubin"], **options).stdout
    lines = re.findall(r"^(\.L_x_\d+):|/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", listing, re.MULTILINE)
    lines = [label or instruction for label, instruction in lines]
    last_exit = max(index for index, line in enumerate(lines) if line.endswith("EXIT"))
    return lines[: last_exit + 1], int(register_count)


def get_load_bytes(instruction, opcodes="LDG|LDGSTS|LDS"):
    if not (match := re.search(rf"\b(?:{opcodes})((?:\.\w+)*) ", instruction)):
        return 0
    return next((LOAD_BYTES[suffix] for suffix in match[1].split(".") if suffix in LOAD_BYTES), 4)


def find_loops(lines):
    branches = [(index, re.search(r"BRA.*(\.L_x_\d+)", line)) for index, line in enumerate(lines)]
    return [
        range(lines.index(match[1]), end + 1)
        for end, match in branches
        if match and match[1] in lines[:end]
    ]


def count_thread_instructions(lines, input_bytes_per_thread):
    # Loops with float64 arithmetic repair a sum, and run only after an overflow.
    repairs = [loop for loop in find_loops(lines) if any("DADD" in lines[index] for index in loop)]
    lines = [line for index, line in enumerate(lines) if not any(index in loop for loop in repairs)]
    loops, loop_costs = find_loops(lines), []
    for loop in loops:
        body = [lines[index] for index in loop if not lines[index].startswith(".")]
        is_innermost = not any(
            other != loop and other[0] in loop and other[-1] in loop for other in loops
        )
        if is_innermost and (loaded_bytes := sum(map(get_load_bytes, body))):
            loop_costs.append(len(body) / loaded_bytes)
    count = sum(not line.startswith(".") for line in lines)
    return count + max(loop_costs, default=0) * input_bytes_per_thread


def analyze_case(case):
    case = case.scale_batch(INPUT_BYTES)
    job = create_job(Operation.POOL, case.pooling, case.memory_shape, case.dtype)
    launches, temporaries = create_plan(CUDA_TARGETS[80], get_program_key(job))
    # A third launch only checks the outputs for an overflow.
    input_sizes = [job.inputs[0].nbytes, *(job.batch_size * size for size in temporaries), 0]
    instruction_count, analyses = 0, []
    for launch, input_bytes in zip(launches, input_sizes, strict=False):
        kernel = launch.with_index_bits(32).specialize_shape()
        lines, register_count = disassemble(kernel)
        grid = compute_grid(kernel, launch.shape, job.batch_size)
        threads = grid.block_count * grid.block_threads
        instruction_count += threads * count_thread_instructions(lines, input_bytes / threads)
        widest_load_bytes = max(get_load_bytes(line, "LDG|LDGSTS") for line in lines)
        analyses.append((widest_load_bytes, register_count, describe_schedule(launch)))
    return Analysis(instruction_count / job.nbytes, *analyses[0])


def describe_schedule(launch):
    schedule = launch.generic_kernel.schedule
    text = f"{schedule.name.removeprefix('gpu_')} {'x'.join(map(str, schedule.thread_tile))}"
    staging = "" if schedule.split_axis is None else f", staged on axis {schedule.split_axis}"
    return f"{text}, {schedule.lanes} lanes, {launch.shape.block_threads} threads{staging}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression that selects cases")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the random shapes")
    arguments, summary = parser.parse_args(), []
    groups = cases.get_gpu_groups(arguments.seed)
    with concurrent.futures.ProcessPoolExecutor() as processes:
        for group in (*cases.GPU_DTYPES, "random shapes"):
            selected = [
                case for case in groups[group] if re.search(arguments.only, f"{group} {case.label}")
            ]
            if not selected:
                continue
            print_header(group, "instructions per byte", "widest load", "registers", "schedule")
            analyses = list(processes.map(analyze_case, selected))
            for case, analysis in zip(selected, analyses, strict=True):
                print_row(case.label, *analysis)
            counts = [analysis.instructions_per_byte for analysis in analyses]
            above_count = sum(count > MAX_INSTRUCTIONS_PER_BYTE for count in counts)
            narrow_count = sum(analysis.widest_load_bytes < 16 for analysis in analyses)
            summary.append((group, len(selected), max(counts), above_count, narrow_count))
    print_header(
        "group", "kernels", "worst", f"above {MAX_INSTRUCTIONS_PER_BYTE}", "no 16-byte load"
    )
    for row in summary:
        print_row(*row)


if __name__ == "__main__":
    main()
