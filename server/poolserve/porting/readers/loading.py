"""The selection of a reader, and the translation of its failures into one-line errors."""

import importlib
import json
import os
import sys
import zipfile
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from poolserve_client import InvalidArgumentError, PoolError
from poolserve_client.core import validation
from poolserve_client.core.errors import make_invalid_argument_error

from .common import Model, Overrides


class _Format(NamedTuple):
    reader: str  # The name of the reader's package, and of the extra that it needs.
    description: str


_ONNX = _Format("onnx", "an ONNX file")
_FORMATS = {
    ".prototxt": _Format("caffe", "a Caffe network definition"),
    ".tflite": _Format("tflite", "a TFLite file"),
    ".keras": _Format("keras", "a Keras archive"),
    ".h5": _Format("keras", "a Keras HDF5 model"),
    ".hdf5": _Format("keras", "a Keras HDF5 model"),
    ".json": _Format("keras", "a Keras model configuration"),
    ".pt2": _Format("torch", "a torch.export archive"),
}
_PICKLE_REASON = "is a pickle, which is never loaded: write a .pt2 file with torch.export.save"
_REJECTED_SUFFIXES = {
    ".pt": _PICKLE_REASON,
    ".pth": _PICKLE_REASON,
    ".caffemodel": "holds weights: pass the network's .prototxt file",
}
# A reader indexes the parsed file without validating it, so a malformed one raises any of these.
_MALFORMED_FILE_ERRORS = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
    zipfile.BadZipFile,
    zlib.error,
)


def parse_overrides(
    dims: Mapping[str, int] | None, inputs: Mapping[str, Sequence[int]] | None
) -> Overrides:
    """Validate the sizes of symbolic dimensions and the shapes of tensors, both by name."""
    sizes = {name: validation.parse_int(name, size, 1) for name, size in (dims or {}).items()}
    shapes = {
        name: validation.parse_ints(name, validation.freeze_value(shape), minimum=1)
        for name, shape in (inputs or {}).items()
    }
    return Overrides(sizes, shapes)


def load_model(source: object, example_input: object, overrides: Overrides) -> Model:
    """Return the pooling nodes of a model file or of a `torch.nn.Module`.

    Raises:
        InvalidArgumentError: If `source` is not a valid model, or a needed package is missing.
        OSError: If the file cannot be opened.
    """
    if isinstance(source, str | os.PathLike):
        return _load_file(Path(source), overrides)
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(source, torch.nn.Module):
        raise make_invalid_argument_error("model", source, "must be a path or a torch.nn.Module")
    if example_input is None:
        raise InvalidArgumentError("a torch.nn.Module requires example_input", "example_input")
    from .torch import read_module

    return read_module(source, example_input, overrides)


def check_override_names(overrides: Overrides, *models: Model) -> None:
    """Raise InvalidArgumentError if none of `models` has a name in `overrides`."""
    dimension_names = sorted({name for model in models for name in model.dimension_names})
    for name in sorted(overrides.sizes.keys() - dimension_names):
        raise _make_unknown_name_error("dim", name, dimension_names)
    input_names = [name for model in models for name in model.input_names]
    for name in overrides.shapes:
        if not any(name in model.tensor_names for model in models):
            raise _make_unknown_name_error("input", name, input_names)


def _make_unknown_name_error(field: str, name: str, names: Collection[str]) -> PoolError:
    hint = (
        validation.format_suggestions(name, names) if names else f"the model has no named {field}"
    )
    return make_invalid_argument_error(field, name, hint)


def _load_file(path: Path, overrides: Overrides) -> Model:
    suffix = path.suffix.lower()
    if suffix in _REJECTED_SUFFIXES:
        raise make_invalid_argument_error("model", str(path), _REJECTED_SUFFIXES[suffix])
    path.open("rb").close()  # Any later OSError is due to the content.
    reader, description = _FORMATS.get(suffix, _ONNX)
    try:
        model: Model = importlib.import_module(f".{reader}", __package__).read_model(
            path, overrides
        )
    except ModuleNotFoundError as error:
        reason = f"requires the {error.name} package: install poolserve[{reader}]"
        raise make_invalid_argument_error("model", str(path), reason) from error
    except _MALFORMED_FILE_ERRORS as error:
        if isinstance(error, PoolError) and error.field in {"model", *overrides.shapes}:
            raise
        reason = f"is not {description}: {_describe_cause(error)}"
        if suffix not in (*_FORMATS, ".onnx"):
            reason += f"; the other formats need one of the suffixes {', '.join(_FORMATS)}"
        raise make_invalid_argument_error("model", str(path), reason) from error
    return model


def _describe_cause(error: Exception) -> str:
    if isinstance(error, zipfile.BadZipFile | zlib.error | EOFError):
        return "it is truncated, or is not a zip archive"
    if isinstance(error, json.JSONDecodeError):
        return f"its JSON is truncated or malformed at line {error.lineno}, column {error.colno}"
    if isinstance(error, KeyError):
        return f"it lacks {error}"
    return " ".join(str(error).split())
