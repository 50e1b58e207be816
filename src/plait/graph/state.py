"""What a layer keeps between steps."""

from dataclasses import dataclass

# Rows in a page.
PAGE = 32


@dataclass(frozen=True)
class Paged:
    """Keys and values for each row of a sequence. Equal declarations name the same storage."""

    layer: int
    heads: int
    key_width: int
    value_width: int
    window: int | None = None
