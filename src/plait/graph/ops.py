"""The ops that models are written in. Calling one builds a node; nothing is computed here.

Every node stands for a float32 matrix [rows, width]. Its rows are a step's rows or, after `Crop`, the step's
output rows. Kernels have no bounds checks, so each op checks its shapes as it is built.
"""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Literal

from plait.errors import FileError
from plait.graph.state import Paged
from plait.quant.tensor import Tensor


def require(holds: bool, problem: str) -> None:
    if not holds:
        raise FileError(f"the model's tensors and settings disagree: {problem}")


def require_shape(tensor: Tensor | None, *shape: int) -> None:
    if tensor is not None:
        require(tensor.shape == shape, f"{tensor.name} is {list(tensor.shape)}, not {list(shape)}")


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An op and its result."""

    def __post_init__(self) -> None:
        # Asking now, while the inputs' answers are cached, keeps a deep model from recursing through every layer.
        require(self.width > 0, f"{type(self).__name__} has no columns")
        require(len({node.cropped for node in self.inputs}) <= 1, "an op mixes cropped and uncropped rows")
        _ = self.cropped
        self.check()

    def check(self) -> None:
        """Refuse shapes that do not fit together."""

    @cached_property
    def inputs(self) -> tuple["Node", ...]:
        return tuple(value for field in fields(self) if isinstance(value := getattr(self, field.name), Node))

    @cached_property
    def width(self) -> int:
        return self.inputs[0].width

    @cached_property
    def cropped(self) -> bool:
        """Whether only the output rows are left."""
        return any(node.cropped for node in self.inputs)

    def __add__(self, other: "Node") -> "Node":
        return Combine("add", self, other)

    def __mul__(self, other: "Node | float") -> "Node":
        if isinstance(other, Node):
            return Combine("multiply", self, other)
        return self if other == 1 else Scale(self, other)


@dataclass(frozen=True, eq=False, repr=False)
class Lookup(Node):
    """`scale` times the row of `table` that each row's token, time position or tag picks.

    By token, an embedding row is passed through as it is, unscaled; with "token_or_first" it picks row 0.
    A table's row is followed by `padding` zeros, where an embedding row has columns of its own.
    The runtime checks that indices are in range.
    """

    table: Tensor
    by: Literal["token", "token_or_first", "position", "tag"] = "token"
    scale: float = 1.0
    padding: int = 0

    def check(self) -> None:
        require_shape(self.table, self.table.rows, self.table.width)

    @cached_property
    def width(self) -> int:
        return self.table.width + self.padding


@dataclass(frozen=True, eq=False, repr=False)
class Linear(Node):
    """x @ weight.T + bias."""

    x: Node
    weight: Tensor
    bias: Tensor | None = None

    def check(self) -> None:
        require_shape(self.weight, self.width, self.x.width)
        require_shape(self.bias, self.width)

    @cached_property
    def width(self) -> int:
        return self.weight.rows


@dataclass(frozen=True, eq=False, repr=False)
class Norm(Node):
    """RMS norm, or layer norm if `center`, over each run of `weight.width` columns: a whole row, or each head."""

    x: Node
    weight: Tensor
    eps: float
    bias: Tensor | None = None
    center: bool = False

    def check(self) -> None:
        group = self.weight.width
        require(group > 0 and self.width % group == 0, f"{self.weight.name} does not divide {self.width} columns")
        require_shape(self.weight, group)
        require_shape(self.bias, group)


@dataclass(frozen=True, eq=False, repr=False)
class Magnitude(Node):
    """One column: the root of a row's mean square, or of its variance if `center`, or of `floor` if that is more."""

    x: Node
    center: bool = False
    floor: float = 0.0
    reciprocal: bool = False

    @cached_property
    def width(self) -> int:
        return 1


Activation = Literal[
    "silu", "gelu", "gelu_tanh", "relu", "relu_squared", "sigmoid", "tanh", "softplus", "exp", "signed_root"
]


@dataclass(frozen=True, eq=False, repr=False)
class Activate(Node):
    """A function of each element."""

    kind: Activation
    x: Node


@dataclass(frozen=True, eq=False, repr=False)
class Scale(Node):
    """x * factor."""

    x: Node
    factor: float


@dataclass(frozen=True, eq=False, repr=False)
class Combine(Node):
    """The sum or product of two results, element by element."""

    kind: Literal["add", "multiply"]
    x: Node
    y: Node

    def check(self) -> None:
        require(self.x.width == self.y.width, f"cannot {self.kind} widths {self.x.width} and {self.y.width}")


@dataclass(frozen=True, eq=False, repr=False)
class Angles(Node):
    """`magnitude` times the cosines, then the sines, of position[axes[i]] * frequencies[i], a float32 product.

    `shift` is added to positions first. Layers that rotate alike share one of these.
    """

    frequencies: tuple[float, ...]
    axes: tuple[int, ...]
    magnitude: float = 1.0
    shift: int = 0

    def check(self) -> None:
        valid = len(self.axes) == len(self.frequencies) and all(0 <= axis < 4 for axis in self.axes)
        require(valid, "each RoPE frequency needs one of the four position axes")

    @cached_property
    def width(self) -> int:
        return 2 * len(self.frequencies)


