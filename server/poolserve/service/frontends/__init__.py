"""The protocols that the server speaks. Each decodes calls into requests for the handler.

event_loop        one thread that serves many clients in turns
completion_queue  the adapter for grpcio's private API
grpc_server       the event loop for gRPC calls: authentication, request IDs and stall timeouts
load_shedding     ends uploads when the worker is at its memory limit
pool_service      the methods of poolserve.v1.PoolService; messages converts their messages
inference         the Open Inference Protocol
session           the calls of one stream; stream_requests turns its frames into requests
session_manager   the open streams: their limit and their drain
shared_memory     the event loop for clients on the same host; socket_transport is their I/O
reflection        gRPC server reflection
"""
