"""A prompt as checked rows: runs of token ids and of embeddings."""

from collections.abc import Sequence
from itertools import groupby
from numbers import Integral
from reprlib import repr as short
from typing import Any

import numpy as np

from plait.batch import Batch, Outputs, Span
from plait.errors import BatchError, InputError
from plait.memory.prefix import row_keys
from plait.runtime.checks import Rules
from plait.text.tokenizer import Tokenizer

# Text, token ids, an array of embedding rows, or a list mixing them.
PromptLike = str | Sequence[Any] | np.ndarray[Any, Any]


class Prompt:
    def __init__(self, parts: Sequence[Any], rules: Rules) -> None:
        """Each part is a flat run of token ids or an array of [rows, width]."""
        self._spans = [_span(part, rules) for part in parts if len(part)]
        if not self._spans:
            raise InputError("the prompt is empty")
        self.keys = row_keys(self._spans)
        self.tokens = [token for span in self._spans for token in span.tokens or ()]

    def __len__(self) -> int:
        return len(self.keys)

    def row_tokens(self) -> list[int | None]:
        """Each row's token, or None for an embedding."""
        return [token for span in self._spans for token in span.tokens or [None] * span.rows]

    def add_rows(
        self, batch: Batch, seq: int, start: int, stop: int, outputs: Outputs, snapshots: Sequence[int] = ()
    ) -> None:
        """Add those of rows `start` to `stop` that the prompt has. The "last" output is at row `stop - 1`."""
        for span in self._spans:
            if start < span.rows and stop > 0:
                rows = slice(max(start, 0), stop)
                batch.add(
                    tokens=None if span.tokens is None else span.tokens[rows],
                    embeddings=None if span.embeddings is None else span.embeddings[rows],
                    seq=seq,
                    outputs="none" if outputs == "last" and stop > span.rows else outputs,
                    snapshots=[row - rows.start for row in snapshots if 0 <= row < span.rows] or None,
                )
            start, stop, snapshots = start - span.rows, stop - span.rows, [row - span.rows for row in snapshots]


def prompt_parts(prompt: PromptLike, tokenizer: Tokenizer) -> list[Any]:
    """What a caller gave, with its text tokenized. Only text at the very start gets a BOS."""
    whole = isinstance(prompt, str | bytes | bytearray) or not isinstance(prompt, Sequence)
    parts: list[Any] = []
    for kind, items in groupby([prompt] if whole else prompt, _kind):
        if kind == "text":
            text = "".join(map(str, items))
            opening = [] if parts else list(tokenizer.frame.before)
            ids = tokenizer.encode(text, add_special=False)
            parts.append(ids if ids[: len(opening)] == opening else opening + ids)
        elif kind == "id":
            parts.append(list(items))
        else:
            parts.extend(items)
    return parts


def _kind(item: object) -> str:
    if isinstance(item, str):
        return "text"
    if isinstance(item, Integral) and not isinstance(item, bool):
        return "id"
    if isinstance(item, list | tuple | range) or getattr(item, "ndim", 0) > 0:
        return "rows"
    raise InputError(f"a prompt is made of text, token ids and arrays of embedding rows, not {short(item)}")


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
