"""The layers that are served by name: every SYSTEM.OP, and the entries of the --models file."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from poolserve_client.core import validation
from poolserve_client.core.dtypes import Shape
from poolserve_client.core.errors import InvalidArgumentError, make_invalid_argument_error
from poolserve_client.dialects import SYSTEMS
from poolserve_client.dialects.spec import OpKind
from poolserve_client.job import SIGNATURES, Job, Operation, Pooling, create_job
from poolserve_client.layers import create_layer, parse_op_name

MODEL_VERSION = "1"
FORWARD_OPERATIONS = [
    operation
    for operation, (inputs, outputs) in SIGNATURES.items()
    if "grad_y" not in inputs + outputs
]


class ModelNotFoundError(InvalidArgumentError):
    status_code = "NOT_FOUND"


class Model(NamedTuple):
    """An entry of the --models file. It also accepts other shapes, dtypes and operations."""

    name: str
    pooling: Pooling
    operation: Operation
    shapes: tuple[Shape, ...]
    dtypes: tuple[str, ...]

    def create_jobs(self) -> list[Job]:
        """Return the job of each dtype and shape."""
        return [
            create_job(self.operation, self.pooling, shape, dtype)
            for dtype, shape in itertools.product(self.dtypes, self.shapes)
        ]

    def create_pooling(self, params: Mapping[str, object]) -> Pooling:
        """Return `pooling`. Raise InvalidArgumentError if a request has `params`."""
        for name, value in params.items():
            reason = f"the model {self.name} has fixed parameters"
            raise make_invalid_argument_error(name[:60], value, reason)
        return self.pooling


class OpModel(NamedTuple):
    """The model SYSTEM.OP, which takes the op's parameters from each request."""

    system: str
    op: str

    @property
    def name(self) -> str:
        return f"{self.system}.{self.op}"

    @property
    def operation(self) -> Operation:
        is_unpooling = SYSTEMS[self.system][self.op].kind is OpKind.UNPOOL
        return Operation.UNPOOL if is_unpooling else Operation.POOL

    def create_pooling(self, params: Mapping[str, object]) -> Pooling:
        """Return the layer with a request's `params`. Raises as `create_layer` does."""
        return create_layer(self.system, self.op, params)


def find_op_model(name: str) -> OpModel:
    """Return the model for `name`, which is SYSTEM.OP in any letter case.

    Raises InvalidArgumentError if the system or the op is unknown.
    """
    system, _, op = name.partition(".")
    system = validation.parse_choice("system", system, SYSTEMS)
    return OpModel(system, parse_op_name(system, op))


class ModelRegistry:
    """Looks up `models` and every SYSTEM.OP."""

    def __init__(self, models: Sequence[Model]) -> None:
        self._models = {model.name: model for model in models}

    def list_names(self) -> list[str]:
        op_names = [OpModel(system, op).name for system, ops in SYSTEMS.items() for op in ops]
        return [*self._models, *op_names]

    def find_model(self, name: str, version: str) -> Model | OpModel:
        """Return the model with `name` and `version`, or raise ModelNotFoundError."""
        if version not in ("", MODEL_VERSION):
            message = f"model_version={version[:60]!r}: the only version is {MODEL_VERSION}"
            raise ModelNotFoundError(message, "model_version")
        if name in self._models:
            return self._models[name]
        try:
            return find_op_model(name)
        except InvalidArgumentError as error:
            reason = str(error) if "." in name else "is neither SYSTEM.OP nor a name in --models"
            raise ModelNotFoundError(f"model_name={name[:60]!r}: {reason}", "model_name") from None
