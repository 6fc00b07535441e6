"""Opens a stream to a server, and moves it to the server's Unix socket if that is reachable."""

from collections.abc import Callable
from typing import NamedTuple

from ..core.errors import UnavailableError
from ..wire import codec
from ..wire import pooling_pb2 as pb
from .base import Transport
from .channel import Endpoint
from .fork import ChannelOwner
from .grpc_transport import GrpcTransport
from .shared_memory import SharedMemoryArena, accept_offer
from .socket_transport import SocketTransport


class OpenStream(NamedTuple):
    handshake: pb.Welcome
    arena: SharedMemoryArena | None


def open_stream(
    endpoint: Endpoint, owner: ChannelOwner, set_transport: Callable[[Transport], None]
) -> OpenStream:
    """Connect to `endpoint`. Raises PoolError if that fails.

    Each transport is passed to `set_transport` before it blocks, so that it can be aborted. The
    caller closes the last one. A fork asks `owner` to close the gRPC channel.
    """
    transport = GrpcTransport(endpoint, owner)
    set_transport(transport)
    transport.send(
        pb.PoolStreamRequest(wants_shared_memory=endpoint.shared_memory).SerializeToString()
    )
    while not (messages := transport.receive()):
        pass
    handshake = codec.parse_message(pb.PoolStreamResponse, messages[0]).welcome
    if not handshake.HasField("server"):
        raise UnavailableError(f"{endpoint.address}: the server sent no handshake")
    connection, arena = accept_offer(handshake.shared_memory) or (None, None)
    if connection:
        set_transport(SocketTransport(connection, endpoint.address))
        transport.close()
    return OpenStream(handshake, arena)
