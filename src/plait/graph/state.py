"""What a layer keeps between steps. Equal declarations name the same storage."""

from dataclasses import dataclass

from plait.errors import UnsupportedError
from plait.quant.layouts import F16, Q8_0, Layout

# Rows in a page.
PAGE = 32
KV_TYPES = (F16, Q8_0)


@dataclass(frozen=True)
class Paged:
    """Keys and values for each row of a sequence.

    Those with a window share a pool of their own, whose pages are freed as they leave the model's widest window.
    A `latent` state has one head and stores no values: they are the first `value_width` columns of its keys.
    A `sparse` state is laid out for reading rows one by one, and only the ops in sparse.py read it. It may keep one
    *entry* for `every` so many rows: the keys and values of the last row of each whole group.
    """

    layer: int
    heads: int
    key_width: int
    value_width: int
    window: int | None = None
    latent: bool = False
    sparse: bool = False
    every: int = 1
    name: str = ""  # tells apart a layer's states

    def __post_init__(self) -> None:
        if self.every != 1 and (not self.sparse or self.window or max(self.every, PAGE) % min(self.every, PAGE)):
            raise UnsupportedError(f"keys cannot be kept for groups of {self.every} rows in pages of {PAGE}")

    @property
    def span(self) -> int:
        """The rows whose room an entry takes. It lies wholly in its last row's page, as earlier ones may be shared."""
        return min(self.every, PAGE)

    def entry_bytes(self, kv_type: Layout) -> int:
        return self.heads * sum(map(kv_type.row_bytes, self.stored_widths))

    def row_bytes(self, kv_type: Layout) -> int:
        """One row's share of an entry, rounded up."""
        return -(-self.entry_bytes(kv_type) // self.span)

    @property
    def stored_widths(self) -> tuple[int, int]:
        """The numbers kept for a head's keys and for its values."""
        return self.key_width, 0 if self.latent else self.value_width

    def check_type(self, kv_type: Layout) -> None:
        """Refuse a type that cannot hold these keys and values."""
        if kv_type not in KV_TYPES:
            raise UnsupportedError(f"keys and values cannot be kept as {kv_type}")
        for width in (self.key_width, self.value_width):
            if width % kv_type.block:
                needs = f"heads whose width is a multiple of {kv_type.block}"
                raise UnsupportedError(f"kv_type {kv_type} needs {needs}, and this model's are {width} wide")


@dataclass(frozen=True)
class Recurrent:
    """`size` float32 that sum up a sequence so far, in a slot. They start as zeros, and only kernels interpret them."""

    layer: int
    name: str
    size: int


State = Paged | Recurrent
