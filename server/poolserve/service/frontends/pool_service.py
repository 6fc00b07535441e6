"""The methods of `poolserve.v1.PoolService`. They take and return raw bytes."""

import functools
import secrets

from poolserve_client import __version__
from poolserve_client.arrays import join_buffers
from poolserve_client.core.errors import PoolError
from poolserve_client.operations import output_shape
from poolserve_client.wire import codec, framing
from poolserve_client.wire import pooling_pb2 as pb

from ...engine.device_router import DeviceRouter
from ..request import Caller
from .completion_queue import ServerCall
from .grpc_server import GrpcServer, UnaryCall, UnaryRequest, take_result
from .messages import RequestDecoder, encode_stats
from .session import HEARTBEAT_SECONDS, Session
from .session_manager import SessionManager
from .shared_memory import SharedMemoryServer

SERVICE_DESCRIPTOR = pb.DESCRIPTOR.services_by_name["PoolService"]
SERVICE_NAME = SERVICE_DESCRIPTOR.full_name
_DEVICE_ENUM_NUMBERS = codec.get_enum_numbers(pb.GetServerInfoResponse, "device")


class _GrpcTransport:
    """A session's `Transport` over the PoolStream call `call`."""

    shared_memory = None

    def __init__(self, call: ServerCall) -> None:
        self._call = call

    def request_messages(self, session: Session) -> None:
        self._call.receive_message(
            lambda message: (
                session.on_end_of_input() if message is None else session.on_messages([message])
            )
        )

    def send_message(self, session: Session, message: bytes) -> bool:
        self._call.send_message(message, session.on_sent)
        return False

    def close(self, error: PoolError | None) -> None:
        self._call.finish(error)

    def abort(self, error: PoolError | None) -> None:
        self._call.cancel(error)


class _PoolRequest(UnaryRequest):
    __slots__ = ("response_header",)
    response_header: bytes


class PoolService:
    """Adds its methods to `server`."""

    def __init__(
        self,
        server: GrpcServer,
        router: DeviceRouter,
        decoder: RequestDecoder,
        session_manager: SessionManager,
        shared_memory_server: SharedMemoryServer | None,
    ) -> None:
        self._server, self._handler, self._router = server, server.handler, router
        self._decoder, self._session_manager = decoder, session_manager
        self._shared_memory_server = shared_memory_server
        self._instance_id = secrets.token_hex(8)
        server.add_stream_method(f"/{SERVICE_NAME}/PoolStream", self._handle_pool_stream)
        server.add_unary_method(f"/{SERVICE_NAME}/Pool", self._handle_pool)
        server.add_unary_method(f"/{SERVICE_NAME}/GetOutputShape", _handle_get_output_shape)
        server.add_unary_method(
            f"/{SERVICE_NAME}/GetServerInfo",
            lambda call, message: call.finish(self._get_server_info().SerializeToString()),
        )

    def _handle_pool(self, call: UnaryCall, message: bytes) -> None:
        (prepared, response_header), inputs = self._decoder.decode_request(message)
        request = _PoolRequest(prepared, call, len(message), _send_responses)
        request.response_header = response_header
        self._server.start_request(request, inputs)
        self._server.call_after_submit(request.watch_cancellation)

    def _handle_pool_stream(self, call: ServerCall, caller: Caller) -> None:
        is_revoked = self._server.authenticator.make_revocation_check(dict(call.metadata))
        session = self._session_manager.open_session(
            self._server, _GrpcTransport(call), caller, is_revoked
        )
        call.watch_cancellation(session.on_disconnect)
        session.start(functools.partial(self._create_handshake, session))

    def _create_handshake(
        self, session: Session, first_message: pb.PoolStreamRequest
    ) -> pb.Welcome:
        handshake = pb.Welcome(server=self._get_server_info(), heartbeat_seconds=HEARTBEAT_SECONDS)
        if first_message.wants_shared_memory and self._shared_memory_server:
            offer = self._shared_memory_server.create_offer(session.caller, session.is_revoked)
            handshake.shared_memory.CopyFrom(session.resources.enter_context(offer))
        return handshake

    def _get_server_info(self) -> pb.GetServerInfoResponse:
        return pb.GetServerInfoResponse(
            version=__version__,
            device=_DEVICE_ENUM_NUMBERS[self._router.active_device],
            device_detail=self._router.detail,
            limits=pb.Limits(max_rank=codec.MAX_RANK, **self._handler.limits._asdict()),
            instance=self._instance_id,
        )


def _handle_get_output_shape(call: UnaryCall, message: bytes) -> None:
    _, request = framing.parse_with_tensors(pb.GetOutputShapeRequest, message)
    dtype = codec.get_enum_name(request, "dtype")
    shape = output_shape(codec.decode_shape(request, "shape"), codec.decode_pooling(request), dtype)
    call.finish(pb.GetOutputShapeResponse(shape=shape).SerializeToString())


def _send_responses(requests: list[_PoolRequest]) -> None:
    for request, stats in encode_stats(requests):
        result = take_result(request, functools.partial(_encode_response, stats))
        request.call.finish(result, request)


def _encode_response(stats: bytes, request: _PoolRequest) -> bytes:
    values, *indices = request.outputs
    parts = [
        framing.encode_field_prefix(pb.PoolResponse.DATA_FIELD_NUMBER, values.nbytes),
        values,
        request.response_header,
        stats,
    ]
    for array in indices:
        parts += [
            framing.encode_field_prefix(pb.PoolResponse.INDICES_FIELD_NUMBER, array.nbytes),
            array,
        ]
    return join_buffers(parts)
