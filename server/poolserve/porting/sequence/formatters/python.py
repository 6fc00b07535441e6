"""Steps as Python statements, for PyTorch, TensorFlow, Keras and Paddle."""

import itertools

from poolserve_client.core.dtypes import Array

from ...exporters.common import format_python_literal
from ..steps import Clamp, Gather, Pad, Pool, Reshape, Scale, Slice, Step
from .common import ALL_STEP_TYPES, Formatter, Operands, get_flat_values

_MIN_REPEAT_COUNT = 4  # A run of this many equal factors is written as a repeated list.


class PythonFormatter(Formatter):
    """Fills in the templates of a subclass. In each, `{x}` is the input and `{dtype}` its dtype."""

    reuses_names = True
    step_types = ALL_STEP_TYPES
    pad_template: str
    gather_template: str
    clamp_template: str
    reshape_template: str
    vector_template: str

    def format_step(self, step: Step, operands: Operands) -> str:
        return f"{operands.names.output} = {super().format_step(step, operands)}"

    def format_pool(self, step: Pool, operands: Operands) -> str:
        call, newline, comments = super().format_pool(step, operands).partition("\n")
        return f"{call}{self.get_call_suffix(step, operands)}{newline}{comments}"

    def get_call_suffix(self, step: Pool, operands: Operands) -> str:
        """Return the text that turns the exporter's expression into the pooled values."""
        params = dict(step.layer.params)
        has_indices = params.get("return_indices") or params.get("return_mask")
        return "[0]" if has_indices or step.layer.op == "max_pool_with_argmax" else ""

    def format_pad(self, step: Pad, operands: Operands) -> str:
        return _fill_template(
            self.pad_template, operands, pads=self.get_pads(step), value=step.value
        )

    def get_pads(self, step: Pad) -> tuple[object, ...]:
        """Return the padding of `step` in the order and nesting that the system takes."""
        return step.pads

    def format_slice(self, step: Slice, operands: Operands) -> str:
        subscripts = [
            ":" if r is None else f"{r.start}:{r.stop}" + f":{r.step}" * (r.step > 1)
            for r in step.ranges
        ]
        return f"{operands.names.input}[{', '.join(subscripts)}]"

    def format_gather(self, step: Gather, operands: Operands) -> str:
        return _fill_template(self.gather_template, operands, axis=step.axis, indices=step.indices)

    def format_scale(self, step: Scale, operands: Operands) -> str:
        vectors = step.get_vectors(len(operands.shape))
        if not step.axis_factors:
            return f"{operands.names.input} * {get_flat_values(vectors[0])[0]}"
        terms = [
            _fill_template(
                self.reshape_template,
                operands,
                x=_fill_template(self.vector_template, operands, values=_format_vector(vector)),
                shape=vector.shape,
            )
            for vector in vectors
        ]
        return f"{operands.names.input} * (\n    " + "\n    * ".join(terms) + "\n)"

    def format_clamp(self, step: Clamp, operands: Operands) -> str:
        return _fill_template(self.clamp_template, operands, low=step.low, high=step.high)

    def format_reshape(self, step: Reshape, operands: Operands) -> str:
        return _fill_template(self.reshape_template, operands, shape=step.shape)


class TorchFormatter(PythonFormatter):
    pad_template = "torch.nn.functional.pad({x}, {pads}, value={value})"
    gather_template = "{x}.index_select({axis}, torch.tensor({indices}, device={x}.device))"
    clamp_template = "{x}.clamp({low}, {high})"
    reshape_template = "{x}.reshape({shape})"
    vector_template = "{x}.new_tensor({values})"

    def get_pads(self, step: Pad) -> tuple[object, ...]:
        pairs = list(itertools.dropwhile(lambda pair: not any(pair), step.pads))
        return tuple(pad for pair in reversed(pairs) for pad in pair)


class TensorflowFormatter(PythonFormatter):
    pad_template = "tf.pad({x}, {pads}, constant_values={value})"
    gather_template = "tf.gather({x}, {indices}, axis={axis})"
    clamp_template = "tf.clip_by_value({x}, {low}, {high})"
    reshape_template = "tf.reshape({x}, {shape})"
    vector_template = "tf.constant({values}, {x}.dtype)"


class KerasFormatter(PythonFormatter):
    pad_template = "keras.ops.pad({x}, {pads}, constant_values={value})"
    gather_template = "keras.ops.take({x}, keras.ops.convert_to_tensor({indices}), axis={axis})"
    clamp_template = "keras.ops.clip({x}, {low}, {high})"
    reshape_template = "keras.ops.reshape({x}, {shape})"
    vector_template = 'keras.ops.convert_to_tensor({values}, "{dtype}")'

    def get_call_suffix(self, step: Pool, operands: Operands) -> str:
        return f"({operands.names.input})"


class PaddleFormatter(PythonFormatter):
    pad_template = "paddle.nn.functional.pad({x}, {pads}, value={value})"
    gather_template = "paddle.index_select({x}, paddle.to_tensor({indices}), axis={axis})"
    clamp_template = "{x}.clip({low}, {high})"
    reshape_template = "{x}.reshape({shape})"
    vector_template = "paddle.to_tensor({values}, {x}.dtype)"

    def get_pads(self, step: Pad) -> tuple[object, ...]:
        return tuple(pad for pair in step.pads for pad in pair)


def _fill_template(template: str, operands: Operands, **values: object) -> str:
    """Fill in `template` with `values`: a string as source code, and any other as a literal."""
    fields = {
        name: value if isinstance(value, str) else format_python_literal(value)
        for name, value in values.items()
    }
    return template.format_map({"x": operands.names.input, "dtype": operands.dtype} | fields)


def format_multiplier(step: Scale, rank: int) -> str:
    """Format the multiplier of `step` as an expression for the list of its elements in C order."""
    vectors = list(map(_format_vector, step.get_vectors(rank)))
    loops = " ".join(f"for f{index} in {vector}" for index, vector in enumerate(vectors))
    product = " * ".join(f"f{index}" for index in range(len(vectors)))
    return f"[{product} {loops}]" if len(vectors) > 1 else vectors[0]


def _format_vector(vector: Array) -> str:
    """Format the elements of `vector` as an expression such as `[1.5] + [1] * 33 + [1.5]`."""
    runs = [list(run) for _, run in itertools.groupby(get_flat_values(vector))]
    terms = []
    for is_long, group in itertools.groupby(runs, lambda run: len(run) >= _MIN_REPEAT_COUNT):
        if is_long:
            terms += [f"{run[:1]} * {len(run)}" for run in group]
        else:
            terms.append(str([value for run in group for value in run]))
    return " + ".join(terms)
