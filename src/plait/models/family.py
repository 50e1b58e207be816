"""What a family gives the trunk, and what it is given to build that from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from plait.formats.settings import Settings
from plait.graph.ops import Node
from plait.models.hf.source import Source
from plait.models.weights import Weights
from plait.quant.tensor import Tensor

MAX_LAYERS = 1024
MAX_HEAD_WIDTH = 4096

Block = Callable[[Node], Node]


class Parts:
    """A model's GGUF settings, without their architecture prefix, and its tensors."""

    def __init__(self, settings: Settings, weights: Weights, *, causal: bool) -> None:
        self.settings = settings
        self.weights = weights
        self.causal = settings.flag("attention.causal", causal)
        self.width = settings.integer("embedding_length")
        self.layers = settings.integer("block_count", high=MAX_LAYERS)
        self.context_length = settings.integer("context_length")
        self.heads = max(self.per_layer("attention.head_count"))
        if not self.heads:
            settings.malformed("attention.head_count", "at least 1", 0)
        self.key_width = settings.integer("attention.key_length", self.width // self.heads, high=MAX_HEAD_WIDTH)
        self.value_width = settings.integer("attention.value_length", self.key_width, high=MAX_HEAD_WIDTH)

    def per_layer(self, key: str, default: int | None = None) -> list[int]:
        """A count that a file gives once, or for each layer. It is 0 in a layer that has no use for it."""
        settings = self.settings
        if not isinstance(settings.get(key, default), list):
            return [settings.integer(key, default, low=0)] * self.layers
        counts = settings.items(key, int, count=settings.integer("block_count"))
        if min(counts) < 0:
            settings.malformed(key, "a count for each layer", counts)
        return counts


class Layer(NamedTuple):
    """`mix` lets rows see each other. `feed` treats each row alone, so the trunk may drop rows between the two."""

    mix: Block
    feed: Block


@dataclass(frozen=True)
class Network:
    """A family's blocks, in the order in which the trunk runs them."""

    layers: Sequence[Layer]
    positions: Tensor | None = None  # a learned row for each position, added to the input
    tags: Tensor | None = None  # the same for each tag
    input_norm: Block | None = None
    output_norm: Block | None = None
    pool: Block | None = None  # mixes rows once more, for the scorer alone
    scorer: Block | None = None  # a reranker's head, in place of the vocabulary's
    multi_axis: bool = False


@dataclass(frozen=True)
class Family:
    """One GGUF architecture, and the kinds of Hugging Face checkpoint that translate to it."""

    architecture: str
    build: Callable[[Parts], Network]
    sources: tuple[Source, ...]
    causal: bool = True
