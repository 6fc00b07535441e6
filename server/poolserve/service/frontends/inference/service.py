"""The methods of `inference.GRPCInferenceService`."""

from collections.abc import Callable
from typing import Any

from google.protobuf.message import Message

from poolserve_client import __version__
from poolserve_client.arrays import join_buffers
from poolserve_client.core.errors import make_invalid_argument_error
from poolserve_client.wire import codec

from ...models import MODEL_VERSION, ModelNotFoundError, ModelRegistry
from ...readiness import Readiness
from ...request import Caller
from ...settings import Settings
from ..completion_queue import ServerCall
from ..grpc_server import GrpcServer, UnaryCall, UnaryRequest, take_result
from ..session_manager import SessionManager
from . import inference_pb2 as pb
from .decoder import InferDecoder, InferHeader, split_request
from .metadata import PLATFORM, create_config, create_metadata
from .stream import InferenceStream

SERVICE_DESCRIPTOR = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
# With "statistics" in this list, perf_analyzer would call ModelStatistics.
EXTENSIONS = ("model_configuration", "parameters")


class _InferRequest(UnaryRequest):
    __slots__ = ("header", "request_id")
    header: InferHeader
    request_id: bytes


class InferenceService:
    """Adds its methods to `server`."""

    def __init__(
        self,
        server: GrpcServer,
        settings: Settings,
        registry: ModelRegistry,
        session_manager: SessionManager,
        readiness: Readiness,
    ) -> None:
        self._server, self._settings, self._registry = server, settings, registry
        self._session_manager, self._readiness = session_manager, readiness
        self._decoder = InferDecoder(server.handler, registry)
        server.add_unary_method(_get_path("ModelInfer"), self._handle_infer)
        server.add_stream_method(_get_path("ModelStreamInfer"), self._handle_stream_infer)
        queries: dict[str, Callable[[Any], Message]] = {
            "ServerLive": lambda query: pb.ServerLiveResponse(live=True),
            "ServerReady": lambda query: pb.ServerReadyResponse(ready=readiness.is_ready),
            "ServerMetadata": lambda query: pb.ServerMetadataResponse(
                name=PLATFORM, version=__version__, extensions=EXTENSIONS
            ),
            "ModelReady": lambda query: pb.ModelReadyResponse(ready=self._is_model_ready(query)),
            "ModelMetadata": lambda query: create_metadata(
                registry.find_model(query.name, query.version)
            ),
            "ModelConfig": lambda query: create_config(
                registry.find_model(query.name, query.version)
            ),
            "RepositoryIndex": lambda query: self._list_models(),
        }
        for method_name, create_response in queries.items():
            self._add_query_method(method_name, create_response)

    def _handle_infer(self, call: UnaryCall, message: bytes) -> None:
        split = split_request(message)
        header, inputs = self._decoder.decode_request(split)
        request = _InferRequest(header.prepared, call, len(message), _send_responses)
        request.header, request.request_id = header, split.request_id
        request.deadline = min(request.deadline, call.arrival_time + header.timeout_seconds)
        self._server.start_request(request, inputs)
        self._server.call_after_submit(request.watch_cancellation)

    def _handle_stream_infer(self, call: ServerCall, caller: Caller) -> None:
        stream = InferenceStream(self._server, call, caller, self._settings, self._decoder)
        self._session_manager.add_session(stream)
        stream.start()

    def _add_query_method(
        self, method_name: str, create_response: Callable[[Any], Message]
    ) -> None:
        query_type = getattr(pb, SERVICE_DESCRIPTOR.methods_by_name[method_name].input_type.name)

        def handle_query(call: UnaryCall, message: bytes) -> None:
            if len(message) > codec.MAX_HEADER_BYTES:
                reason = f"must be at most {codec.MAX_HEADER_BYTES} bytes"
                raise make_invalid_argument_error("request", f"{len(message)} bytes", reason)
            query = codec.parse_message(query_type, message)
            call.finish(create_response(query).SerializeToString())

        self._server.add_unary_method(_get_path(method_name), handle_query)

    def _is_model_ready(self, query: pb.ModelReadyRequest) -> bool:
        try:
            self._registry.find_model(query.name, query.version)
        except ModelNotFoundError:
            return False
        return self._readiness.is_ready

    def _list_models(self) -> pb.RepositoryIndexResponse:
        state = "READY" if self._readiness.is_ready else "UNAVAILABLE"
        response = pb.RepositoryIndexResponse()
        for name in self._registry.list_names():
            response.models.add(name=name, version=MODEL_VERSION, state=state)
        return response


def _get_path(method_name: str) -> str:
    return f"/{SERVICE_DESCRIPTOR.full_name}/{method_name}"


def _send_responses(requests: list[_InferRequest]) -> None:
    for request in requests:
        request.call.finish(take_result(request, _encode_response), request)


def _encode_response(request: _InferRequest) -> bytes:
    return join_buffers(request.header.list_response_parts(request.request_id, request.outputs))
