"""What a Python user sees."""

from importlib import import_module
from typing import TYPE_CHECKING

from plait.api.loading import load

__all__ = ["Model", "load", "read_tokenizer"]

if TYPE_CHECKING:
    from plait.api.loaded import read_tokenizer
    from plait.api.model import Model
else:

    def __getattr__(name: str) -> object:
        """`load` has work to start before the engine is imported."""
        if name not in __all__:
            raise AttributeError(f"module 'plait.api' has no attribute {name!r}")
        return getattr(import_module("plait.api.model" if name == "Model" else "plait.api.loaded"), name)
