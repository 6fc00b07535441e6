"""The reader of Keras 2 and Keras 3 models.

It reads the JSON configuration without Keras, whose loader imports the modules that a file names.
"""

from .model import read_model

__all__ = ["read_model"]
