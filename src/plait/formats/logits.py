"""The files in which llama-perplexity keeps a base model's predictions, as 16-bit log-probabilities."""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from plait.formats.files import Reader, atomic_path

Floats = NDArray[np.float32]

# A file does not tell apart the tokens that are this far below the likeliest, in nats.
DEPTH = 16.0
MIN_CHUNK = 4

_KIND = "a file of saved logits"
_MAGIC = b"_logits_"
_HEADER = struct.Struct("<8s3i")  # the magic, the chunk size, the vocabulary's size and the number of chunks
_TOP_CODE = 65535


def scored_rows(chunk_size: int) -> range:
    """The rows of a chunk whose predictions count: those that have half of it behind them, and a token after them."""
    return range(chunk_size // 2, chunk_size - 1)


def _record(vocabulary: int) -> np.dtype[np.void]:
    return np.dtype([("step", "<f4"), ("floor", "<f4"), ("codes", "<u2", (vocabulary + vocabulary % 2,))])


class SavedLogits:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._reader = reader = Reader(path)
        start = reader.read(0, min(_HEADER.size, reader.size)).tobytes().ljust(_HEADER.size, b"\0")
        magic, size, self.vocabulary, count = _HEADER.unpack(start)
        if magic != _MAGIC or size < MIN_CHUNK or count < 1 or not 0 < self.vocabulary <= 2**24:
            reader.refuse_as_not(f"{_KIND}; --save-all-logits makes one")
        self._record = _record(self.vocabulary)
        self._start = _HEADER.size + 4 * count * size
        if reader.size != (wanted := self._start + count * len(scored_rows(size)) * self._record.itemsize):
            reader.refuse(f"is cut short or damaged: it has {reader.size:,} bytes, and should have {wanted:,}")
        self.chunks: NDArray[np.int32] = reader.read(_HEADER.size, 4 * count * size).view("<i4").reshape(count, size)
        if self.chunks.min() < 0 or self.chunks.max() >= self.vocabulary:
            reader.refuse("is damaged: it has tokens that are not in its vocabulary")

    def __iter__(self) -> Iterator[Floats]:
        """Each scored row's log-probabilities."""
        for offset in range(self._start, self._reader.size, self._record.itemsize):
            (row,) = self._reader.read(offset, self._record.itemsize).view(self._record)
            if not (0 <= row["step"] <= 1 and -100 <= row["floor"] <= 0):
                self._reader.refuse("is damaged: it has log-probabilities that are out of range")
            yield row["codes"][: self.vocabulary] * row["step"] + row["floor"]


@contextmanager
def logits_writer(path: Path, chunks: NDArray[np.int32], vocabulary: int) -> Iterator[Callable[[Floats], None]]:
    """Gives a function to call with each scored row's log-probabilities. The file appears when the block succeeds."""
    row = np.zeros((), _record(vocabulary))

    def write(log_probabilities: Floats) -> None:
        top = log_probabilities.max()
        floor = max(log_probabilities.min(), top - DEPTH)
        step = (top - floor) / _TOP_CODE
        row["step"], row["floor"] = step, floor
        row["codes"][:vocabulary] = np.rint((log_probabilities - floor) / (step or 1)).clip(0, _TOP_CODE)
        file.write(row.tobytes())

    with atomic_path(path) as partial, partial.open("wb") as file:
        file.write(_HEADER.pack(_MAGIC, chunks.shape[1], vocabulary, len(chunks)) + chunks.astype("<i4").tobytes())
        yield write
