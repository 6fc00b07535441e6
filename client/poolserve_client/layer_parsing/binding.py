"""Selects the system and the op of a parsed layer, and names its positional arguments."""

from ..core import validation
from ..core.errors import InvalidArgumentError, make_invalid_argument_error
from ..dialects import SYSTEMS, find_op, parse_op_name
from ..dialects.spec import REQUIRED, OpKind
from .common import Expression, ParsedLayer, collect_params, make_syntax_error

_PYTHON_SYSTEMS = ("keras", "paddle", "tensorflow", "torch")  # Their parameters have an order.
_BASE_SYSTEMS = {"onnxruntime": "onnx"}  # A system that has the syntax of another.


def bind_layer(parsed: ParsedLayer, system: str | None) -> tuple[str, str, dict[str, object]]:
    """Return the system, the op and the named parameters of `parsed`.

    Raises:
        InvalidArgumentError: If `parsed` contradicts `system`, if `system` is None and cannot be
            inferred, or if a positional argument is ambiguous.
    """
    if system and parsed.system not in (None, system, _BASE_SYSTEMS.get(system)):
        raise make_invalid_argument_error("system", system, f"the layer is from {parsed.system}")
    system = system or parsed.system or _infer_system(parsed)
    op = _find_layer_op(system, parsed)
    if op is None and not parsed.op:
        raise make_syntax_error(
            f"a {system} layer needs an op: one of {', '.join(SYSTEMS[system])}"
        )
    op = op or parse_op_name(system, parsed.op)
    return system, op, _bind_arguments(system, op, parsed)


def _find_layer_op(system: str, parsed: ParsedLayer) -> str | None:
    """Return the op that `parsed` names. The name is optional in a system with one op."""
    ops = list(SYSTEMS[system])
    return ops[0] if len(ops) == 1 and not parsed.op else find_op(system, parsed.op)


def _infer_system(parsed: ParsedLayer) -> str:
    """Return the system whose op name and parameter names match `parsed` best."""
    ranks = {}
    for system in SYSTEMS.keys() - _BASE_SYSTEMS.keys():
        if op := _find_layer_op(system, parsed):
            spec = SYSTEMS[system][op]
            known_names = {*spec.defaults, *spec.ignored_params, "input", "x"}
            required_count = sum(default is REQUIRED for default in spec.defaults.values())
            is_complete = len(parsed.params) + len(parsed.positional) >= required_count
            is_exact_name = parsed.op in (op, *spec.aliases)
            ranks[system] = is_exact_name, -len(parsed.params.keys() - known_names), is_complete
    systems = sorted(system for system, rank in ranks.items() if rank == max(ranks.values()))
    if len(systems) == 1:
        return systems[0]
    if not systems:
        reason = f"is not an op or a system; {validation.format_suggestions(parsed.op, SYSTEMS)}"
        raise make_invalid_argument_error("system", parsed.op, reason)
    message = f"the layer is valid in {' and '.join(systems)}: name its system before it"
    raise InvalidArgumentError(message, "system")


def _bind_arguments(system: str, op: str, parsed: ParsedLayer) -> dict[str, object]:
    spec, positional, params = SYSTEMS[system][op], list(parsed.positional), parsed.params
    if system != "keras" and parsed.op.lower() == op.lower():  # A function also takes tensors.
        tensor_names = ["input", "x", *(["indices"] if spec.kind is OpKind.UNPOOL else [])]
        tensor_count = len(tensor_names) - 1 - len(params.keys() & tensor_names)
        params = {name: value for name, value in params.items() if name not in tensor_names}
        for _ in range(tensor_count):
            if positional and isinstance(positional[0], Expression):
                positional.pop(0)
    names = list(spec.defaults) if system in _PYTHON_SYSTEMS else []
    # From the first flag on, the order differs between a class, its function and their versions.
    flag_indices = [i for i, name in enumerate(names) if isinstance(spec.defaults[name], bool)]
    names = names[: min(flag_indices, default=len(names))]
    if len(positional) > len(names):
        value = repr(positional[len(names)])[:60]
        raise make_syntax_error(f"{system} {op} needs the argument {value} as NAME=VALUE")
    return collect_params([*zip(names, positional, strict=False), *params.items()])
