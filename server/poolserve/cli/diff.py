"""`poolserve diff`."""

import collections
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from ..porting.diff import ModelDiff, PairReport, compare_models
from ..porting.inspection import NodeReport, describe_dynamic_inputs
from ..porting.readers.common import Model, Overrides
from ..porting.readers.loading import check_override_names, load_model
from . import model_options, options


@click.command(epilog=model_options.FORMATS_HELP)
@click.argument("path_a", metavar="A", type=model_options.MODEL_PATH)
@click.argument("path_b", metavar="B", type=model_options.MODEL_PATH)
@model_options.add_override_options
@click.option(
    "--input-b", multiple=True, metavar="NAME=SIZES", help="Like --input, but only for B."
)
@options.add_json_option
def command(
    path_a: Path,
    path_b: Path,
    dim: tuple[str, ...],
    inputs: tuple[str, ...],
    input_b: tuple[str, ...],
    as_json: bool,
) -> int:
    """Compare the pooling layers of model A with those of its port B, and print the fixes.

    The exit code is 0 if they agree, 1 if they differ, and 2 if something could not be checked.
    --dim and --input apply to each model that has the name.

    \b
    Examples:
      poolserve diff deploy.prototxt model.pt2
      poolserve diff model.onnx model.tflite --dim height=224 --dim width=224 --json
    """
    with model_options.report_errors(click.UsageError):  # Its exit code is 2.
        overrides = model_options.parse_override_options(dim, inputs)
        b_overrides = model_options.parse_override_options((), input_b)
        a = load_model(path_a, None, overrides)
        b = load_model(
            path_b, None, Overrides(overrides.sizes, {**overrides.shapes, **b_overrides.shapes})
        )
        check_override_names(overrides, a, b)
        check_override_names(b_overrides, b)
        result = compare_models(a, b)
    if as_json:
        click.echo(json.dumps(_encode_diff(result)))
    else:
        model_options.print_lines(_format_diff_lines(result, a, b))
    return result.exit_code


def _encode_diff(result: ModelDiff) -> dict[str, Any]:
    return {
        "agree": result.exit_code == 0,
        "pairs": list(map(_encode_pair, result.pairs)),
        "only_in_a": list(map(model_options.encode_node, result.only_in_a)),
        "only_in_b": list(map(model_options.encode_node, result.only_in_b)),
    }


def _encode_pair(pair: PairReport) -> dict[str, Any]:
    rule, detail = pair.difference or (None, None)
    encoded_fix = None
    if fix := pair.fix:
        layer = fix.layer and options.encode_layer(fix.layer)
        encoded_fix = {"code": fix.code, "replaces": fix.replaces, "layer": layer}
    return {
        "a": model_options.encode_node(pair.a),
        "b": model_options.encode_node(pair.b),
        "status": pair.status,
        "rule": rule,
        "detail": detail,
        "counterexample": pair.counterexample and pair.counterexample.encode_arrays(),
        "fix": encoded_fix,
        "notes": [note._asdict() for note in pair.notes],
        "problem": pair.problem,
    }


def _format_diff_lines(result: ModelDiff, a: Model, b: Model) -> Iterator[str]:
    for pair in result.pairs:
        yield from _format_pair_lines(pair)
    for label, nodes in zip("AB", (result.only_in_a, result.only_in_b), strict=True):
        yield from (f"only in {label}: {node.name}: {_format_node(node)}" for node in nodes)
    counts = collections.Counter(pair.status for pair in result.pairs)
    clauses = {
        "agreeing": counts["agrees"],
        "differing": counts["differs"],
        "not checked": counts["not checked"],
        "only in A": len(result.only_in_a),
        "only in B": len(result.only_in_b),
    }
    summary = ", ".join(f"{count} {text}" for text, count in clauses.items() if count)
    yield f"Pooling layers: {summary or 'none in either model'}."
    if counts["not checked"]:
        for label, model in zip("AB", (a, b), strict=True):
            yield from (f"{label}: {line}" for line in describe_dynamic_inputs(model))


def _format_node(node: NodeReport) -> str:
    layer = options.format_layer(node.layer) if node.layer else node.op
    return f"{layer} ({model_options.format_signature(node)})"


def _format_pair_lines(pair: PairReport) -> Iterator[str]:
    yield f"{pair.a.name} <-> {pair.b.name}: {pair.status}"
    if pair.status != "agrees":
        yield f"  A: {_format_node(pair.a)}"
        yield f"  B: {_format_node(pair.b)}"
        yield f"  {pair.problem or pair.difference}"
    if example := pair.counterexample:
        yield f"  counterexample: {str(example).replace(str(example.nearest), 'B')}"
    if pair.fix:
        yield f"  fix: in B, replace {' and '.join(pair.fix.replaces)} with"
        yield from (f"    {line}" for line in pair.fix.code.split("\n"))
    elif pair.difference and pair.difference.rule not in ("input shape", "quantization"):
        yield "  fix: none found among the ops of B's system"
    yield from (f"  note: {note}" for note in pair.notes)
