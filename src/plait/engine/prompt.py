"""A prompt as checked rows: runs of token ids, of embeddings and of pictures' rows."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from numbers import Integral
from reprlib import repr as short
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from plait.batch import Batch, Outputs, Span
from plait.engine.adapting import Adaptation, Scales
from plait.engine.images import Eyes, Sight, Tile
from plait.errors import BatchError, InputError
from plait.media.parts import is_image_part, source_of
from plait.media.picture import Picture
from plait.memory.prefix import named_keys, row_keys
from plait.runtime.checks import Rules
from plait.text.rows import IMAGE_ROW, Rows
from plait.text.tokenizer import Tokenizer

# Text, token ids, an array of embedding rows, or a list mixing them with pictures.
PromptLike = str | Sequence[Any] | np.ndarray[Any, Any]

_MADE_OF = "a prompt is made of text, token ids and arrays of embedding rows, or is a list of those and images"


class _Placed(NamedTuple):
    tile: Tile
    start: int  # its first row
    positions: NDArray[np.int32] | None


class Prompt:
    def __init__(self, parts: Sequence[Any], rules: Rules, adapters: Scales) -> None:
        """Each part is a flat run of token ids, an array of [rows, width] or a picture's tile."""
        self._runs: list[tuple[int, Span | _Placed]] = []  # each after its first row
        self._tiles: list[_Placed] = []
        self.tokens: list[int] = []
        keys = []
        row = position = 0
        for part in filter(len, parts):
            if isinstance(part, Tile):
                self._tiles.append(_Placed(part, row, part.positions(position)))
                self._runs.append((row, self._tiles[-1]))
                keys.append(named_keys(part.sight.picture.digest + b"tile %d" % part.number, part.rows, part.causal))
                row, position = row + part.rows, position + part.advance
            else:
                span = _span(part, rules)
                self._runs.append((row, span))
                self.tokens += span.tokens or ()
                keys.append(row_keys([span]))
                row, position = row + span.rows, position + span.rows
        if not keys:
            raise InputError("the prompt is empty")
        self.keys = np.concatenate(keys)
        self.adaptation = Adaptation(adapters, self.row_tokens() if adapters else ())
        if self.adaptation.last or self.adaptation.changes:
            self.keys = self.adaptation.keyed(self.keys)
        self.image_rows = sum(placed.tile.rows for placed in self._tiles)

    def __len__(self) -> int:
        return len(self.keys)

    def row_tokens(self, start: int = 0, stop: int | None = None) -> list[int | None]:
        """Each row's token, or None for an embedding."""
        stop = len(self) if stop is None else stop
        tokens: list[int | None] = [None] * (stop - start)
        for row, run in self._runs:
            if isinstance(run, Span) and run.tokens and (low := max(row, start)) < (high := min(row + run.rows, stop)):
                tokens[low - start : high - start] = run.tokens[low - row : high - row]
        return tokens

    def unencoded(self, start: int) -> dict[Sight, int]:
        """The pictures that have yet to be given their rows from `start` on, each with the first such row."""
        missing: dict[Sight, int] = {}
        if start < len(self.keys):
            for tile, first, _ in self._tiles:
                if tile.sight.rows is None and first + tile.rows > start:
                    missing.setdefault(tile.sight, max(first, start))
        return missing

    def release(self) -> None:
        """Let go of the pictures' rows and the adapters' weights."""
        self.adaptation = Adaptation({}, ())
        for placed in self._tiles:
            placed.tile.sight.rows = None

    def uncut(self, start: int, stop: int) -> int:
        """`stop`, unless that is inside a bidirectional tile: then the tile's start, or failing that its end."""
        for tile, first, _ in self._tiles:
            if first < stop < first + tile.rows and not tile.causal:
                return first if first > start else first + tile.rows
        return stop

    def add_rows(
        self, batch: Batch, seq: int, start: int, stop: int, outputs: Outputs, snapshots: Sequence[int] = ()
    ) -> None:
        """Add those of rows `start` to `stop` that the prompt has. The "last" output is at row `stop - 1`."""
        snapshots = [row for row in snapshots if self.uncut(0, row) == row]
        for first, run in self._runs:
            end = first + (run.rows if isinstance(run, Span) else run.tile.rows)
            for low, high, mix in self.adaptation.runs(max(start, first), min(stop, end)):
                batch.add(
                    **_contents(run, slice(low - first, high - first)),
                    seq=seq,
                    outputs="none" if outputs == "last" and stop > high else outputs,
                    snapshots=[row - low for row in snapshots if low <= row < high] or None,
                    adapters=mix,
                )


