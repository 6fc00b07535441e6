"""Server reflection, in both versions of the protocol."""

from collections.abc import Sequence

import grpc
from google.protobuf.descriptor import FileDescriptor, ServiceDescriptor
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha import reflection, reflection_pb2

V1_SERVICE_NAME = "grpc.reflection.v1.ServerReflection"


def register_reflection(server: grpc.Server, services: Sequence[ServiceDescriptor]) -> None:
    """Add v1 and v1alpha reflection for `services`, which may be in any descriptor pools.

    grpcio-reflection implements only v1alpha, but v1 has the same wire format. v1 is not listed as
    a service, because its descriptor is unavailable.
    """
    services = [*services, reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]]
    pool = DescriptorPool()
    for service in services:
        _add_file(pool, service.file)
    servicer = reflection.ReflectionServicer([service.full_name for service in services], pool)
    handler: grpc.RpcMethodHandler[object, object] = grpc.stream_stream_rpc_method_handler(
        servicer.ServerReflectionInfo,
        reflection_pb2.ServerReflectionRequest.FromString,
        reflection_pb2.ServerReflectionResponse.SerializeToString,
    )
    for name in (V1_SERVICE_NAME, reflection.SERVICE_NAME):
        server.add_registered_method_handlers(name, {"ServerReflectionInfo": handler})


def _add_file(pool: DescriptorPool, file: FileDescriptor) -> None:
    for dependency in file.dependencies:
        _add_file(pool, dependency)
    pool.AddSerializedFile(file.serialized_pb)
