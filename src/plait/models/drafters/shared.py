"""What the drafters have in common: the target's layers that they read, and a table and head that they may borrow."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Protocol

from plait.errors import FileError
from plait.graph.columns import Join
from plait.graph.ops import Crop, Lookup, Node
from plait.models.blocks.linear import projection
from plait.models.blocks.norm import rms_norm
from plait.models.description import Description
from plait.models.drafters.vocabulary import take_map
from plait.models.family import MAX_LAYERS, Parts
from plait.models.head import Head, Seen

MASK_TOKEN = "tokenizer.ggml.mask_token_id"
# GGUF has no key for whether only the layers with a window are causal. This one follows the architecture.
CAUSAL_WINDOWS = "plait.causal_windows"
# Two exports of one vocabulary may be padded to different sizes.
MOST_PADDING = 256


class Network(Protocol):
    """Building one takes every tensor and setting, and needs no target."""

    def head(self, target: Description, fingerprint: Callable[[], str]) -> Head:
        """Refuse a target that it does not fit."""

    def implied(self, target: Description) -> dict[str, Any]:
        """The settings that the target decides where a file is silent, and that llama.cpp needs spelt out."""


def require_fit(holds: bool, problem: str) -> None:
    if not holds:
        raise FileError(f"this drafter was made for another model: {problem}")


def require_width(width: int, target: Description) -> None:
    require_fit(width == target.width, f"it reads states that are {width} wide, and this model's are {target.width}")


def tapped_layers(parts: Parts, default: list[int] | None = None) -> list[int]:
    """The target's layers whose inputs are read. One past the last stands for the last one's output."""
    layers = parts.settings.items("target_layers", int, default)
    if layers != default and not (0 < len(layers) <= MAX_LAYERS and min(layers) >= 0):
        parts.settings.malformed("target_layers", "a list of layer numbers", layers)
    return layers


def require_layers(layers: Sequence[int], target: Description) -> None:
    fits = min(layers) >= 0 and max(layers) <= target.layers
    require_fit(fits, f"it reads the inputs of layers {list(layers)}, and this model has {target.layers} layers")


def joined_taps(seen: Seen, layers: Sequence[int]) -> Node:
    return reduce(Join, [seen.taps[layer] for layer in layers])


class Ends:
    """From tokens to rows, and from rows to logits. A file may leave either matrix to its target."""

    def __init__(self, parts: Parts) -> None:
        weights, self._width = parts.weights, parts.width
        self.tokens = take_map(weights)
        self.table = weights.matrix("token_embd.weight", None, parts.width) if "token_embd.weight" in weights else None
        self.norm = rms_norm(parts, "output_norm")
        self.output = None
        if self.tokens is not None or "output.weight" in weights:
            self.output = projection(weights, "output", parts.width, None if self.tokens is None else len(self.tokens))

    def check(self, target: Description) -> None:
        size = target.vocab_size
        if not (self.table and self.output):
            require_width(self._width, target)
        if self.table:
            require_fit(self.table.rows >= size, f"it knows {self.table.rows} tokens, and this model has {size}")
        if self.output:
            last = self.output.weight.rows - 1 if self.tokens is None else int(self.tokens[-1])
            require_fit(last < size, f"it can draft token {last}, and this model has {size} tokens")

    def rows(self, theirs: Node) -> Node:
        """Given the target's own. A picture's rows are of no use to another table, so they count as token 0."""
        return Lookup(self.table, "token_or_first") if self.table else theirs

    def logits(self, x: Node, target: Description) -> Node:
        head = self.output or target.trunk.head
        assert head
        return head(self.norm(Crop(x)))
