"""Legal traffic that is as costly as possible for a server. Each kind runs for a bounded time.

A generator takes the server's address and limits, and a `time.monotonic` stop time.
"""

import contextlib
import itertools
import multiprocessing
import socket
import socketserver
import threading
import time

import grpc
import numpy as np

from poolserve_client import Client, Descriptor, PoolError
from poolserve_client.core.dtypes import DTYPES, FLOAT_DTYPES, INTEGER_DTYPES
from poolserve_client.job import Operation, create_job
from poolserve_client.wire import codec, framing
from poolserve_client.wire import pooling_pb2 as pb

POOL_METHOD, STREAM_METHOD = (
    f"/poolserve.v1.PoolService/{name}" for name in ("Pool", "PoolStream")
)
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
]
MIB = 1 << 20
MAX_POOL = Descriptor(reduction="max", window=3, stride=2, padding=1)
SLOW_POOL = Descriptor(reduction="lp", p=2.5, window=601, stride=5, layout="NHWC")


def encode_header(pooling, shape):
    return codec.encode_request(create_job(Operation.POOL, pooling, shape, "float32"))


def encode_request(pooling, shape):
    data = bytes(4 * int(np.prod(shape)))
    return framing.prepend_payload([data], len(data), encode_header(pooling, shape))


def encode_expanding_header(output_bytes):
    """Return the header of a request that pads one element to an output of `output_bytes`."""
    side = int((output_bytes // 4) ** 0.5)
    padding = [(0, side - 1)] * 2
    return encode_header(Descriptor(reduction="max", window=1, padding=padding, empty=0), (1,) * 4)


def repeat_calls(stop_time, thread_count, call):
    """Run `call(index)` on `thread_count` threads until `stop_time`, ignoring rejections."""
    indices = itertools.count()

    def run_loop():
        while time.monotonic() < stop_time:
            with contextlib.suppress(PoolError, grpc.RpcError):
                call(next(indices))

    for _ in range(thread_count):
        threading.Thread(target=run_loop, daemon=True).start()
    time.sleep(max(stop_time - time.monotonic(), 0))


def repeat_unary_calls(address, stop_time, in_flight, create_message):
    method = grpc.insecure_channel(address, CHANNEL_OPTIONS).unary_unary(POOL_METHOD)
    indices = itertools.count()

    def send_burst(_):
        for future in [method.future(create_message(next(indices))) for _ in range(in_flight)]:
            future.exception()

    repeat_calls(stop_time, 2, send_burst)


def send_dilated_gradients(address, limits, stop_time):
    client, x = Client(address), np.ones((1, 1, 120_000), np.float32)
    pooling = Descriptor(reduction="max", window=2, stride=1, dilation=60_000, gradient="all_ties")
    repeat_calls(stop_time, 4, lambda _: client.pool_backward(x, x[..., :60_000], pooling))


def send_long_kernels(address, limits, stop_time):
    client, x = Client(address), np.ones((1, 2048, 2048, 3), np.float32)
    repeat_calls(stop_time, 4, lambda _: client.with_timeout(1).pool(x, SLOW_POOL))


def send_overflowing_sums(address, limits, stop_time):
    """Each call looks short, but its values need the slow repair kernel."""
    client, x = Client(address), np.full((1, 4, 128, 128), 1e30, np.float32)
    repeat_calls(stop_time, 8, lambda _: client.l2_pool(x, 15, stride=1))


def generate_distinct_kernel_calls():
    """Yield over a thousand tiny inputs and poolings, most of which need a kernel of their own."""
    options = itertools.product(
        (None, (-1, 1)),
        (0, 1),
        (1, 2),
        (1, 2, 3, 5),
        (1, 2, 3),
        ("max", "average"),
        FLOAT_DTYPES + INTEGER_DTYPES,
    )
    for clamp, padding, dilation, stride, rank, reduction, dtype in options:
        window = {"window": 2, "stride": stride, "dilation": dilation, "padding": padding}
        yield (
            np.ones((1, 1, *[8] * rank), DTYPES[dtype]),
            Descriptor(reduction=reduction, clamp=clamp, **window),
        )


def send_new_kernels(address, limits, stop_time):
    client, calls = Client(address), itertools.cycle(generate_distinct_kernel_calls())

    def send_burst(_):
        for future in [client.submit(*call) for call in itertools.islice(calls, 600)]:
            future.exception()

    repeat_calls(stop_time, 1, send_burst)


def send_new_shapes(address, limits, stop_time):
    shapes = itertools.product([1], range(1, 9), range(4, 33), range(4, 33))
    messages = [encode_request(MAX_POOL, shape) for shape in shapes]
    repeat_unary_calls(address, stop_time, 500, lambda index: messages[index % len(messages)])


def send_invalid_requests(address, limits, stop_time):
    repeat_unary_calls(address, stop_time, 500, lambda index: b"\x12\x01\x01")


def send_dense_messages(address, limits, stop_time):
    """Each stream message holds the maximum number of calls, with different shapes."""
    shapes = list(itertools.product([0], range(1, 17), range(4, 20), range(4, 20)))
    headers = [encode_header(MAX_POOL, shape) for shape in shapes]

    def generate_messages():
        for first_id in itertools.count(0, len(headers)):
            parts = [
                {"id": index, "request": header} for index, header in enumerate(headers, first_id)
            ]
            yield pb.PoolStreamRequest(parts=parts).SerializeToString()

    method = grpc.insecure_channel(address, CHANNEL_OPTIONS).stream_stream(STREAM_METHOD)
    repeat_calls(stop_time, 1, lambda _: sum(map(len, method(generate_messages()))))


def send_large_tensors(address, limits, stop_time):
    """Two planes that cannot be split, each as large as the server accepts, up to 1 GiB."""
    client = Client(address, shared_memory=False)
    side = int((min(limits.max_queued_bytes * 0.79, 1 << 30) // 4) ** 0.5)
    x = np.zeros((1, 1, side, side), np.float32)
    repeat_calls(stop_time, 2, lambda _: client.pool(x, MAX_POOL))


def send_from_many_local_clients(address, limits, stop_time):
    clients, x = [Client(address) for _ in range(12)], np.ones((1, 1, 1700, 1700), np.float32)
    repeat_calls(stop_time, len(clients), lambda index: clients[index % 12].pool(x, MAX_POOL))


def leave_responses_unread(address, limits, stop_time):
    header = encode_expanding_header(8 * MIB)
    parts = [{"id": index, "request": header, "payload_bytes": 4} for index in range(32)]
    message = pb.PoolStreamRequest(payload=bytes(4 * 32), parts=parts).SerializeToString()
    method = grpc.insecure_channel(address, CHANNEL_OPTIONS).stream_stream(STREAM_METHOD)
    streams = [method(iter([message])) for _ in range(40)]
    time.sleep(max(stop_time - time.monotonic(), 0))
    for stream in streams:
        stream.cancel()


def stall_uploads(address, limits, stop_time):
    """Twenty messages near the size limit, through a forwarder that withholds their ends."""
    row_count = int(limits.max_message_bytes * 0.94) // 4096
    message = encode_request(MAX_POOL, (1, 1, row_count, 1024))
    host, _, port = address.rpartition(":")

    def forward_bytes(source, destination, byte_count):
        with contextlib.suppress(OSError):
            while byte_count > 0 and (data := source.recv(min(byte_count, MIB))):
                destination.sendall(data)
                byte_count -= len(data)

    class Forwarder(socketserver.BaseRequestHandler):
        def handle(self):
            upstream = socket.create_connection((host, int(port)))
            arguments = self.request, upstream, len(message) - MIB
            threading.Thread(target=forward_bytes, args=arguments, daemon=True).start()
            forward_bytes(upstream, self.request, MIB)

    forwarder = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Forwarder)
    threading.Thread(target=forwarder.serve_forever, daemon=True).start()

    def upload(_):
        with grpc.insecure_channel(
            f"127.0.0.1:{forwarder.server_address[1]}", CHANNEL_OPTIONS
        ) as channel:
            channel.unary_unary(POOL_METHOD)(message)

    repeat_calls(stop_time, 20, upload)


def send_medium_unary_messages(address, limits, stop_time):
    message = encode_request(MAX_POOL, (1, 64, 128, 128))
    repeat_unary_calls(address, stop_time, 16, lambda _: message)


def send_largest_unary_messages(address, limits, stop_time):
    row_count = int(limits.max_message_bytes * 0.94) // 4096
    message = encode_request(MAX_POOL, (1, 1, row_count, 1024))
    repeat_unary_calls(address, stop_time, 4, lambda _: message)


def request_largest_unary_responses(address, limits, stop_time):
    header = encode_expanding_header(int(min(limits.max_queued_bytes / 3.1, 500 * MIB)))
    message = framing.prepend_payload([bytes(4)], 4, header)
    repeat_unary_calls(address, stop_time, 2, lambda _: message)


GENERATORS = {
    generator.__name__: generator
    for generator in (
        send_dilated_gradients,
        send_long_kernels,
        send_overflowing_sums,
        send_new_kernels,
        send_new_shapes,
        send_invalid_requests,
        send_dense_messages,
        send_large_tensors,
        send_from_many_local_clients,
        leave_responses_unread,
        stall_uploads,
        send_medium_unary_messages,
        send_largest_unary_messages,
        request_largest_unary_responses,
    )
}


def run_generator(name, address, seconds, start_event):
    limits = Client(address).server_info().limits
    start_event.set()
    GENERATORS[name](address, limits, time.monotonic() + seconds)


@contextlib.contextmanager
def generate_traffic(name, address, seconds):
    """Run the generator `name` in another process, for the block or at most `seconds`."""
    context = multiprocessing.get_context("spawn")
    start_event = context.Event()
    process = context.Process(target=run_generator, args=(name, address, seconds, start_event))
    process.start()
    try:
        assert start_event.wait(60)
        yield
        assert not process.exitcode, f"{name} exited with {process.exitcode}"
    finally:
        process.kill()
        process.join()
