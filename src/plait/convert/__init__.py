"""Changes the type of a model's weights: into a GGUF file, or as the model is loaded."""

from plait.convert.recoding import quantizer
from plait.convert.writing import Converted, convert

__all__ = ["Converted", "convert", "quantizer"]
