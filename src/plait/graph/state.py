"""What a layer keeps between steps. Equal declarations name the same storage."""

from dataclasses import dataclass

# Rows in a page.
PAGE = 32


@dataclass(frozen=True)
class Paged:
    """Keys and values for each row of a sequence.

    Those with a window share a pool of their own, whose pages are freed as they leave the model's widest window.
    """

    layer: int
    heads: int
    key_width: int
    value_width: int
    window: int | None = None


@dataclass(frozen=True)
class Recurrent:
    """`size` float32 that sum up a sequence so far, in a slot. They start as zeros, and only kernels interpret them."""

    layer: int
    name: str
    size: int


State = Paged | Recurrent
