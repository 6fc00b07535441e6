"""Conversion of a pooling to a sequence of the target system's ops.

steps          the ops of a sequence, and their results on a NumPy array
framing        the padding, cropping and slicing that align a layer's windows with the source's
scaling        the factors that correct a layer's divisors
search         the verified sequences for one source
rewriting      equivalent forms of the source, and the sequences for those
formatters/    one module per language: which steps a system has, and their source code
conversion     `convert_to_sequence`
"""

from .conversion import OpSequence, convert_to_sequence

__all__ = ["OpSequence", "convert_to_sequence"]
