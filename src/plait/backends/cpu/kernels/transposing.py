"""Interleaving the rows of a panel's block with vector shuffles, which is several times faster than unit by unit."""

from collections.abc import Iterator, Mapping

from plait.backends.cpu.simd import Index, Pointer, Type, Value

# Shuffles are cheap only within this many bytes of a register.
_SPAN = 16


def runs_in(units: Mapping[int, Type]) -> Iterator[range]:
    """The offsets of each run of like units that fills a span."""
    taken = 0
    for offset, unit in units.items():
        run = range(offset, offset + _SPAN, unit.bits // 8)
        if offset >= taken and unit.bits > 8 and all(units.get(place) == unit for place in run):
            taken = run.stop
            yield run


def transpose(source: Pointer, stride: Index, target: Pointer, rows: int) -> None:
    """Unit j of a span of row i goes to `target[j * rows + i]`. Rows are `stride` bytes apart in `source`."""
    side = 8 * _SPAN // target.type.bits
    spans = min(2, rows // side)
    low = [span * side + i // 2 + i % 2 * spans * side for span in range(spans) for i in range(side)]
    high = [lane + side // 2 for lane in low]
    for first in range(0, rows, spans * side):
        loaded = [(source + stride * (first + row)).view(target.type).load(0, side) for row in range(spans * side)]
        vectors = [Value.join(loaded[row::side]) for row in range(side)]
        for _ in range(side.bit_length() - 1):
            pairs = zip(vectors[: side // 2], vectors[side // 2 :], strict=True)
            vectors = [a.shuffle(half, b) for a, b in pairs for half in (low, high)]
        for unit, vector in enumerate(vectors):
            target[unit * rows + first] = vector
