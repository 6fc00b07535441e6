"""Export to the TOSA specification of August 2021, which has no `acc_type` or `nan_mode`."""

from collections.abc import Iterator

from poolserve_client import Layer

from ..candidates import Axes
from ..semantics import ResolvedPooling
from . import tosa
from .common import Candidate, Names, ReductionFamily

generate_global_candidates = tosa.generate_global_candidates


def generate_sliding_candidates(
    source: ResolvedPooling, family: ReductionFamily, axes: Axes
) -> Iterator[Candidate]:
    yield tosa.make_base_candidate(source, family, axes)


def format_source(layer: Layer, dtype: str, names: Names) -> str:
    return f"{tosa.format_call(layer, names)}\n# Requires TOSA as specified in August 2021."
