"""Models as descriptions: plain Python over the graph's ops, built from a checkpoint's settings and tensors."""

from plait.models.description import Description, describe
from plait.models.hf.translate import recognise

__all__ = ["Description", "describe", "recognise"]
