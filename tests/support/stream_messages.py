"""Calls and server messages for tests of the client's transport that need no server."""

import numpy as np

from poolserve.service.settings import Settings
from poolserve_client import Descriptor
from poolserve_client.job import Operation, create_job
from poolserve_client.transport.call import Call
from poolserve_client.wire import codec
from poolserve_client.wire import pooling_pb2 as pb


def create_handshake(heartbeat_seconds=0, **settings):
    limits = pb.Limits(**Settings(**settings).limits._asdict())
    return pb.Welcome(server={"limits": limits}, heartbeat_seconds=heartbeat_seconds)


def create_call(deadline, size=4, on_complete=print):
    """Return a call on `size` float32 elements, whose output has half as many."""
    job = create_job(Operation.POOL, Descriptor(reduction="max", window=2), (1, 1, size), "float32")
    x, y = np.arange(size, dtype=np.float32), np.zeros(size // 2, np.float32)
    return Call(job, [x], [y], deadline, on_complete)


def encode_response(call_id, values=(), error=None):
    payload = np.array(values, np.float32).tobytes()
    header = pb.PoolResponse(batch_size=1).SerializeToString()
    fields = {"error": codec.encode_error(error)} if error else {"response": header}
    part = pb.AnswerPart(id=call_id, payload_bytes=len(payload), **fields)
    return pb.PoolStreamResponse(payload=payload, parts=[part]).SerializeToString()
