"""Random adapters, and the models that they should turn another into."""

from dataclasses import replace

import numpy as np

from plait.adapter import Adapter, Changes, LowRank
from plait.formats import open_checkpoint
from plait.graph.adapters import Expand, Scales, Shrink, Term
from plait.graph.columns import Columns
from plait.graph.experts import Route
from plait.graph.graph import Graph
from plait.models import describe
from plait.models.hf.translate import translate
from plait.quant.layouts import F16
from plait.quant.tensor import Tensor
from tests.backends.ops import rows_in, step_of


def random_pair(rng, shape, rank, size=0.2):
    *stack, outputs, inputs = shape
    a = rng.standard_normal((*stack, rank, inputs), np.float32) * inputs**-0.5
    return LowRank(a, rng.standard_normal((*stack, outputs, rank), np.float32) * (size * rank**-0.5), 0.75)


def matrices(description):
    """The shapes of all that an adapter can change, with a tied head under its own name."""
    read = {getattr(tensor, "source", None) for tensor in description.graph("outputs").matrices}
    read |= set(description.graph("outputs").matrices)
    shapes = {name: tensor.shape for name, tensor in description.tensors.items() if tensor in read}
    return shapes | ({"output.weight": shapes["token_embd.weight"]} if description.generates else {})


def random_adapter(description, seed, rank=4, only="", layers=()):
    """A LoRA on every matrix with `only` in its name, and directions for `layers`."""
    rng = np.random.default_rng(seed)
    pairs = {name: random_pair(rng, shape, rank) for name, shape in matrices(description).items() if only in name}
    directions = {layer: rng.standard_normal(description.width, np.float32) for layer in layers}
    return Adapter(f"random {seed}", Changes(pairs, directions))


def merged(checkpoint, adapters):
    """The model with the adapters multiplied out into its weights."""
    tensors = dict(checkpoint.tensors)
    for adapter, scale in adapters.items():
        for name, pair in adapter.changes.pairs.items():
            before = tensors.get(name, checkpoint.tensors["token_embd.weight"]).floats()
            tensors[name] = Tensor.of(name, before + scale * pair.gain * (pair.b @ pair.a))
    return describe(replace(checkpoint, tensors=tensors))


def translated(tiny):
    return translate(open_checkpoint(tiny.folder))


def terms_and_reference(backend, inputs, outputs, experts, slots, shared, rows):
    """Four terms through `Shrink` and `Expand`, what NumPy makes of them, and the rows that they were added to.

    There is a term for each type that factors are stored in, and one that all experts share. Row 0 is in none.
    """
    rng = np.random.default_rng(0)
    shape, count = (experts, outputs, inputs) if experts else (outputs, inputs), slots or experts or 1
    exact, half, brain = (random_pair(rng, shape, rank, size=1) for rank in (1, 19, 16))
    half = replace(half, a=np.float32(np.float16(half.a)), b=np.float32(np.float16(half.b)))
    brain = LowRank(*((factor.view(np.uint32) & 0xFFFF0000).view(np.float32) for factor in (brain.a, brain.b)))
    terms = (Term(2, exact), Term(0, half), Term(1, brain), Term(2, random_pair(rng, shape[-2:], 5)))
    widths = (inputs * (1 if shared else count), count * outputs, experts or 1)
    given, source = rng.standard_normal((rows, sum(widths)), np.float32), rows_in(sum(widths))
    x, y, logits = (Columns(source, sum(widths[:i]), widths[i]) for i in range(3))
    scales = np.float32(rng.normal(size=(rows, 3)) * (rng.random((rows, 3)) < 0.7))
    scales[0], scales[-1] = 0, (1, -2, 0.5)
    common = (Tensor.of("w", np.zeros(shape)), terms, Scales(3), Route(logits, slots) if slots else None)
    plan = backend.storage((), 1, F16).plan(Graph({"out": Expand(*common, Shrink(*common, x), y * 2)}))
    found = plan.run(replace(step_of(given), scales=scales))["out"]

    x, y, logits = np.split(given.astype(np.float64), np.cumsum(widths)[:2], axis=1)
    chosen = np.argsort(-logits)[:, :slots] if slots else np.tile(np.arange(count), (rows, 1))
    x, wanted = np.broadcast_to(x.reshape(rows, -1, inputs), (rows, count, inputs)), 2 * y
    for column, pair in terms:
        change = np.broadcast_to(pair.gain * pair.b @ pair.a, (experts or 1, outputs, inputs))
        every = np.einsum("rsi,eoi->rseo", x, change, optimize=True)
        wanted += scales[:, [column]] * every[np.arange(rows)[:, None], np.arange(count), chosen].reshape(rows, -1)
    return found, wanted, 2 * y
