"""`poolserve inspect`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from ..porting.inspection import (
    NodeReport,
    describe_dynamic_inputs,
    inspect_node,
)
from ..porting.readers.loading import check_override_names, load_model
from . import model_options, options
from .convert import build_conversion_report


@click.command(epilog=model_options.FORMATS_HELP)
@click.argument("model_path", metavar="MODEL", type=model_options.MODEL_PATH)
@click.option(
    "--to",
    type=options.parse_system,
    metavar="SYSTEM",
    help="Show how each node ports to this system.",
)
@model_options.add_override_options
@options.add_json_option
def command(
    model_path: Path, to: str | None, dim: tuple[str, ...], inputs: tuple[str, ...], as_json: bool
) -> int:
    """List a model's pooling nodes, and whether they are portable.

    With --to, the exit code is 1 unless every node is checked and ports to a single layer.

    \b
    Examples:
      poolserve inspect resnet.onnx
      poolserve inspect deploy.prototxt --to torch
      poolserve inspect googlenet.onnx --to caffe --dim height=224 --dim width=224
      poolserve inspect resnet.keras --input image=1,224,224,3 --json
    """
    with model_options.report_errors(click.ClickException):
        overrides = model_options.parse_override_options(dim, inputs)
        model = load_model(model_path, None, overrides)
        check_override_names(overrides, model)
    reports = list(map(inspect_node, model.nodes))
    nodes = [_encode_node(report, to) for report in reports]
    ported_count = sum(node.get("port", {}).get("portable", False) for node in nodes)
    if as_json:
        click.echo(json.dumps({"nodes": nodes, "open_inputs": model.dynamic_inputs}))
    else:
        lines: list[str] = []
        for node, report in zip(nodes, reports, strict=True):
            lines += _format_node_lines(node, model_options.format_signature(report), to)
        lines.append(_format_summary(nodes, to, ported_count))
        if any("problem" in node for node in nodes):
            lines += describe_dynamic_inputs(model)
        model_options.print_lines(lines)
    return int(to is not None and ported_count < len(nodes))


def _format_summary(nodes: list[dict[str, Any]], system: str | None, ported_count: int) -> str:
    clauses = [f"{len(nodes)} pooling node{'s' * (len(nodes) != 1)}"]
    if system:
        clauses.append(f"{ported_count} can be ported to {system}")
    if unchecked_count := sum("problem" in node for node in nodes):
        clauses.append(f"{unchecked_count} not checked")
    if runtime_difference_count := sum(bool(node.get("runtime_difference")) for node in nodes):
        clauses.append(f"onnxruntime differs from onnx on {runtime_difference_count}")
    return f"{'; '.join(clauses)}."


def _encode_node(node: NodeReport, system: str | None) -> dict[str, Any]:
    """Return the `--json` object of `node`, with its conversion to `system` or to every system."""
    report, layer = model_options.encode_node(node), node.layer
    if layer is None or node.shape is None:
        return report | {"problem": node.problem}
    report["runtime_difference"] = node.runtime_difference
    if system:
        return report | {
            "port": build_conversion_report(layer, node.shape, str(node.dtype), system)
        }
    rules = node.find_portability()
    return report | {
        "ports_to": [target for target, rule in rules.items() if not rule],
        "refused_by": {target: rule for target, rule in rules.items() if rule},
    }


def _format_code_lines(report: dict[str, Any]) -> Iterator[str]:
    yield from (f"    {line}" for line in report["code"].splitlines())
    yield from (f"  note: {rule}: {detail}" for rule, detail in report["differences"].items())


def _format_node_lines(node: dict[str, Any], signature: str, system: str | None) -> Iterator[str]:
    yield f"{node['name']}: {signature}"
    is_reduction = "layer" in node and node["layer"]["op"] != node["op"]
    prefix = f"{node['op']}, checked as " if is_reduction else ""
    yield f"  {prefix}{node.get('words', node['op'])}"
    if "problem" in node:
        yield f"  not checked: {node['problem']}"
    elif system is None:
        yield f"  ports to: {', '.join(node['ports_to']) or 'no other system'}"
        if rejections := [f"{target} ({rule})" for target, rule in node["refused_by"].items()]:
            yield f"  not to: {', '.join(rejections)}"
        if node["runtime_difference"]:
            yield f"  note: onnxruntime: {node['runtime_difference']}"
    elif node["port"]["portable"]:
        yield from _format_code_lines(node["port"])
    else:
        yield f"  {node['port']['message']}"
        if sequence := node["port"]["sequence"]:
            yield f"  an equivalent sequence of ops ({', '.join(sequence['steps'])}):"
            sequence["differences"].pop("onnxruntime", None)  # The message includes it.
            yield from _format_code_lines(sequence)
    if is_reduction and len(node["output_shape"] or ()) == 2:
        yield "  note: keepdims=0 removes the spatial axes, which a pooling layer keeps with size 1"
    if node["gives_indices"]:
        yield "  note: its Indices output is not compared"
    yield ""
