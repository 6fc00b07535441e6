"""The gRPC server. A request is decoded, validated, admitted, batched, executed and encoded.

supervisor   the main process: listen address, worker processes, signals, admin endpoints
worker       one gRPC server, from start-up to drain
models       the layers that are served by name; model_file reads them from --models
frontends    the protocols and their event loops; only they know the wire format
handler      the interface that every front end calls
admission    the memory budget, and each client's share of it
scheduler    runs batches inline or on executor threads; fair_queue orders the waiting ones
outcomes     the metrics and log lines of requests
memory       the allocator's settings, and the guard on the resident size
"""
