"""The client transport. `Client` and `AsyncClient` both submit calls to a `ConnectionPool`.

connection_pool  load balancing and deadlines; retry_policy decides on retries
connection       joins a protocol and a transport, and decides which thread reads
protocol         the stream protocol, as a state machine with no I/O
flow_control     the limit on a connection's in-flight calls and bytes
base             the interface of a transport
grpc_transport   a stream over gRPC; the adapter for grpcio's private API
socket_transport a stream over the Unix socket of a server on this host
handshake        opens a stream, and moves it to shared memory if the server offers that
call             per-call state and client statistics
chunking         sends a large tensor as several calls
futures          cancellable futures for threads and asyncio
channel          gRPC channels, TLS and tokens
fork             closes the channels before a fork
shared_memory    the allocator for memory shared with a server on this host
private_copies   a forked child's copies of the arrays in that memory
"""
