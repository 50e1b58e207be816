"""What a family gives the trunk, and what it is given to build that from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from plait.formats.settings import Settings
from plait.graph.ops import Angles, Node
from plait.models.hf.source import Draft, Source
from plait.models.weights import Weights
from plait.quant.tensor import Tensor

MAX_LAYERS = 1024
MAX_HEAD_WIDTH = 4096

Block = Callable[[Node], Node]


class Parts:
    """A model's GGUF settings, without their architecture prefix, and its tensors.

    With `further`, the blocks that predict further tokens count among its layers, so that they can be built.
    """

    def __init__(self, settings: Settings, weights: Weights, *, causal: bool, further: bool = False) -> None:
        self.settings = settings
        self.weights = weights
        self.causal = settings.flag("attention.causal", causal)
        self.width = settings.integer("embedding_length")
        self.blocks = settings.integer("block_count", high=MAX_LAYERS)
        # The last blocks may predict further tokens, for drafting. They are no part of the trunk.
        self._trunk = self.blocks - settings.integer("nextn_predict_layers", 0, low=0, high=self.blocks - 1)
        self.layers = self.blocks if further else self._trunk
        self.context_length = settings.integer("context_length")
        self._lists: dict[tuple[str, int | None], list[int]] = {}
        # Where layers differ, this is the most that any has.
        self.heads = max(self.per_layer("attention.head_count"))
        if not self.heads:
            settings.malformed("attention.head_count", "at least 1", self.heads)
        self.key_width = settings.integer("attention.key_length", self.width // self.heads, high=MAX_HEAD_WIDTH)
        self.value_width = settings.integer("attention.value_length", self.key_width, high=MAX_HEAD_WIDTH)

    def per_layer(self, key: str, default: int | None = None) -> list[int]:
        """A count or flag that is given once, or as a list with an item for each layer. It may be 0."""
        if (key, default) not in self._lists:
            value = self.settings.get(key, default)
            if not isinstance(value, list):
                value = [self.settings.integer(key, default, low=0)] * self.layers
            elif len(value) not in (self._trunk, self.blocks) or not all(isinstance(n, int) and n >= 0 for n in value):
                self.settings.malformed(key, f"a whole number, or a list of {self.blocks}", value)
            self._lists[key, default] = (value + [max(value)] * (self.blocks - len(value)))[: self.layers]
        return self._lists[key, default]


class Layer(NamedTuple):
    """`mix` lets rows see each other. `feed` treats each row alone, so the trunk may drop rows between the two.

    Either may be missing. `finish` comes last, and takes the rows and the layer's share of `Network.side`.
    """

    mix: Block | None = None
    feed: Block | None = None
    finish: Callable[[Node, Node], Node] | None = None


class LongRope(NamedTuple):
    """The network is built with `short`. A context of more than `length` rows uses `long` in its place."""

    length: int
    short: Angles
    long: Angles


@dataclass(frozen=True)
class Network:
    """A family's blocks, in the order in which the trunk runs them."""

    layers: Sequence[Layer]
    positions: Tensor | None = None  # a learned row for each position, added to the input
    tags: Tensor | None = None  # the same for each tag
    token_scale: float = 1.0  # of token rows, and not of embedding rows
    input_scale: float = 1.0  # of both
    input_norm: Block | None = None
    deepstack: int = 0  # an embedding row holds this many more rows, each to be added after one of the first layers
    side: Callable[[Node], Sequence[Node]] | None = None  # from the first layer's input, a second input for each
    streams: int = 1  # the layers take this many rows side by side, which start alike. `output_norm` makes them one
    spread: Block | None = None  # makes the streams from a row, if they do not start alike
    output_norm: Block | None = None
    hidden_before_norm: bool = False  # whether hidden states are taken before `output_norm`
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # a logit x becomes cap * tanh(x / cap)
    pool: Block | None = None  # mixes rows once more, for the scorer alone
    scorer: Block | None = None  # a reranker's head, in place of the vocabulary's
    multi_axis: bool = False
    idle: Sequence[str] = ()  # how the names start of tensors that files may hold, but that play no part
    long_rope: LongRope | None = None
    rewrite: Callable[[Node], Node] | None = None  # replaces ops of the traced graph, as `Graph.rewritten` does


class Mtp(NamedTuple):
    """What a family says of its MTP heads. `layers` makes a block, given its number; models/mtp.py does the rest.

    Each of the others replaces one usual step of the block with that number.
    """

    layers: Callable[[Parts], Callable[[int], Layer]]
    hnorm: Callable[[Parts, str], Block] | None = None  # given its tensor's name
    norm: Callable[[Parts, str], Block] | None = None  # the same for all of its own norms, if they are not RMS norms
    conclude: Callable[[Parts, int], Block] | None = None  # in place of the last norm
    outside: tuple[
        str, ...
    ] = ()  # how the names start of tensors, in a head's file but not its blocks, that it may use


@dataclass(frozen=True)
class Family:
    """One GGUF architecture, and the kinds of Hugging Face checkpoint that translate to it."""

    architecture: str
    build: Callable[[Parts], Network]
    sources: tuple[Source, ...]
    causal: bool = True
    # Moves the rows and columns that GGUF keeps in another order. It serves adapters too, whose base may be a GGUF
    # file: then the draft has that file's settings and an empty config.
    arrange: Callable[[Draft], None] = lambda draft: None
    mtp: Mtp | None = None
    alternating_experts: bool = False  # in transformers' fused stacks, the outputs of gate and up take turns
    # Matrices with one of these in their names suffer from few bits, so the quantizer leaves them floats, or at Q8_0.
    unquantized: tuple[str, ...] = ()
    eight_bits: tuple[str, ...] = ()
    # For the manual's table: a remark, and the published models that have been compared with transformers.
    notes: str = ""
    checked: tuple[str, ...] = ()
