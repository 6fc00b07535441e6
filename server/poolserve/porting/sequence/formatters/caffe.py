"""Steps as Caffe layers. Caffe has no layer to pad, to gather or to slice with a stride."""

from ...exporters.caffe import format_layer
from ..steps import Clamp, Reshape, Scale, Slice, Step, is_strided_slice
from .common import Formatter, Operands, get_flat_values


class CaffeFormatter(Formatter):
    step_types = (Slice, Scale, Clamp, Reshape)

    def supports_step(self, step: Step, dtype: str) -> bool:
        return super().supports_step(step, dtype) and not is_strided_slice(step)

    def format_slice(self, step: Slice, operands: Operands) -> str:
        """A Crop layer takes its output size from a second input, which DummyData provides."""
        names, ranges = operands.names, step.get_full_ranges(operands.shape)[2:]
        reference = f"{names.op}_size"
        shape = _format_shape((1, 1, *map(len, ranges)))
        reference_names = names._replace(op=reference, output=reference)
        offsets = " ".join(f"offset: {indices.start}" for indices in ranges)
        return "\n".join(
            [
                format_layer(
                    "DummyData", reference_names, [f"dummy_data_param {{ {shape} }}"], inputs=[]
                ),
                format_layer(
                    "Crop",
                    names,
                    [f"crop_param {{ axis: 2 {offsets} }}"],
                    inputs=[names.input, reference],
                ),
            ]
        )

    def format_scale(self, step: Scale, operands: Operands) -> str:
        multiplier = step.get_multiplier(len(operands.shape))
        values = get_flat_values(multiplier)
        if not step.axis_factors:
            return format_layer("Power", operands.names, [f"power_param {{ scale: {values[0]} }}"])
        axes = [axis for axis, _ in step.axis_factors]
        shape = _format_shape(tuple(multiplier.shape[axis] for axis in axes))
        field = "double_data" if operands.dtype == "float64" else "data"
        fields = [
            "param { lr_mult: 0 decay_mult: 0 }",
            f"scale_param {{ axis: {axes[0]} num_axes: {len(axes)} }}",
            f"blobs {{ {shape} {field}: {values} }}",
        ]
        return format_layer("Scale", operands.names, fields)

    def format_clamp(self, step: Clamp, operands: Operands) -> str:
        fields = [f"clip_param {{ min: {step.low} max: {step.high} }}"]
        comment = "# Requires BVLC Caffe master of August 2018 or later: 1.0 has no Clip layer."
        return f"{format_layer('Clip', operands.names, fields)}\n{comment}"

    def format_reshape(self, step: Reshape, operands: Operands) -> str:
        fields = [f"reshape_param {{ {_format_shape(step.shape)} }}"]
        return format_layer("Reshape", operands.names, fields)


def _format_shape(shape: tuple[int, ...]) -> str:
    return f"shape {{ {' '.join(f'dim: {size}' for size in shape)} }}"
