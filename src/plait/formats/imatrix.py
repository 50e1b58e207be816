"""llama.cpp's importance matrices, as GGUF files and as the older .dat files.

They say how large each input of each matrix is on some text, so that a quantizer can spend its bits where they matter.
"""

import os
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from plait.errors import FileError, InputError
from plait.formats.files import Reader, atomic_path
from plait.formats.gguf_reader import MAX_ENTRIES, read_gguf
from plait.formats.settings import Settings
from plait.quant.tensor import Tensor

_KIND = "an importance matrix"
_SQUARES, _COUNTS = ".in_sum2", ".counts"
_MAX_NAME = 4096
# A .dat file counts chunks and does not say how long they were. This is llama-imatrix's default.
_USUAL_CHUNK = 512


@dataclass(frozen=True, eq=False)
class Sums:
    """One tensor's inputs. A stack of experts has a row for each."""

    squares: NDArray[np.float64]  # [matrices, width]
    counts: NDArray[np.float64]  # [matrices, 1]: the rows that were summed

    def means(self) -> NDArray[np.float32]:
        """A matrix that saw no row has ones, which favour no column."""
        means = np.divide(self.squares, self.counts, out=np.ones_like(self.squares), where=self.counts > 0)
        return means.astype(np.float32)

    def __add__(self, other: "Sums") -> "Sums":
        # Some files run a stack's matrices together, under one count.
        counts = self.counts + other.counts
        return Sums(self.squares.reshape(len(counts), -1) + other.squares.reshape(len(counts), -1), counts)

    def fits(self, other: "Sums") -> bool:
        return self.squares.size == other.squares.size and len({len(self.counts), len(other.counts)} - {1}) <= 1


@dataclass(frozen=True, eq=False)
class Imatrix:
    """Sums by GGUF tensor name, over `chunks` chunks of `chunk_size` tokens from the texts named in `datasets`."""

    sums: Mapping[str, Sums]
    datasets: tuple[str, ...]
    chunks: int
    chunk_size: int

    def __add__(self, other: "Imatrix") -> "Imatrix":
        """As if both texts had been read in one run."""
        sums = dict(self.sums)
        for name, more in other.sums.items():
            if name in sums and not sums[name].fits(more):
                raise InputError(f"the importance matrices are for different models: their sizes of {name} differ")
            sums[name] = sums[name] + more if name in sums else more
        chunks = self.chunks + round(other.chunks * other.chunk_size / self.chunk_size)
        return Imatrix(sums, self.datasets + other.datasets, chunks, self.chunk_size)

    def save(self, path: str | os.PathLike[str], form: Literal["gguf", "dat"] = "gguf") -> None:
        """Replace `path` with a whole file, or leave it as it was."""
        if form not in ("gguf", "dat"):
            raise InputError(f'an importance matrix is saved as "gguf" or "dat", not {form!r}')
        (_write_gguf if form == "gguf" else _write_dat)(Path(os.path.expanduser(path)), self)


def _write_gguf(path: Path, imatrix: Imatrix) -> None:
    from plait.formats.gguf_writer import write_gguf

    metadata = {
        "general.architecture": "imatrix",
        "general.type": "imatrix",
        # llama.cpp's quantizer refuses a file that lacks any of these three.
        "imatrix.datasets": [name.encode(errors="replace").decode() or "text" for name in imatrix.datasets or [""]],
        "imatrix.chunk_count": imatrix.chunks,
        "imatrix.chunk_size": imatrix.chunk_size,
    }
    tensors = [
        Tensor.of(name + suffix, values)
        for name, sums in sorted(imatrix.sums.items())
        for suffix, values in ((_SQUARES, sums.squares), (_COUNTS, sums.counts))
    ]
    write_gguf(path, metadata, {tensor.name: tensor for tensor in tensors})


