"""Describes a model's tensors, as the protocol's metadata and as Triton's configuration."""

from poolserve_client.dialects import SYSTEMS
from poolserve_client.job import SIGNATURES, TensorSpec

from ...models import MODEL_VERSION, Model, OpModel
from . import inference_pb2 as pb
from .tensors import DATATYPES

PLATFORM = "poolserve"
VARIABLE_SIZE = -1

TensorMetadata = pb.ModelMetadataResponse.TensorMetadata


def create_metadata(model: Model | OpModel) -> pb.ModelMetadataResponse:
    """Return the metadata of `model`. The protocol allows one datatype and one rank per tensor."""
    inputs, outputs = (
        _describe_named_model(model) if isinstance(model, Model) else _describe_op_model(model)
    )
    return pb.ModelMetadataResponse(
        name=model.name, versions=[MODEL_VERSION], platform=PLATFORM, inputs=inputs, outputs=outputs
    )


def create_config(model: Model | OpModel) -> pb.ModelConfigResponse:
    """Return the metadata of `model` as a Triton model configuration."""
    metadata = create_metadata(model)
    inputs, outputs = (
        [
            {"name": tensor.name, "data_type": f"TYPE_{tensor.datatype}", "dims": tensor.shape}
            for tensor in tensors
        ]
        for tensors in (metadata.inputs, metadata.outputs)
    )
    config = pb.ModelConfig(name=model.name, platform=PLATFORM, input=inputs, output=outputs)
    return pb.ModelConfigResponse(config=config)


def _describe_op_model(model: OpModel) -> list[list[TensorMetadata]]:
    ranks = SYSTEMS[model.system][model.op].ranks
    shape = [VARIABLE_SIZE] * (2 + (2 if 2 in ranks else ranks[0]))
    return [
        [
            TensorMetadata(
                name=name, datatype="INT64" if name == "indices" else "FP32", shape=shape
            )
            for name in names
        ]
        for names in SIGNATURES[model.operation]
    ]


def _describe_named_model(model: Model) -> list[list[TensorMetadata]]:
    shapes = tuple([shape for shape in model.shapes if len(shape) == len(model.shapes[0])])
    jobs = model._replace(shapes=shapes).create_jobs()
    return [
        list(map(_describe_tensor, *specs_by_job))
        for specs_by_job in ([job.inputs for job in jobs], [job.outputs for job in jobs])
    ]


def _describe_tensor(*specs: TensorSpec) -> TensorMetadata:
    """Return the name and datatype of the first of `specs`, and the sizes that they all share."""
    axes = zip(*[spec.shape for spec in specs], strict=True)
    shape = [sizes[0] if len(set(sizes)) == 1 else VARIABLE_SIZE for sizes in axes]
    return TensorMetadata(name=specs[0].name, datatype=DATATYPES[specs[0].dtype], shape=shape)
