"""The splitter and the pieces, on random graphs."""

from itertools import pairwise

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.graph.columns import Columns
from plait.graph.graph import Graph
from plait.graph.ops import Combine, Crop, Linear, Lookup, Scale
from plait.graph.step import Step
from plait.placement.composite import CompositePlan
from plait.placement.pieces import pieces_of
from plait.placement.splitter import split_graph, weights_of
from plait.quant.tensor import Tensor

quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)
WIDTH = 2


def weight(backend, reached=True, seed=0):
    """Its name says where its op runs, and whether that backend reaches it."""
    values = np.random.default_rng(seed).integers(-1, 2, (WIDTH, WIDTH))
    return Tensor.of(f"{backend}{'' if reached else '!'}", values.astype(np.float32))


def backend_of(node):
    return next((int(tensor.name[0]) for tensor in weights_of(node)), None)


def unreachable(node):
    return any("!" in tensor.name for tensor in weights_of(node))


def splits_of(graph):
    return split_graph(graph, backend_of, lambda backend, tensor: "!" not in tensor.name)


@st.composite
def graphs(draw):
    weights = st.builds(weight, st.integers(0, 2), st.sampled_from([True, True, False]), st.integers(0, 99))
    nodes = [Lookup(draw(weights))]
    for kind in draw(st.lists(st.sampled_from("llllaaastc"), max_size=14)):
        x = draw(st.sampled_from(nodes[-3:]))
        if kind == "a":
            nodes.append(x + draw(st.sampled_from([y for y in nodes if y.cropped == x.cropped])))
        elif kind == "t":
            table = Lookup(draw(weights))
            nodes.append(x + (Crop(table) if x.cropped else table))
        elif kind == "c" and not x.cropped:
            nodes.append(Crop(x))
        else:
            nodes.append(x * 2 if kind == "s" else Linear(x, draw(weights)))
    return Graph({"last": nodes[-1], "tap": draw(st.sampled_from(nodes))})


@quick
@given(graphs())
def test_splits_hold_every_op_in_order_on_its_backend(graph):
    splits, earlier = splits_of(graph), set()
    assert tuple(node for split in splits for node in split.nodes) == graph.nodes
    for split in splits:
        assert all(backend_of(node) in (None, split.backend) for node in split.nodes)
        crossing = {source for node in split.nodes for source in node.inputs if source in earlier}
        assert len(split.inputs) == len(crossing) and set(split.inputs) == crossing
        earlier.update(split.nodes)


@quick
@given(graphs())
def test_a_split_starts_exactly_at_a_change_of_backend_or_an_unreachable_weight(graph):
    splits = splits_of(graph)
    assert not any(unreachable(node) for split in splits for node in split.nodes[1:])
    for before, split in pairwise(splits):
        assert backend_of(split.nodes[0]) != before.backend or unreachable(split.nodes[0])
        assert backend_of(split.nodes[0]) is not None


def test_an_unreachable_weight_ends_a_split_that_has_no_inputs():
    rows = Lookup(weight(1))
    product = Linear(rows, weight(1, reached=False))
    assert splits_of(Graph({"x": product})) == [(1, (rows,), ()), (1, (product,), (rows,))]


def test_an_unreachable_weight_leaves_no_empty_split():
    rows = Lookup(weight(1, reached=False))
    assert splits_of(Graph({"x": rows})) == [(1, (rows,), ())]


class Interpreter:
    def __init__(self, graph):
        self.graph = graph

    def run(self, step):
        def lookup(node):
            table = np.pad(node.table.floats(), [(0, 0), (0, node.padding)])
            return np.array([table[token] if token >= 0 else step.embeddings[-1 - token] for token in step.tokens])

        rules = {
            Lookup: lookup,
            Linear: lambda node, x: x @ node.weight.floats().T,
            Scale: lambda node, x: x * node.factor,
            Combine: lambda node, x, y: x + y,
            Crop: lambda node, x: x[step.outputs],
            Columns: lambda node, x: x[:, node.start : node.start + node.count],
        }
        values = {}
        for node in self.graph.nodes:
            values[node] = rules[type(node)](node, *(values[source] for source in node.inputs))
        return {name: values[node] for name, node in self.graph.outputs.items()}


@quick
@given(graphs(), st.sets(st.integers(0, 2)))
def test_pieces_compute_what_the_whole_graph_does(graph, outputs):
    tokens, embeddings = np.array([1, -1, 0], np.int32), np.array([[3, -5]], np.float32)
    step = Step(tokens, embeddings, *[None] * 6, outputs=np.array(sorted(outputs), np.int32))
    pieces = pieces_of(graph, splits_of(graph), Tensor.of("blank", np.zeros((1, 1))))
    found = CompositePlan(graph, [(piece, Interpreter(piece.graph)) for piece in pieces]).run(step)
    for name, expected in Interpreter(graph).run(step).items():
        assert np.array_equal(found[name], expected)
