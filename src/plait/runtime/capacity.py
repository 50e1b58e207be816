"""How many rows a context holds, and in how many pages."""

from collections.abc import Callable, Sequence

from plait.errors import InputError, NoRoomError, UnsupportedError
from plait.graph.state import PAGE, Paged
from plait.memory.history import pages_for
from plait.memory.ledger import spare_pages
from plait.quant.layouts import F16, Q8_0, Layout

KV_TYPES = (F16, Q8_0)


def kv_layout(kv_type: str | Layout, states: Sequence[Paged]) -> Layout:
    """The layout that `kv_type` names, if it can hold these states."""
    layout = next((known for known in KV_TYPES if known.name == str(kv_type).upper()), None)
    if layout is None:
        raise InputError(f"kv_type must be {' or '.join(map(str, KV_TYPES))}, not {kv_type!r}")
    for state in states:
        for width in (state.key_width, state.value_width):
            if width % layout.block:
                needs = f"heads whose width is a multiple of {layout.block}"
                raise UnsupportedError(f"kv_type {layout} needs {needs}, and this model's are {width} wide")
    return layout


def row_bytes(state: Paged, kv_type: Layout) -> int:
    """One row's keys and values."""
    return state.heads * (kv_type.row_bytes(state.key_width) + kv_type.row_bytes(state.value_width))


def capacity(
    size: int, sequences: int, bytes_per_row: int, free_bytes: int, notify: Callable[[str], None] | None
) -> tuple[int, int]:
    """The rows, at most `size`, that fit in `free_bytes`, and the pages to hold them."""
    page_bytes = max(bytes_per_row * PAGE, 1)
    available = free_bytes // page_bytes
    spare = spare_pages(size, sequences)
    # When memory is short, rows are worth more than a promise for hundreds of sequences that may never exist.
    affordable = (available - min(spare, available // 4)) * PAGE
    free = f"{max(free_bytes, 0) / 2**20:,.0f} MiB of memory is free"
    if affordable <= 0:
        raise NoRoomError(f"no room for a context: {free}, and {PAGE} rows take {page_bytes / 2**20:,.2f} MiB")
    if affordable < size and notify:
        notify(f"the context is capped at {affordable} rows instead of {size}, as {free}")
    size = min(size, affordable)
    return size, min(pages_for(size) + spare, available)
