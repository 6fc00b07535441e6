"""Conversion of a pooling layer between systems. Exporters propose, and comparison verifies.

semantics             a pooling resolved for one input shape and dtype
window_analysis       the taps of the windows along one axis
differences           the rule on which two resolved poolings differ
candidates            equivalent parameterizations of the same windows
exporters/            one module per system: candidate layers, and their source code
search                the equivalent candidate, or the closest ones
runtime_differences   differences between ONNX Runtime and the ONNX specification
input_sizes           whether two poolings are equivalent on other input sizes
comparison            `compare`
counterexample        a small input on which the closest candidate differs
conversion            `convert`
explanation           the border behavior that `poolserve explain` reports
sequence/             `convert_to_sequence`
readers/              one package per model format: the pooling nodes of a model file
inspection            `inspect_model`
diff/                 `diff_models`
"""

from .comparison import Comparison, compare
from .conversion import NotPortableError, convert
from .counterexample import Counterexample
from .diff import Fix, ModelDiff, PairReport, diff_models
from .differences import Difference
from .exporters import format_source
from .inspection import NodeReport, inspect_model
from .sequence import OpSequence, convert_to_sequence

__all__ = [
    "Comparison",
    "Counterexample",
    "Difference",
    "Fix",
    "ModelDiff",
    "NodeReport",
    "NotPortableError",
    "OpSequence",
    "PairReport",
    "compare",
    "convert",
    "convert_to_sequence",
    "diff_models",
    "format_source",
    "inspect_model",
]
