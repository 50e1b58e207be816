"""Sparse attention's cases, with a plain reference, for both backends."""

from typing import NamedTuple

import gguf
import numpy as np

from plait.graph.columns import Columns
from plait.graph.graph import Graph
from plait.graph.ops import Remember
from plait.graph.sparse import AttendChosen, Choose, index_keys
from plait.graph.state import PAGE, Paged
from plait.quant.layouts import F16, Q8_0
from plait.quant.tensor import Tensor
from tests.backends.ops import rows_in, step_of

INDEX_WIDTH, SCALE = 32, 0.2


class Case(NamedTuple):
    heads: int = 4
    key_heads: int = 1
    key_width: int = 128
    value_width: int = 96
    latent: bool = True
    every: int = 1  # of the attended state
    span: int = 1
    tail: bool = False
    count: int | None = 20  # None attends to every entry, and 0 to none
    index_heads: int = 16
    weighted: bool = True
    window: int | None = None
    skipped: int = 0
    kv_type: object = F16

    @property
    def widths(self):
        keys, values = self.key_heads * self.key_width, self.key_heads * self.value_width
        index = {
            "index_queries": self.index_heads * INDEX_WIDTH,
            "index_keys": INDEX_WIDTH,
            "weights": self.index_heads,
        }
        return {"queries": self.heads * self.key_width, "keys": keys, "values": values, "recent": keys, **index}

    @property
    def sinks(self):
        return np.linspace(-1, 3, self.heads, dtype=np.float32) if self.window else None

    def graph(self):
        x, starts = rows_in(sum(self.widths.values())), np.cumsum([0, *self.widths.values()]).tolist()
        given = {name: Columns(x, at, width) for at, (name, width) in zip(starts, self.widths.items(), strict=False)}
        shape, values = (0, self.key_heads, self.key_width, self.value_width), None if self.latent else given["values"]
        memory = Remember(given["keys"], values, Paged(*shape, None, self.latent, True, self.every))
        chosen = recent = sinks = None
        if self.count:
            keys = Remember(given["index_keys"], None, index_keys(0, INDEX_WIDTH, self.every * self.span))
            weights = given["weights"] if self.weighted else None
            chosen = Choose(given["index_queries"], weights, keys, self.count, self.skipped, self.span > 1)
        if self.window:
            recent = Remember(given["recent"], values, Paged(*shape, self.window, self.latent, True))
            sinks = Tensor.of("sinks", self.sinks)
        memory = None if self.count == 0 else memory
        out = AttendChosen(given["queries"], memory, chosen, SCALE, self.span, self.tail, recent, sinks, self.skipped)
        return Graph({"out": out} | ({"chosen": chosen} if chosen else {}))

    def rows(self, count, seed=0):
        """The indexer's numbers are small whole ones, so that its scores are exact and often tied."""
        rng = np.random.default_rng(seed)
        given = {name: rng.standard_normal((count, width), np.float32) for name, width in self.widths.items()}
        for name in ("index_queries", "index_keys", "weights"):
            given[name] = np.round(given[name] * 0.6)
        # With this in it, a block's scale in Q8_0 is 1.
        given["index_keys"][:, 0], given["index_queries"][:, ::INDEX_WIDTH] = 127, 0
        return np.concatenate(list(given.values()), axis=1)

    def _stored(self, x):
        kind = gguf.GGMLQuantizationType(self.kv_type.ggml_type)
        return gguf.quants.dequantize(gguf.quants.quantize(np.ascontiguousarray(x), kind), kind).astype(np.float64)

    def expected(self, x, ends):
        given = dict(zip(self.widths, np.split(x, np.cumsum(list(self.widths.values()))[:-1], axis=1), strict=True))
        keys, values, recent = (
            self._stored(given[name]).reshape(len(x), self.key_heads, -1) for name in ("keys", "values", "recent")
        )
        group, results = self.every * self.span, {"out": [], "chosen": []}
        for i, end in enumerate(ends):
            numbers, hidden = np.arange((end if self.every == 1 else i + 1) // group), min(i, self.skipped)
            if self.count is not None:
                last = (numbers + 1) * group - 1
                products = given["index_queries"][i].reshape(-1, INDEX_WIDTH) @ given["index_keys"][last].T
                scores = ((given["weights"][i][:, None] if self.weighted else 1) * products.clip(0)).sum(axis=0)
                numbers = np.sort(np.argsort(-np.where(last < hidden, -np.inf, scores), kind="stable")[: self.count])
                results["chosen"].append(np.pad(numbers, (0, self.count - len(numbers)), constant_values=-1))
            far = [(n * self.span + j + 1) * self.every - 1 for n in numbers for j in range(self.span)]
            far += range(end // self.span * self.span, end) if self.tail else ()
            near = range(min(i - self.window + 1, ends.index(end)), end) if self.window else ()
            far, near = ([j for j in rows if j >= hidden] for rows in (far, near))
            seen = np.concatenate([keys[far], recent[near]]).repeat(self.heads // self.key_heads, axis=1)
            mixed = seen if self.latent else values[far + near].repeat(self.heads // self.key_heads, axis=1)
            weights = np.exp(SCALE * np.einsum("hc,jhc->hj", given["queries"][i].reshape(self.heads, -1), seen))
            mass = weights.sum(axis=1) + (np.exp(self.sinks) if self.window else 1e-300)
            results["out"].append(
                np.einsum("hj,jhc->hc", weights / mass[:, None], mixed[..., : self.value_width]).ravel()
            )
        return results


CASES = {
    "latent": Case(skipped=2),
    "groups of rows": Case(40, 2, 32, 20, False, span=4, tail=True, count=5, index_heads=3, weighted=False, skipped=1),
    "compressed": Case(every=4, count=6, index_heads=20, window=9, kv_type=Q8_0),
    "all entries": Case(every=64, count=None, window=9, kv_type=Q8_0),
    "window alone": Case(count=0, window=9, kv_type=Q8_0),
    "nothing in sight": Case(every=4, count=None),
}


def run(backend, case, x, cuts, bidirectional=(), moved=False):
    """The pieces between `cuts`, each in a step after a row of another sequence. `moved` changes pages every step."""
    graph, count = case.graph(), -(-len(x) // PAGE)
    storage = backend.storage(graph.states, 2 * count + 1, case.kv_type)
    plan, results, ends = storage.plan(graph), [], []
    pages, spare = list(range(count, 0, -1)), list(range(count + 1, 2 * count + 1))
    for start, stop in zip([0, *cuts], [*cuts, len(x)], strict=True):
        spans = [(0, 1, [0], True), (start, stop - start, pages, start not in bidirectional)]
        step = step_of(np.concatenate([x[-1:], x[start:stop]]), spans)
        results.append(plan.run(step))
        results[-1] = {name: found[1:].copy() for name, found in results[-1].items()}
        ends += step.ends[1:].tolist()
        if moved:
            for state in graph.states:
                rows = storage.read(state, pages)
                assert rows.shape == (count * PAGE, state.row_bytes(case.kv_type))
                rows[stop:] = 0xFF
                storage.write(state, spare, rows)
            pages, spare = spare, pages
    return {name: np.concatenate([result[name] for result in results]) for name in results[0]}, ends


def check(backend, case, rows, cuts, bidirectional, tolerance):
    x = case.rows(rows)
    found, ends = run(backend, case, x, cuts, bidirectional, moved=True)
    expected = case.expected(x, ends)
    if case.count:
        np.testing.assert_array_equal(found["chosen"], expected["chosen"])
    np.testing.assert_allclose(found["out"], expected["out"], atol=tolerance)
