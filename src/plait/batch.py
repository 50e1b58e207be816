"""A batch: spans of token rows or embedding rows, for any number of sequences."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from plait.adapter import Adapter, Mix
from plait.errors import BatchError

Outputs = Literal["last", "first", "all", "none"]

# Kernels index with int32.
MAX_INT = 2**31 - 1


@dataclass(slots=True, eq=False)
class Span:
    """Consecutive rows of one sequence, or of several that share them. `Batch.add` makes these; nothing alters them."""

    rows: int
    tokens: "array[int] | None"
    embeddings: NDArray[np.float32] | None  # [rows, width]
    seqs: tuple[int, ...]
    outputs: Outputs
    causal: bool | None  # None: as the model was trained
    positions: NDArray[np.int32] | None  # [rows, 4]
    tags: NDArray[np.int32] | None  # [rows]
    snapshots: tuple[int, ...] | Literal["all"] = ()  # counts of its rows, ascending
    adapters: Mix | None = None  # never an empty one


class Batch:
    """The rows for one call of `Context.decode`."""

    def __init__(self, spans: Iterable[Span] = ()) -> None:
        self.spans = list(spans) if isinstance(spans, Iterable) else [spans]
        if not all(isinstance(span, Span) for span in self.spans):
            raise BatchError("a batch starts empty, or with another batch's spans; give it tokens with `add`")

    def add(
        self,
        tokens: ArrayLike | None = None,
        *,
        embeddings: ArrayLike | None = None,
        seq: int | Sequence[int] = 0,
        outputs: Outputs = "last",
        causal: bool | None = None,
        positions: ArrayLike | None = None,
        tags: ArrayLike | None = None,
        snapshots: ArrayLike | Literal["all"] | None = None,
        adapters: Mapping[Adapter, float] | Mix | None = None,
    ) -> None:
        """Append a span, copying its data. What depends on the model or on its memory is checked by `decode`.

        Args:
            tokens: Token ids. Give these or `embeddings`.
            embeddings: Input rows, [rows, the model's input width].
            seq: The sequence that the rows continue, or several that share them.
            outputs: The rows that give logits: "last", "first", "all" or "none".
            causal: False lets each row see the whole span. The default is True, except for encoders.
            positions: [rows], or [rows, 4] as (time, y, x, extra). By default they continue the sequence.
            tags: One for each row or one for all, such as BERT's token types.
            snapshots: Where a windowed or recurrent model must be able to cut the sequence later: after so many of
                the span's rows, for each number in a list; or "all", for every row until the sequence's next decode.
            adapters: The adapters that these rows are computed with, each with its scale.
        """
        try:
            ids = None if tokens is None else _token_ids(tokens)
            vectors = None if embeddings is None else _vectors(embeddings)
            rows = _row_count(ids, vectors)
            if not isinstance(outputs, str) or outputs not in ("last", "first", "all", "none"):
                raise BatchError(f'outputs must be "last", "first", "all" or "none", not {outputs!r}')
            if causal is not None and not isinstance(causal, bool | np.bool_):
                raise BatchError(f"causal must be True or False, not {causal!r}")
            seqs = (seq,) if type(seq) is int else _sequence_ids(seq)
            axes = None if positions is None else _positions(positions, rows)
            marks = None if tags is None else _tags(tags, rows)
            kept = () if snapshots is None else _snapshots(snapshots, rows, causal is None or bool(causal))
            mix = None if adapters is None else Mix.of(adapters)
        except BatchError as problem:
            raise BatchError(f"span {len(self.spans)}: {problem}") from None
        causal = None if causal is None else bool(causal)
        self.spans.append(Span(rows, ids, vectors, seqs, outputs, causal, axes, marks, kept, mix or None))

    @property
    def rows(self) -> int:
        return sum(span.rows for span in self.spans)

    def __repr__(self) -> str:
        return f"<Batch of {self.rows} rows in {len(self.spans)} spans>"


def token_positions(times: ArrayLike) -> NDArray[np.int32]:
    """[rows, 4]: a token at p is at (p, p, p, 0)."""
    column = np.asarray(times, np.int32)[:, None]
    positions = np.zeros((len(column), 4), np.int32)
    positions[:, :3] = column
    return positions


def _row_count(ids: "array[int] | None", vectors: NDArray[np.float32] | None) -> int:
    if ids is not None and vectors is not None:
        raise BatchError("it has both tokens and embeddings; add them as two spans")
    given = ids if vectors is None else vectors
    if given is None:
        raise BatchError("it has neither tokens nor embeddings")
    if len(given) == 0:
        raise BatchError("it is empty")
    return len(given)


def _as_array(name: str, values: ArrayLike) -> NDArray[Any]:
    try:
        return np.asarray(values)
    # torch raises RuntimeError for a tensor that needs gradients.
    except (TypeError, ValueError, RuntimeError) as problem:
        raise BatchError(f"{name} cannot be read as an array: {' '.join(str(problem).split())}") from None


def _integers(name: str, values: ArrayLike) -> NDArray[np.int32]:
    found = _as_array(name, values)
    if found.size and (found.dtype.kind not in "iu" or found.min() < -MAX_INT or found.max() > MAX_INT):
        problem = "are out of range" if found.dtype.kind in "iu" else f"are {found.dtype.type.__name__}"
        raise BatchError(f"{name} must be 32-bit integers, and these {problem}")
    return found.astype(np.int32, order="C")


def _token_ids(tokens: ArrayLike) -> "array[int]":
    if isinstance(tokens, list):
        # Every generated token passes here, and this is ten times quicker than NumPy.
        try:
            return array("i", tokens)
        except (TypeError, OverflowError):
            pass
    ids = _integers("tokens", tokens)
    if ids.ndim != 1:
        raise BatchError(f"tokens must be a flat list, not of shape {list(ids.shape)}")
    return array("i", ids.tobytes())


def _vectors(embeddings: ArrayLike) -> NDArray[np.float32]:
    found = _as_array("embeddings", embeddings)
    if not np.can_cast(found.dtype, np.float32, "same_kind"):
        raise BatchError(f"embeddings must be real numbers, not {found.dtype.type.__name__}")
    if found.ndim != 2:
        raise BatchError(f"embeddings must be of shape [rows, width], not {list(found.shape)}")
    # A value too large for float32 becomes infinite, which `decode` refuses.
    with np.errstate(over="ignore"):
        return found.astype(np.float32, order="C")


def _sequence_ids(seq: ArrayLike) -> tuple[int, ...]:
    ids = np.atleast_1d(_integers("sequence ids", seq))
    if ids.ndim != 1 or not 0 < len(ids) == len(set(ids.tolist())):
        raise BatchError("seq must be a sequence id, or a list of different ones")
    return tuple(ids.tolist())


def _positions(positions: ArrayLike, rows: int) -> NDArray[np.int32]:
    found = _integers("positions", positions)
    if found.shape not in ((rows,), (rows, 4)):
        raise BatchError(f"positions must be of shape [{rows}] or [{rows}, 4], not {list(found.shape)}")
    return token_positions(found) if found.ndim == 1 else found


def _tags(tags: ArrayLike, rows: int) -> NDArray[np.int32]:
    found = _integers("tags", tags)
    if found.shape not in ((), (rows,)):
        raise BatchError(f"tags must be one number or of shape [{rows}], not {list(found.shape)}")
    return np.full(rows, found, np.int32)


def _snapshots(snapshots: ArrayLike, rows: int, causal: bool) -> tuple[int, ...] | Literal["all"]:
    if isinstance(snapshots, str) and snapshots == "all":
        return "all"
    found = None if isinstance(snapshots, str) else _integers("snapshots", snapshots)
    if found is None or found.ndim != 1 or ((found < 0) | (found > rows)).any():
        raise BatchError(f'snapshots must be "all", or a list of numbers of rows from 0 to {rows}')
    if not causal and (found % rows).any():
        raise BatchError("a bidirectional span can have snapshots only before it and after it")
    return tuple(sorted(set(found.tolist())))
