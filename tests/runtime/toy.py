"""A small model whose arithmetic is hashing, so that any misplaced row, position, tag or mask changes a result.

`ToyBackend` runs it through pages, as `Step` specifies. `recompute` runs it on a plain list of rows.
"""

import hashlib
from itertools import accumulate
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from plait.graph.state import PAGE, Paged, Recurrent
from plait.runtime.context import Context

VOCAB, WIDTH, TAGS = 50, 3, 2
# Eight bytes a row in F16.
STATES = (Paged(0, 1, 2, 2), Paged(1, 1, 2, 2))
PAGE_BYTES = 2 * 8 * PAGE
WINDOW = 20
KINDS = {
    "dense": STATES,
    "windowed": (Paged(0, 1, 2, 2, WINDOW), STATES[1], Paged(2, 1, 2, 2, 3)),
    "all windowed": (Paged(0, 1, 2, 2, PAGE + 1),),
    "recurrent": (Recurrent(0, "sum", 2),),
    "hybrid": (Recurrent(0, "sum", 2), STATES[1]),
    "everything": (Recurrent(0, "sum", 2), STATES[1], Paged(2, 1, 2, 2, WINDOW)),
}


class Row(NamedTuple):
    content: object  # a token, or a tuple of floats
    position: tuple
    tag: int
    end: int  # it sees the rows before this one


def mix(*parts):
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def attend(cells, index):
    return mix(cells.tobytes(), index)


def seen(state, index, end):
    return slice(max(index - state.window + 1, 0), min(end, index + state.window)) if state.window else slice(0, end)


def as_floats(values):
    return np.array([[value & 0xFFFFFF, value >> 40] for value in values], np.float32).reshape(-1, 2)


def recompute(rows, states=STATES):
    """Every row's hidden state. Logits are their negatives."""
    values = [mix(row.content, row.position, row.tag) for row in rows]
    for state in states:
        if isinstance(state, Recurrent):
            values = list(accumulate(values, mix, initial=0))[1:]
        else:
            cells = np.array(values, np.uint64)
            values = [attend(cells[seen(state, i, row.end)], i) for i, row in enumerate(rows)]
    return as_floats(values)


def describe(**changes):
    def graph(hidden, taps, logits, adapters=()):
        cropped = {f"tap.{layer}": False for layer in taps}
        cropped |= {"logits": True} if logits else {}
        cropped |= {} if hidden == "none" else {"hidden": hidden == "outputs"}
        return SimpleNamespace(outputs={name: SimpleNamespace(cropped=crop) for name, crop in cropped.items()})

    settings = {"architecture": "toy", "fingerprint": "toy-1", "vocab_size": VOCAB, "input_width": WIDTH, "layers": 2}
    settings |= {"usual_size": 256, "max_position": None, "tag_count": TAGS, "multi_axis": False, "causal": True}
    made = SimpleNamespace(**settings | {"states": STATES, "graph": graph} | changes, for_size=lambda size: made)
    made.head, made.trunk_states = None, made.states
    return made


class ToyBackend:
    """A backend and its one storage."""

    remote = accelerated = False

    def __init__(self, free=1 << 30):
        self.free = free
        self.steps, self.results, self.copies, self.plans = [], [], 0, 0
        self.before_step = lambda: None

    def free_bytes(self):
        return self.free

    def storage(self, states, pages, kv_type, window_pages, slots):
        self.cells = {}
        for state in states:
            shape = (slots, 1) if isinstance(state, Recurrent) else ((state.window and window_pages) or pages, PAGE)
            self.cells[state] = np.full(shape, 0xDEAD, np.uint64)
            if isinstance(state, Recurrent):
                self.cells[state][0] = 0
        return self

    def copy(self, source, target, windowed):
        self.copies += 1
        for state, cells in self.cells.items():
            if isinstance(state, Paged) and bool(state.window) == windowed:
                cells[target] = cells[source]

    @property
    def nbytes(self):
        return sum(cells.nbytes for cells in self.cells.values())

    def read(self, state, pages):
        return self.cells[state][list(pages)].reshape(-1, 1).view(np.uint8)

    def write(self, state, pages, rows):
        self.cells[state][list(pages)] = rows.view(np.uint64).reshape(len(pages), -1)

    def plan(self, graph):
        assert graph.outputs.keys() & {"logits", "hidden"}, "this graph leaves layers out"
        self.plans += 1
        return SimpleNamespace(run=lambda step: self._run(graph, step))

    def _run(self, graph, step):
        self.before_step()
        self.steps.append(step)
        for name in ("tokens", "positions", "tags", "indices", "ends", "runs", "pages", "outputs"):
            assert getattr(step, name).dtype == np.int32 and getattr(step, name).flags.c_contiguous
        assert (np.diff(step.outputs) > 0).all()
        assert step.runs[:, 0].tolist() == [0, *np.cumsum(step.runs[:-1, 1])]
        tables = []
        for first, count, table in step.runs.tolist():
            assert (np.diff(step.indices[first : first + count]) == 1).all()
            assert (np.diff(step.ends[first : first + count]) >= 0).all()
            tables += [table] * count
        contents = [
            token if token >= 0 else tuple(step.embeddings[-1 - token].tolist()) for token in step.tokens.tolist()
        ]
        values = list(map(mix, contents, map(tuple, step.positions.tolist()), step.tags.tolist()))
        places = list(zip(tables, step.indices.tolist(), step.ends.tolist(), strict=True))
        for state, cells in self.cells.items():
            if isinstance(state, Recurrent):
                values = _recur(cells[:, 0], step, values)
                continue
            pages = step.window_pages if state.window else step.pages
            for (table, index, _), value in zip(places, values, strict=True):
                cells[pages[table + index // PAGE], index % PAGE] = value
            values = [
                attend(cells[pages[table : table - (-end // PAGE)]].ravel()[seen(state, index, end)], index)
                for table, index, end in places
            ]
        hidden = as_floats(values)
        results = {
            name: (-1 if name == "logits" else 1) * (hidden[step.outputs] if node.cropped else hidden)
            for name, node in graph.outputs.items()
        }
        self.results.append(results)
        return results


def _recur(cells, step, values):
    assert step.slots.dtype == np.int32 and step.slots.flags.c_contiguous and step.slots[:, 1].all()
    runs = [step.slots[first : first + count] for first, count, _ in step.runs.tolist()]
    for run in runs:
        assert np.array_equal(run[1:, 0], run[:-1, 1])
        assert not any(np.isin(run[:, 1], other).any() for other in runs if other is not run)
    results = []
    for (read, write), value in zip(step.slots.tolist(), values, strict=True):
        cells[write] = result = mix(int(cells[read]), value)
        results.append(result)
    return results


def toy(model=None, free=1 << 30, **settings):
    """A context, and its backend."""
    backend = ToyBackend(free)
    return Context(describe(**model or {}), backend, **settings), backend
