"""The load tester's flags, and the validation of each flag in isolation."""

import math
from pathlib import Path
from typing import Any

import click

from ..client import DEFAULT_ADDRESS
from .workloads import MIXED, PRESETS

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


class _FiniteFloatRange(click.FloatRange):
    """Rejects NaN and infinity, which `click.FloatRange` accepts."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


class _OutputPath(click.Path):
    """An output file, validated before the run so that a bad path cannot lose the results."""

    def __init__(self, *suffixes: str) -> None:
        super().__init__(dir_okay=False, writable=True, path_type=Path)
        self._suffixes = suffixes

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        path = Path(value)
        if str(value).startswith("-"):
            self.fail(f"expected a file name, not {value!r}.", param, ctx)
        if not path.parent.is_dir():
            self.fail(f"the parent directory of {value!r} does not exist.", param, ctx)
        if self._suffixes and path.suffix.lower() not in self._suffixes:
            self.fail(f"{value!r} must end in one of {', '.join(self._suffixes)}.", param, ctx)
        return super().convert(value, param, ctx)


def _create_option(
    flags: str, value_type: Any, default: Any, help: str, **kwargs: Any
) -> click.Option:
    if default is not None:
        kwargs |= {"default": default, "show_default": True}
    return click.Option(flags.split(), type=value_type, help=help, **kwargs)


def _create_list_option(flags: str, item_type: Any, help: str) -> click.Option:
    def parse_list(ctx: click.Context, param: click.Parameter, text: str | None) -> list[Any]:
        items = [] if text is None else text.split(",")
        return [item_type.convert(item, param, ctx) for item in items]

    return _create_option(flags, str, None, help, callback=parse_list, metavar="N[,N...]")


_POSITIVE_INT, _POSITIVE_FLOAT = click.IntRange(1), _FiniteFloatRange(0, min_open=True)

PARAMETERS: list[click.Parameter] = [
    click.Argument(["address"], default=DEFAULT_ADDRESS),
    _create_option(
        "-w --workload",
        str,
        ["resnet50-head"],
        f"{', '.join(PRESETS)}, {MIXED} (all presets), or KEY=VALUE pairs. Repeat it for a mix.",
        multiple=True,
    ),
    _create_list_option(
        "-c --concurrency", _POSITIVE_INT, "Closed loop: calls in flight.  [default: 8]"
    ),
    _create_list_option("-r --rate", _POSITIVE_FLOAT, "Open loop: Poisson arrivals per second."),
    _create_option(
        "--max-backlog",
        _POSITIVE_INT,
        1024,
        "Open loop: the maximum pending calls. Excess calls fail.",
    ),
    _create_option(
        "-d --duration", _POSITIVE_FLOAT, 10.0, "Seconds measured at each load.", metavar="SECONDS"
    ),
    _create_option(
        "--warmup",
        _FiniteFloatRange(0),
        1.0,
        "Unmeasured seconds before each load.",
        metavar="SECONDS",
    ),
    _create_option("-p --processes", click.IntRange(1, 256), 1, "Processes that share the load."),
    _create_option(
        "--inputs", _POSITIVE_INT, 4, "Distinct inputs of each workload, in each process."
    ),
    _create_option(
        "--seed", click.IntRange(0), 0, "Random seed of the inputs, mix and send times."
    ),
    _create_option(
        "--timeout",
        _POSITIVE_FLOAT,
        10.0,
        "Time limit of each call, including retries.",
        metavar="SECONDS",
    ),
    _create_option(
        "--max-p99", _POSITIVE_FLOAT, None, "Fail if any p99 is above this.", metavar="MS"
    ),
    _create_option("--json as_json", bool, False, "Print JSON instead of the table.", is_flag=True),
    _create_option("-o --output", _OutputPath(), None, "Also write that JSON to this file."),
    _create_option(
        "--plot plot_path", _OutputPath(*PLOT_SUFFIXES), None, "Plot latency against throughput."
    ),
    _create_option(
        "--shared-memory/--no-shared-memory",
        bool,
        True,
        "Use shared memory with a server on this host.",
    ),
]
