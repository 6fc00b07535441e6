"""The computation over one window. Each reduction is written once, for any lane count."""

from ..context import CodegenContext
from ..spec import OpKind
from .base import InputSlice, Reduction
from .float_sum import FloatSum
from .gradients import MaxGrad, SumGradAccumulate, SumGradScale
from .integer_sum import Int64Sum, IntegerSum
from .masked import MASKED_REDUCTIONS
from .maximum import ArgMax, Max, PackedMax
from .scaled import ScaledSum, ScaledSumGradAccumulate, ScaledSumGradScale

__all__ = ["InputSlice", "Reduction", "create_reduction", "create_scaled_reduction"]

_REDUCTIONS: dict[OpKind, type[Reduction]] = {
    OpKind.MAX: Max,
    OpKind.ARGMAX: ArgMax,
    OpKind.FLOAT_SUM: FloatSum,
    OpKind.INTEGER_SUM: IntegerSum,
    OpKind.SUM_GRAD_SCALE: SumGradScale,
    OpKind.SUM_GRAD_ACCUMULATE: SumGradAccumulate,
    OpKind.MAX_GRAD: MaxGrad,
}


def create_reduction(context: CodegenContext) -> Reduction:
    compute = context.compute
    reduction_type = PackedMax if compute.is_packed else _REDUCTIONS[compute.kind]
    if compute.kind is OpKind.INTEGER_SUM and compute.input_dtype == "int64":
        reduction_type = Int64Sum
    return (MASKED_REDUCTIONS[reduction_type] if compute.is_masked else reduction_type)(context)


def create_scaled_reduction(context: CodegenContext) -> ScaledSum:
    return {
        OpKind.SUM_GRAD_SCALE: ScaledSumGradScale,
        OpKind.SUM_GRAD_ACCUMULATE: ScaledSumGradAccumulate,
    }.get(context.compute.kind, ScaledSum)(context)
