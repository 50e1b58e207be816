"""One vector or score for each text, from micro-batches packed with whole texts."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from plait.batch import Batch, Outputs
from plait.engine.adapting import Adaptation, Scales
from plait.errors import ContextLengthError, InputError
from plait.runtime.checks import whole
from plait.runtime.context import Context
from plait.text.tokenizer import Tokenizer

Pooling = Literal["mean", "cls", "last"]
Floats = NDArray[np.float32]


class Item(NamedTuple):
    tokens: list[int]
    tags: list[int] | None = None
    adaptation: Adaptation | None = None

    def adapted(self, adapters: Scales) -> "Item":
        return self._replace(adaptation=Adaptation(adapters, self.tokens)) if adapters else self

    def add_to(self, batch: Batch, seq: int, outputs: Outputs) -> None:
        rows = len(self.tokens)
        for low, high, mix in self.adaptation.runs(0, rows) if self.adaptation else [(0, rows, None)]:
            wanted = low == 0 if outputs == "first" else high == rows
            tags = self.tags and self.tags[low:high]
            batch.add(self.tokens[low:high], seq=seq, outputs=outputs if wanted else "none", tags=tags, adapters=mix)


class Embedder:
    """Calls from several threads take turns, a micro-batch at a time. `limit` is the most tokens in an item."""

    def __init__(self, context: Context, tokenizer: Tokenizer, limit: int) -> None:
        self._context = context
        self._description = context.description
        self._tokenizer = tokenizer
        self._limit = limit
        self._lock = threading.Lock()

    def text(self, text: str | list[int], truncate: bool) -> Item:
        """Token ids are taken as they are, with no frame added."""
        if isinstance(text, list):
            tokens = [whole("a token", token, 0, self._description.vocab_size - 1) for token in text]
        else:
            tokens = self._tokenizer.encode(text, parse_special=False)
        frame = self._tokenizer.frame
        if excess := self._excess(len(tokens), len(frame.before) + len(frame.after), truncate):
            end = len(tokens) - len(frame.after)
            del tokens[end - excess : end]
        return Item(tokens)

    def pair(self, query: str, document: str, truncate: bool) -> Item:
        """Truncating takes from the end of whichever of the two is longer."""
        tokens, tags = self._tokenizer.encode_pair(query, document)
        frame = self._tokenizer.frame
        framing = len(frame.before) + len(frame.between) + len(frame.after)
        if excess := self._excess(len(tokens), framing, truncate):
            first = len(self._tokenizer.encode(query, add_special=False, parse_special=False))
            second, room = len(tokens) - framing - first, self._limit - framing
            from_first = max(first - max(room - second, (room + (first > second)) // 2), 0)
            cuts = (len(tokens) - len(frame.after), excess - from_first), (len(frame.before) + first, from_first)
            for end, count in cuts:
                del tokens[end - count : end], tags[end - count : end]
        return Item(tokens, tags if self._description.tag_count > 1 else None)

    def embed(self, items: Sequence[Item], pooling: Pooling, advance: Callable[[int], None]) -> Floats:
        """[items, width], not normalised."""
        vectors = np.empty((len(items), self._description.hidden_width), np.float32)
        for pack in self._packs(items):
            if pooling == "mean":
                hidden, start = self._decode([items[i] for i in pack], "none", "all"), 0
                for i in pack:
                    stop = start + len(items[i].tokens)
                    vectors[i] = hidden[start:stop].sum(axis=0) / (stop - start)
                    start = stop
            else:
                row: Outputs = "first" if pooling == "cls" else "last"
                vectors[pack] = self._decode([items[i] for i in pack], row, "outputs")
            advance(len(pack))
        return vectors

    def score(self, items: Sequence[Item], advance: Callable[[int], None]) -> Floats:
        """The classifier's logits: [items], or [items, labels] if it has several labels."""
        scores: dict[int, Floats] = {}
        for pack in self._packs(items):
            row: Outputs = "last" if self._description.causal else "first"
            scores.update(zip(pack, self._decode([items[i] for i in pack], row, "none"), strict=True))
            advance(len(pack))
        table = np.array([scores[i] for i in range(len(items))], np.float32)
        return table.reshape(-1) if table.size == len(items) else table

    def _excess(self, length: int, framing: int, truncate: bool) -> int:
        if not length:
            raise InputError("the text is empty")
        if length > self._limit and not (truncate and framing < self._limit):
            advice = "" if truncate else "; ask for truncation to cut it"
            raise ContextLengthError(f"the text has {length} tokens, but the limit is {self._limit}{advice}")
        return max(length - self._limit, 0)

    def _packs(self, items: Sequence[Item]) -> Iterator[list[int]]:
        context = self._context
        rows, most = min(context.micro_batch, context.size), min(context.sequences, context.slots)
        return packs([len(item.tokens) for item in items], rows, most)

    def _decode(self, items: Sequence[Item], outputs: Outputs, hidden: Literal["none", "outputs", "all"]) -> Floats:
        """Hidden states, or logits if none are asked for."""
        batch = Batch()
        for seq, item in enumerate(items):
            item.add_to(batch, seq, outputs)
        with self._lock:
            # Cleared before, not after, so that an interrupted call cannot leave rows for the next to continue.
            for seq in range(self._context.sequences if self._description.causal else 0):
                if self._context.length(seq):
                    self._context.remove(seq)
            result = self._context.decode(batch, hidden=hidden, logits=hidden == "none")
        found = result.logits if hidden == "none" else result.hidden
        assert found is not None
        return found


def packs(lengths: Sequence[int], rows: int, most: int) -> Iterator[list[int]]:
    """Groups of at most `most` positions whose lengths add up to at most `rows`, unless one alone is longer.

    Each group takes the longest that are left, and fills up with the shortest.
    """
    left = deque(sorted(range(len(lengths)), key=lengths.__getitem__))
    while left:
        pack = [left.pop()]
        room = rows - lengths[pack[0]]
        for end, take in (-1, left.pop), (0, left.popleft):
            while left and len(pack) < most and lengths[left[end]] <= room:
                pack.append(take())
                room -= lengths[pack[-1]]
        yield pack


def normalized(vectors: Floats) -> Floats:
    """Each row scaled to length 1. A row of zeros stays so."""
    lengths: Floats = np.sqrt(np.square(vectors).sum(axis=1, keepdims=True))
    scaled: Floats = vectors / lengths.clip(min=1e-12)
    return scaled
