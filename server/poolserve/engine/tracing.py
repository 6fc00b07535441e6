"""Records the integer arithmetic of a Python function, and replays it as straight-line code.

The function runs on `TracedInt` values. Each comparison becomes a guard, and any use that needs a
real `int` guards on the exact value. So a replay whose guards hold has the function's own result.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

Replay = Callable[..., Any]


class _Step(NamedTuple):
    """An assignment, or a guard if `name` is empty. A guard's `expression` was true."""

    name: str
    expression: str
    operands: tuple[str, ...]


class Trace:
    """One path through a function of `values`."""

    def __init__(self, values: Sequence[int]) -> None:
        self.inputs = tuple(TracedInt(self, f"x{i}", value) for i, value in enumerate(values))
        self.steps: list[_Step] = []
        self._names: dict[str, str] = {}  # By expression, so that none is repeated.

    def record(self, template: str, *operands: Any, is_guard: bool = False) -> str:
        """Add a step, and return the name of its result."""
        names = tuple(map(self.get_name, operands))
        expression = template.format(*names)
        if expression not in self._names:
            self._names[expression] = "" if is_guard else f"v{len(self.steps)}"
            self.steps.append(_Step(self._names[expression], expression, names))
        return self._names[expression]

    def get_name(self, number: Any) -> str:
        """Return the variable that holds `number`, or a literal if it is not from this trace."""
        is_variable = type(number) is TracedInt and number.trace is self
        return number.name if is_variable else str(_get_value(number))


def _define_arithmetic(symbol: str, apply: Callable[[int, int], int], identity: int | None) -> Any:
    def define_method(is_reflected: bool) -> Any:
        def method(self: "TracedInt", other: Any) -> Any:
            if not isinstance(other, int):  # A float or an array makes the result concrete.
                return apply(other, int(self)) if is_reflected else apply(int(self), other)
            if type(other) is int and other == identity and (not is_reflected or symbol in "+*"):
                return self
            operands = (other, self) if is_reflected else (self, other)
            value = apply(*map(_get_value, operands))
            return TracedInt(self.trace, self.trace.record(f"{{}} {symbol} {{}}", *operands), value)

        return method

    return define_method(False), define_method(True)


def _define_comparison(symbol: str, inverse: str, compare: Callable[[Any, Any], bool]) -> Any:
    def method(self: "TracedInt", other: Any) -> Any:
        if not isinstance(other, int):
            return compare(int(self), other) if hasattr(other, "__float__") else NotImplemented
        outcome = compare(self.value, _get_value(other))
        self.trace.record(f"{{}} {symbol if outcome else inverse} {{}}", self, other, is_guard=True)
        return outcome

    return method


class TracedInt:
    """An integer that passes `isinstance(value, int)`, but that native code cannot read unseen."""

    __class__ = property(lambda self: int)

    def __init__(self, trace: Trace, name: str, value: int) -> None:
        self.trace, self.name, self.value = trace, name, value

    __add__, __radd__ = _define_arithmetic("+", operator.add, 0)
    __sub__, __rsub__ = _define_arithmetic("-", operator.sub, 0)
    __mul__, __rmul__ = _define_arithmetic("*", operator.mul, 1)
    __floordiv__, __rfloordiv__ = _define_arithmetic("//", operator.floordiv, 1)
    __mod__, __rmod__ = _define_arithmetic("%", operator.mod, None)
    __lt__ = _define_comparison("<", ">=", operator.lt)
    __le__ = _define_comparison("<=", ">", operator.le)
    __gt__ = _define_comparison(">", "<=", operator.gt)
    __ge__ = _define_comparison(">=", "<", operator.ge)
    __eq__ = _define_comparison("==", "!=", operator.eq)

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self.trace.record("{} == {}", self, self.value, is_guard=True)
        return self.value

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(int(self))

    def bit_length(self) -> int:
        length = self.value.bit_length()
        self.trace.record("{}.bit_length() == {}", self, length, is_guard=True)
        return length


def _get_value(number: Any) -> int:
    return number.value if type(number) is TracedInt else int(number)


class TraceResult(NamedTuple):
    trace: Trace
    constant: object
    groups: Sequence[Sequence[int]]  # Of traced or plain integers.


def compile_traces(results: Sequence[TraceResult]) -> Replay:
    """Return a function of the traces' inputs, which returns None if no trace's guards hold.

    Otherwise it returns that trace's constant, followed by a tuple for each of its groups.
    """
    namespace: dict[str, Any] = {}
    paths = []
    for index, (trace, constant, groups) in enumerate(results):
        namespace[f"constant{index}"] = constant
        names = [list(map(trace.get_name, group)) for group in groups]
        tuples = "".join(f", ({''.join(f'{name}, ' for name in group)})" for group in names)
        operands = tuple(name for group in names for name in group)
        paths.append([*trace.steps, _Step("return", f"constant{index}{tuples}", operands)])
    parameters = ", ".join(value.name for value in results[0].trace.inputs)
    lines, _ = _merge_paths(paths)
    exec("\n".join([f"def replay({parameters}):", *_indent(lines)]), namespace)
    replay: Replay = namespace["replay"]
    return replay


def _merge_paths(paths: Sequence[Sequence[_Step]]) -> tuple[list[str], set[str]]:
    """Return the lines of a decision tree over `paths`, and the names that those lines read."""
    shared_count = next(
        (i for i, steps in enumerate(zip(*paths, strict=False)) if len(set(steps)) > 1),
        len(paths[0]),
    )
    lines: list[str] = []
    live_names: set[str] = set()
    branches: dict[_Step, list[Sequence[_Step]]] = {}
    for path in paths if shared_count < len(paths[0]) else ():
        branches.setdefault(path[shared_count], []).append(path[shared_count + 1 :])
    for step, rests in branches.items():
        if step.name:  # A cache changed the path, so the branch has no guard of its own.
            step, rests = _Step("", "True", ()), [[step, *rest] for rest in rests]
        branch_lines, branch_names = _merge_paths(rests)
        lines += [f"if {step.expression}:", *_indent(branch_lines)]
        live_names |= {*branch_names, *step.operands}
    for step in reversed(paths[0][:shared_count]):
        if step.name == "return":
            lines.insert(0, f"return {step.expression}")
        elif not step.name:
            lines.insert(0, f"if not {step.expression}: return")
        elif step.name in live_names:
            lines.insert(0, f"{step.name} = {step.expression}")
        else:
            continue
        live_names.update(step.operands)
    return lines, live_names


def _indent(lines: Sequence[str]) -> Iterator[str]:
    return (f" {line}" for line in lines)
