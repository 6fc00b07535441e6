"""The reader of `torch.export` archives and of `torch.nn.Module` objects.

It reads the archive's JSON graph, because `torch.export.load` unpickles other members.
"""

from .model import read_model, read_module

__all__ = ["read_model", "read_module"]
