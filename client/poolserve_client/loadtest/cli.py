"""`poolserve loadtest`: builds a plan from the flags, runs it, and reports the results."""

import dataclasses
import json
import os
from types import SimpleNamespace
from typing import Any

import click
import rich

from ..client import Client
from ..core.errors import InvalidArgumentError, PoolError, make_invalid_argument_error
from ..security_options import SecurityOptions, add_security_options
from . import report
from .options import PARAMETERS
from .plan import Plan, Stage
from .sweep import run_sweep
from .worker_pool import WorkerPool
from .workloads import parse_workloads

DEFAULT_CONCURRENCY = 8


@click.command(params=PARAMETERS, context_settings={"help_option_names": ["-h", "--help"]})
@add_security_options
def command(**parameters: Any) -> None:
    """Send load to a server, verify every output, and report throughput and latency.

    ADDRESS is HOST:PORT or unix:PATH, and localhost:50051 by default. A list of concurrencies or
    rates is a sweep. The exit code is 1 after an incorrect output, a failed call, a p99 above
    --max-p99, or a concurrency that the load generator could not sustain.

    A workload's keys are shape, batch, op (max, min, avg, sum, l2), window, stride, padding,
    rounding, layout, dtype and weight.

    \b
    Examples:
      poolserve loadtest
      poolserve loadtest -w resnet50-stem -c 1,4,16,64 --plot sweep.png
      poolserve loadtest pool.example:50051 --tls -w mixed --rate 500 --max-p99 20
      poolserve loadtest -w lenet,weight=9 -w vgg16,batch=8 -p 2 --json
      poolserve loadtest -w shape=1x64x56x56,op=avg,window=3,stride=2,dtype=float16
    """
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC's log would duplicate the errors.
    flags = SimpleNamespace(**parameters)
    try:
        plan, stages = _create_plan(flags), _create_stages(flags)
    except InvalidArgumentError as error:
        raise click.UsageError(str(error)) from error
    try:
        with WorkerPool(plan, flags.processes) as workers:
            results = run_sweep(workers, stages, flags.warmup)
        failures = list(report.find_failures(results, flags.max_p99))
        _write_results(flags, plan, results, failures)
    except (PoolError, OSError) as error:
        raise click.ClickException(str(error)) from error
    if failures:
        raise click.ClickException("; ".join(failures))


def _create_plan(flags: SimpleNamespace) -> Plan:
    security = SecurityOptions.from_parameters(vars(flags))
    client = Client(
        flags.address,
        timeout=flags.timeout,
        shared_memory=flags.shared_memory,
        tls=security.load_tls(),
        token=security.read_token(),
    )
    workloads = parse_workloads(flags.workload)
    return Plan(
        client=client, workloads=workloads, inputs_per_workload=flags.inputs, seed=flags.seed
    )


def _create_stages(flags: SimpleNamespace) -> list[Stage]:
    if flags.rate and flags.concurrency:
        raise click.UsageError("use --concurrency (closed loop) or --rate (open loop), not both")
    if flags.rate:
        flag, loads = "--max-backlog", [(flags.max_backlog, rate) for rate in flags.rate]
    else:
        levels = flags.concurrency or [max(DEFAULT_CONCURRENCY, flags.processes)]
        flag, loads = "--concurrency", [(level, None) for level in levels]
    for in_flight, _ in loads:
        if in_flight < flags.processes:
            raise make_invalid_argument_error(
                flag, in_flight, f"must be at least --processes, {flags.processes}"
            )
    return [
        Stage(seconds=flags.duration, in_flight=in_flight, rate=rate) for in_flight, rate in loads
    ]


def _write_results(
    flags: SimpleNamespace, plan: Plan, results: list[report.StageResult], failures: list[str]
) -> None:
    title = f"{' + '.join(flags.workload)} on {flags.address}"
    document = {
        "address": flags.address,
        "processes": flags.processes,
        "workloads": [dataclasses.asdict(workload) for workload in plan.workloads],
        "stages": [dataclasses.asdict(result) for result in results],
        "faults": failures,
    }
    json_text = json.dumps(document, indent=2)
    click.echo(json_text if flags.as_json else title)
    if not flags.as_json:
        rich.print(report.create_table(results))
    if flags.output:
        flags.output.write_text(f"{json_text}\n")
    if flags.plot_path:
        report.save_plot(results, title, flags.plot_path)
