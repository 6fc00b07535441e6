"""Calls the service through the generated stub only, as a client in another language would."""

import grpc
import numpy as np

from poolserve_client.core.dtypes import DTYPES
from poolserve_client.wire import codec
from poolserve_client.wire import pooling_pb2 as pb
from poolserve_client.wire.pooling_pb2_grpc import PoolServiceStub

CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]


def connect_stub(address):
    """Return a stub with its own connection to `address`."""
    return PoolServiceStub(grpc.insecure_channel(address, CHANNEL_OPTIONS))


def create_max_request(x, window=2, **fields):
    """Return a max-pooling `PoolRequest` for `x`, with `fields` overriding its fields."""
    pooling = pb.Pooling(
        reduction="REDUCTION_MAX", layout="LAYOUT_CHANNELS_FIRST", window=[window] * (x.ndim - 2)
    )
    defaults = {
        "data": x.tobytes(),
        "shape": x.shape,
        "dtype": get_data_type(x),
        "pooling": pooling,
    }
    return pb.PoolRequest(**defaults | fields)


def create_layer_message(system, op, params):
    """Return a `Layer` message. Protobuf 5.27 cannot construct a Struct from the dict `params`."""
    message = pb.Layer(system=system, op=op)
    message.params.update({name: _convert_tuples_to_lists(value) for name, value in params.items()})
    return message


def get_data_type(x):
    return f"DATA_TYPE_{x.dtype.name.upper()}"


def decode_output(response):
    dtype = DTYPES[pb.DataType.Name(response.dtype).removeprefix("DATA_TYPE_").lower()]
    return np.frombuffer(response.data, dtype).reshape(response.shape)


def create_stream_message(*requests, first_id=1, **fields):
    """Return one stream message with a complete call for each of `requests`."""
    message = pb.PoolStreamRequest(payload=b"".join(request.data for request in requests))
    for call_id, request in enumerate(requests, first_id):
        header = pb.PoolRequest.FromString(request.SerializeToString())
        header.ClearField("data")
        message.parts.add(
            id=call_id,
            payload_bytes=len(request.data),
            request=header.SerializeToString(),
            **fields,
        )
    return message


def _convert_tuples_to_lists(value):
    return [_convert_tuples_to_lists(item) for item in value] if isinstance(value, tuple) else value


class StubClient:
    """The pooling operations, sent as unary calls with a `Layer` message."""

    def __init__(self, address):
        self._stub = connect_stub(address)

    def pool(self, x, layer):
        return decode_output(self._call_pool("POOL", x, layer))

    def pool_with_indices(self, x, layer):
        response = self._call_pool("POOL_WITH_INDICES", x, layer)
        indices = np.frombuffer(response.indices, np.int64).reshape(response.shape)
        return decode_output(response), indices

    def pool_backward(self, x, grad_y, layer):
        return decode_output(
            self._call_pool("POOL_BACKWARD", x, layer, second_data=grad_y.tobytes())
        )

    def unpool(self, y, indices, layer):
        return decode_output(self._call_pool("UNPOOL", y, layer, second_data=indices.tobytes()))

    def unpool_backward(self, grad_x, indices, layer):
        fields = {"second_data": indices.tobytes(), "other_shape": indices.shape}
        return decode_output(self._call_pool("UNPOOL_BACKWARD", grad_x, layer, **fields))

    def _call_pool(self, operation, x, layer, **fields):
        request = pb.PoolRequest(
            data=x.tobytes(),
            shape=x.shape,
            dtype=get_data_type(x),
            operation=f"OPERATION_{operation}",
            layer=create_layer_message(layer.system, layer.op, dict(layer.params)),
            **fields,
        )
        try:
            return self._stub.Pool(request)
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
            raise codec.decode_rpc_error(error, "") from error


def mutate_message(rng, message):
    """Return `message` after one to three random byte edits or truncations."""
    mutated = bytearray(message)
    for _ in range(rng.randint(1, 3)):
        offset = rng.randrange(len(mutated) + 1)
        removed_bytes = rng.choice([0, 1, 1, 1, 2, len(mutated)])
        mutated[offset : offset + removed_bytes] = rng.randbytes(rng.choice([0, 1, 1, 1, 2]))
    return bytes(mutated)
