"""What a Python user sees."""

from plait.api.loading import load
from plait.api.model import Model, read_tokenizer

__all__ = ["Model", "load", "read_tokenizer"]