def _contents(run: Span | _Placed, rows: slice) -> dict[str, Any]:
    if isinstance(run, _Placed):
        tile, _, positions = run
        assert tile.sight.rows is not None
        return {
            "embeddings": tile.sight.rows[tile.number][rows],
            "positions": None if positions is None else positions[rows],
            "causal": tile.causal,
        }
    return {
        "tokens": None if run.tokens is None else run.tokens[rows],
        "embeddings": None if run.embeddings is None else run.embeddings[rows],
    }


def prompt_parts(prompt: PromptLike, tokenizer: Tokenizer, eyes: Eyes) -> list[Any]:
    """What a caller gave, with its text tokenized and its pictures laid out. Only text at the start gets a BOS."""
    if isinstance(prompt, bytes | bytearray):
        raise InputError(f"{_MADE_OF}, not {short(prompt)}")
    whole = isinstance(prompt, str) or not isinstance(prompt, Sequence)
    parts: list[Any] = []
    for kind, items in groupby([prompt] if whole else prompt, _kind):
        if kind == "text":
            ids, sights = _tokenized(items, tokenizer, eyes)
            parts += with_tiles(ids if parts else tokenizer.opened(ids), sights)
        elif kind == "id":
            parts.append(list(items))
        else:
            parts.extend(items)
    return parts


def with_tiles(tokens: list[int], sights: Sequence[Sight]) -> list[list[int] | Tile]:
    """Runs of tokens, and the pictures' tiles where `IMAGE_ROW` holds their places."""
    parts: list[list[int] | Tile] = []
    done = 0
    for tile in (tile for sight in sights for tile in sight.tiles):
        start = tokens.index(IMAGE_ROW, done)
        parts += tokens[done:start], tile
        done = start + tile.rows
    return [*parts, tokens[done:]]


def _tokenized(items: Iterable[object], tokenizer: Tokenizer, eyes: Eyes) -> tuple[list[int], list[Sight]]:
    """Text and pictures, as one: the text of a picture's layout may share a token with its neighbour."""
    texts: list[str] = []
    sights: list[Sight] = []
    rows = None
    for item in items:
        if isinstance(item, str):
            texts.append(item)
            continue
        name, (before, after) = f"image {len(sights) + 1}", eyes.vision.family.frame
        sights.append(eyes.look(Picture.of(source_of(item, name), name), len(sights)))
        rows = rows or Rows()
        texts.append(rows.write([before, *sights[-1].layout, after]))
    parts = tokenizer.split("".join(texts))
    return rows.encode(tokenizer, parts) if rows else tokenizer.encode_parts(parts), sights


def _kind(item: object) -> str:
    if type(item) is int:  # the check for any other integer is ten times slower
        return "id"
    if isinstance(item, str):
        return "text"
    if isinstance(item, Integral) and not isinstance(item, bool):
        return "id"
    if is_image_part(item):
        return "text"
    if isinstance(item, list | tuple | range) or getattr(item, "ndim", 0) > 0:
        return "rows"
    raise InputError(f"{_MADE_OF}, not {short(item)}")


def _span(part: Any, rules: Rules) -> Span:
    """Checked here as `decode` would, so that the caller gets the error and no step is spoiled."""
    batch = Batch()
    try:
        if isinstance(part[0], list | tuple) or getattr(part, "ndim", 1) > 1 or getattr(part[0], "ndim", 0):
            batch.add(embeddings=part)
        else:
            batch.add(tokens=part)
    except BatchError as problem:
        raise InputError(f"the prompt's {str(problem).removeprefix('span 0: ')}") from None
    (span,) = batch.spans
    if cause := rules.problem(span):
        raise InputError(f"the prompt: {cause}")
    return span