def _write_dat(path: Path, imatrix: Imatrix) -> None:
    def text(value: str) -> bytes:
        data = value.encode(errors="replace")
        return struct.pack("<i", len(data)) + data

    with atomic_path(path) as partial, partial.open("wb") as file:
        file.write(struct.pack("<i", len(imatrix.sums)))
        for name, sums in sorted(imatrix.sums.items()):
            calls = max(1, -(-int(sums.counts.max()) // imatrix.chunk_size))
            file.write(text(name) + struct.pack("<ii", calls, sums.squares.size))
            file.write((sums.means() * calls).astype("<f4").tobytes())
        file.write(struct.pack("<i", imatrix.chunks) + text(imatrix.datasets[-1] if imatrix.datasets else ""))


def _read_gguf(path: Path) -> Imatrix:
    checkpoint = read_gguf(path)
    tensors, settings, sums = checkpoint.tensors, Settings(checkpoint.metadata, f"{path}: "), {}
    for name in (name.removesuffix(_SQUARES) for name in tensors if name.endswith(_SQUARES)):
        squares, counts = tensors[name + _SQUARES], tensors.get(name + _COUNTS)
        if counts is None or counts.rows * counts.width != squares.rows:
            raise FileError(f"{path} is damaged: {name} lacks a count for each of its matrices")
        with checkpoint.named_in_errors(), np.errstate(invalid="ignore"):
            sums[name] = Sums(
                *(part.floats().astype(np.float64).reshape(squares.rows, -1) for part in (squares, counts))
            )
    if not sums:
        raise FileError(f"{path} is a GGUF file, but not {_KIND}; `plait imatrix` makes one")
    datasets = tuple(settings.items("imatrix.datasets", str, []))
    chunks, size = (settings.integer(f"imatrix.chunk_{key}", 0, low=0) for key in ("count", "size"))
    return Imatrix(sums, datasets, chunks, size or _USUAL_CHUNK)


def _read_dat(reader: Reader) -> Imatrix:
    at, sums = 0, dict[str, Sums]()

    def take(count: int) -> bytes:
        nonlocal at
        if (at := at + count) > reader.size:
            reader.refuse_as_not(f"{_KIND}, or is cut short")
        return reader.read(at - count, count).tobytes()

    def number(low: int, high: int = 2**31) -> int:
        if not low <= (value := int.from_bytes(take(4), "little", signed=True)) <= high:
            reader.refuse_as_not(_KIND)
        return value

    for _ in range(number(1, MAX_ENTRIES)):
        name = take(number(1, _MAX_NAME)).decode(errors="replace")
        if not name.isprintable() or name in sums:
            reader.refuse_as_not(_KIND)
        # The values are means, times the number of calls.
        calls = max(number(0), 1)
        with np.errstate(invalid="ignore"):
            values = np.frombuffer(take(4 * number(1)), "<f4").astype(np.float64)
        sums[name] = Sums(values[None] * _USUAL_CHUNK, np.full((1, 1), float(calls * _USUAL_CHUNK)))
    # The oldest files end here.
    chunks = number(0) if at < reader.size else 0
    dataset = take(number(0, _MAX_NAME)).decode(errors="replace") if at < reader.size else ""
    return Imatrix(sums, (dataset,) if dataset else (), chunks, _USUAL_CHUNK)


def open_imatrix(path: str | os.PathLike[str]) -> Imatrix:
    """A file of either form, whatever its name."""
    reader = Reader(Path(os.path.expanduser(path)))
    is_gguf = reader.read(0, min(4, reader.size)).tobytes() == b"GGUF"
    imatrix = _read_gguf(reader.path) if is_gguf else _read_dat(reader)
    for name, sums in imatrix.sums.items():
        if not all(((values >= 0) & (values < np.inf)).all() for values in (sums.squares, sums.counts)):
            reader.refuse(f"is damaged: {name} has values that are negative or not finite")
    return imatrix


def read_imatrix(path: str | os.PathLike[str]) -> dict[str, NDArray[np.float32]]:
    """Each tensor's mean squared inputs, [matrices, width], by its GGUF name.

    A .dat file does not say where a stack's matrices begin, nor does llama.cpp's GGUF for a matrix for each head.
    Those come as [1, matrices * width], so check an entry's size and then reshape it.
    """
    return {name: sums.means() for name, sums in open_imatrix(path).sums.items()}
