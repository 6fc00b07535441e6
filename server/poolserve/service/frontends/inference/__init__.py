"""The Open Inference Protocol, with the extensions that Triton's clients need.

service        the methods of inference.GRPCInferenceService
stream         one ModelStreamInfer call
decoder        a request's header to a job, with a cache; the encoding of its response
tensors        datatypes, and the two encodings of tensor data
metadata       the descriptions of a model
inference_pb2  the generated messages, in a descriptor pool of their own
"""
