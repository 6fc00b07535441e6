"""Differentiable pooling of PyTorch tensors. `poolserve.torch` adds local execution.

modules        `replace_pooling`
functional     `pool` and `unpool`, which select the dtype and the operator
fast_path      bypasses the dispatcher in eager mode
operators      the custom operators and their gradients
registration   registers an operator with the dispatcher
kernels        the operators' real and fake kernels
shapes         output shapes for symbolic input sizes
executors      a client as an operator's argument
serialization  a pooling as an operator's argument
"""

from .executors import register_client
from .functional import pool, unpool
from .modules import replace_pooling

__all__ = ["pool", "register_client", "replace_pooling", "unpool"]