@dataclass(frozen=True, eq=False, repr=False)
class Temperature(Node):
    """One column: 1 + scale * log(1 + (time position + offset) // length). It sharpens attention far into a text."""

    scale: float
    length: int
    offset: int = 0

    def check(self) -> None:
        require(self.length > 0, "a temperature cannot rise every 0 positions")

    @cached_property
    def width(self) -> int:
        return 1


@dataclass(frozen=True, eq=False, repr=False)
class Rotate(Node):
    """RoPE on the first `angles.width` columns of each head.

    Frequency i turns columns (2i, 2i + 1) if `adjacent`, and (i, i + angles.width / 2) otherwise.
    """

    x: Node
    angles: Node  # as `Angles` gives them
    head_width: int
    adjacent: bool

    def check(self) -> None:
        fits = self.angles.width <= self.head_width and self.width % self.head_width == 0
        require(fits, f"cannot rotate {self.angles.width} of each {self.head_width} of {self.width} columns")


@dataclass(frozen=True, eq=False, repr=False)
class Remember(Node):
    """Round each row's keys and values into `state`'s pages. Only ops that read pages take this as an input."""

    keys: Node
    values: Node | None
    state: Paged

    def check(self) -> None:
        found, state = (self.keys.width, self.values.width if self.values else 0), self.state
        wanted = tuple(state.heads * width for width in state.stored_widths)
        fits = state.heads == 1 and state.value_width <= state.key_width
        require(fits or not state.latent, "a latent must be one head, with its values among its keys")
        require(found == wanted, f"keys and values are {found} wide, not {wanted}")
        require(not self.cropped, "cropped rows cannot be remembered")


@dataclass(frozen=True, eq=False, repr=False)
class Recall(Node):
    """The keys and values that another graph has left in `state`'s pages, for the same readers."""

    state: Paged

    @cached_property
    def width(self) -> int:
        return self.state.heads * self.state.key_width


@dataclass(frozen=True, eq=False, repr=False)
class Attend(Node):
    """softmax(scale * queries @ keys.T) @ values, over the remembered rows of each row's sequence.

    Row i of a sequence sees the rows j < `Step.ends`, and with a window only those with |i - j| < window.
    Consecutive query heads share a key head. With `soft_cap`, a score s becomes soft_cap * tanh(s / soft_cap).
    `sinks` has one more score for each query head, which takes its share of the softmax and has no value.
    With `causal`, row i sees no j > i, whatever `Step.ends` says. With `one_sided`, the window hides only earlier rows.
    `window` stands in for the state's. Each of a sequence's first `skipped` rows is seen by no later row.
    With `chunked`, the window does not slide: row i sees back only to the last multiple of it.
    With `sharpen_after`, the capped scores of each later row i are multiplied by log(i) / log(sharpen_after).
    """

    queries: Node
    memory: Remember | Recall
    scale: float
    soft_cap: float = 0.0
    sinks: Tensor | None = None
    causal: bool = False
    one_sided: bool = False
    window: int | None = None
    skipped: int = 0
    chunked: bool = False
    sharpen_after: int = 0

    def check(self) -> None:
        require_shape(self.sinks, self.heads)
        require(not self.sharpen_after or (self.soft_cap > 0 and self.sharpen_after > 1), "scores cannot be sharpened")
        require(not self.memory.state.sparse, "dense attention cannot read a sparse state")
        wanted = self.memory.width
        require(self.queries.width % wanted == 0, f"{self.queries.width} query columns for {wanted} key columns")

    @property
    def heads(self) -> int:
        return self.queries.width // self.memory.state.key_width

    @cached_property
    def width(self) -> int:
        return self.heads * self.memory.state.value_width


@dataclass(frozen=True, eq=False, repr=False)
class Crop(Node):
    """Keep the rows in `Step.outputs`."""

    x: Node

    def check(self) -> None:
        require(not self.x.cropped, "rows are cropped twice")

    @cached_property
    def cropped(self) -> bool:
        return True


@dataclass(frozen=True, eq=False, repr=False)
class Uncrop(Node):
    """Put the output rows back in their places, with finite values of no meaning between them."""

    x: Node

    def check(self) -> None:
        require(self.x.cropped, "only cropped rows can be put back")

    @cached_property
    def cropped(self) -> bool:
        return False


@dataclass(frozen=True, eq=False, repr=False)
class Largest(Node):
    """The `count` largest values of each row, in any order, then their column numbers. Only for remote backends."""

    x: Node
    count: int

    def check(self) -> None:
        require(self.count <= self.x.width <= 2**24, f"cannot number the {self.count} largest of {self.x.width}")

    @cached_property
    def width(self) -> int:
        return 2 * self.count
