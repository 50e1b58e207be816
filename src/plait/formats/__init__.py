"""GGUF files, Hugging Face folders and hub names, each opened as one `Checkpoint`."""

from plait.formats.checkpoint import Checkpoint
from plait.formats.sources import open_checkpoint

__all__ = ["Checkpoint", "open_checkpoint"]
