"""The source code of a fix, with the names that the replaced node and its tensors have."""

import json
import re
import textwrap

from poolserve_client import Layer

from ..exporters import format_source
from ..exporters.common import format_keyword_arguments, get_ordered_params
from ..readers.common import Node
from ..sequence import OpSequence

_LEGACY_CAFFE_COMMENT = "# First convert the file with upgrade_net_proto_text."


def format_layer(layer: Layer, node: Node, has_legacy_syntax: bool) -> str:
    """Return the source code of `layer` as a replacement of `node`."""
    code = format_source(layer)
    call, newline, comments = code.partition("\n")
    match layer.system:
        case "torch" if node.is_module:
            params = get_ordered_params(layer)
            arguments = format_keyword_arguments(params).removeprefix(", ")
            module = f"torch.nn.{layer.spec.aliases[0]}({arguments})"
            code = f'model.set_submodule("pool", {module}){newline}{comments}'
        case "onnx" | "keras":
            separator = "" if call.endswith("()") else ", "
            code = f'{call[:-1]}{separator}name="pool"){newline}{comments}'
        case "caffe" if has_legacy_syntax:
            code = code.replace("layer {", "layers {").replace('"Pooling"', "POOLING")
    return _insert_names(code, node, keeps_spatial_axes=layer.spec.keep_dims_param is None)


def format_sequence(sequence: OpSequence, node: Node, has_legacy_syntax: bool) -> str:
    """Return the source code of `sequence` as a replacement of `node`."""
    code = str(sequence)
    if node.dtype != sequence.dtype:
        code += f"\n{_get_comment_prefix(node)} Convert the constants to {node.dtype}."
    if node.is_module:
        body = textwrap.indent(f"{code}\nreturn y", " " * 8)
        definition = f"class FixedPool(torch.nn.Module):\n    def forward(self, x):\n{body}"
        code = f'{definition}\n\nmodel.set_submodule("pool", FixedPool())'
    elif node.system == "keras":
        code = re.sub(r"(keras\.layers\.\w+\(.+)(\)\([xy]\))", r'\1, name="pool"\2', code)
    elif node.system == "caffe":
        code = re.sub(r'name: "pool_\d+"', 'name: "pool"', code)
        code = f"{_LEGACY_CAFFE_COMMENT}\n{code}" if has_legacy_syntax else code
    return _insert_names(code, node, keeps_spatial_axes=True)


def _insert_names(code: str, node: Node, *, keeps_spatial_axes: bool) -> str:
    """Replace the placeholder names in `code`, and add comments on the outputs that it lacks."""
    names = {"pool": node.name, "x": node.block.input_name, "y": node.block.output_name}
    if node.system == "keras":  # A name has no prefix of a nested model, and is an identifier.
        names["pool"] = node.name.rpartition("/")[2].replace("#", "_")
    lines, prefix = [code], _get_comment_prefix(node)
    if node.system == "tflite":  # Its operators refer to tensors by index.
        lines.insert(0, '// From tensor "x" to tensor "y":')
    if keeps_spatial_axes and not node.keeps_spatial_axes:
        lines.append(f"{prefix} Then remove the spatial axes, as the replaced node did.")
    if node.has_indices_output:
        lines.append(f"{prefix} Add the indices output of the replaced node.")

    def quote_name(match: re.Match[str]) -> str:
        return _quote(names.get(match[1], f"{node.name}/{match[1]}"))

    lines = [re.sub(r'"(pool|x|y|[a-z]+_\d+(?:_[a-z]+)?)"', quote_name, line) for line in lines]
    for name in node.block.shared_step_names[:1]:
        lines.append(f"{prefix} Take the input from before {_quote(name)}, which other ops need.")
    if node.is_module:
        names_to_remove = map(_quote, node.block.step_names)
        lines += (f"model.set_submodule({name}, torch.nn.Identity())" for name in names_to_remove)
    return "\n".join(lines)


def _get_comment_prefix(node: Node) -> str:
    return "//" if node.system == "tflite" else "#"


def _quote(name: str) -> str:
    """A JSON string is also a literal in Python and in the protobuf text format."""
    return json.dumps(name, ensure_ascii=False)
