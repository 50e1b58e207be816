"""Run language models on your own hardware."""

from importlib import import_module
from typing import TYPE_CHECKING

from plait.errors import (
    BatchError,
    ContextLengthError,
    FileError,
    InputError,
    NoRoomError,
    PlaitError,
    RollbackError,
    TemplateError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from plait.adapter import Adapter
    from plait.api import Model, load
    from plait.batch import Batch
    from plait.engine.options import SamplingOptions
    from plait.engine.results import LogProb, Piece, Reply, ToolCall
    from plait.engine.waiting import Stream
    from plait.runtime.context import Context

__all__ = [
    "Adapter",
    "Batch",
    "BatchError",
    "Context",
    "ContextLengthError",
    "FileError",
    "InputError",
    "LogProb",
    "Model",
    "NoRoomError",
    "Piece",
    "PlaitError",
    "Reply",
    "RollbackError",
    "SamplingOptions",
    "Stream",
    "TemplateError",
    "ToolCall",
    "UnsupportedError",
    "load",
]

_HOMES = {
    "Adapter": "plait.adapter",
    "Batch": "plait.batch",
    "Context": "plait.runtime.context",
    "LogProb": "plait.engine.results",
    "Model": "plait.api",
    "Piece": "plait.engine.results",
    "Reply": "plait.engine.results",
    "SamplingOptions": "plait.engine.options",
    "Stream": "plait.engine.waiting",
    "ToolCall": "plait.engine.results",
    "load": "plait.api",
}

# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import on first use, so that a command which runs no model does not wait for NumPy."""
        if name not in _HOMES:
            raise AttributeError(f"module 'plait' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return __all__
