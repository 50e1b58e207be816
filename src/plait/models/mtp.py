"""MTP heads: blocks after the trunk that guess the token after next, from a token and the hidden state before it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, reduce
from typing import NamedTuple

from plait.errors import FileError, UnsupportedError
from plait.formats.checkpoint import Checkpoint
from plait.formats.settings import Settings
from plait.graph.columns import Columns, Join
from plait.graph.graph import Graph
from plait.graph.ops import Attend, Crop, Node, Recall, Remember
from plait.graph.shelf import Shelved, shelf, shelve
from plait.graph.sparse import AttendChosen, Choose
from plait.graph.state import Paged
from plait.models.blocks.linear import projection
from plait.models.blocks.norm import rms_norm
from plait.models.description import Description, own_settings
from plait.models.families import FAMILIES
from plait.models.family import Block, Layer, Mtp, Parts
from plait.models.fingerprint import fingerprint
from plait.models.head import Head, Seen, memories
from plait.models.hf.translate import recognise, translate
from plait.models.scaled import Scaling
from plait.models.trunk import Trunk
from plait.models.weights import Recode, Weights
from plait.quant.tensor import Tensor


class _Block(NamedTuple):
    """It takes a row's embedding and, from its shelf, the normed state of the row before."""

    shelf: Paged
    hnorm: Block
    rows: Node | None  # its own embeddings, if it has a table
    run: Callable[[Node, Node], Node]  # to a state like the trunk's
    logits: Block  # from that state

    def given(self, state: Node) -> Remember:
        return shelve(self.hnorm(state), self.shelf)

    def __call__(self, rows: Node, memory: Remember | Recall) -> Node:
        return self.run(self.rows or rows, Shelved(memory))


def _concatenation(parts: Parts, number: int) -> Callable[[Node, Node], Node]:
    """Where the state has several streams, the row meets each on its own."""
    width = parts.width
    project = projection(parts.weights, f"blk.{number}.nextn.eh_proj", 2 * width, width)

    def fuse(rows: Node, state: Node) -> Node:
        streams = [Columns(state, at, width) for at in range(0, state.width, width)] if state.width > width else [state]
        joined: list[Node] = [project(Join(rows, stream)) for stream in streams]
        return reduce(Join, joined)

    return fuse


def _block(parts: Parts, mtp: Mtp, layer: Layer, number: int, trunk: Trunk, state_width: int) -> _Block:
    name, weights, vocabulary = f"blk.{number}.nextn", parts.weights, trunk.table.rows

    def has(part: str) -> bool:
        return f"{name}.{part}.weight" in weights

    make_norm = mtp.norm or rms_norm
    enorm, fuse = make_norm(parts, f"{name}.enorm"), _concatenation(parts, number)
    own = [
        last for last in (f"{name}.shared_head_norm", f"blk.{number}.layer_output_norm") if f"{last}.weight" in weights
    ]
    norm = make_norm(parts, own[0]) if own else trunk.network.output_norm
    conclude = mtp.conclude(parts, number) if mtp.conclude else norm or (lambda x: x)
    table = weights.matrix(f"{name}.embed_tokens.weight", vocabulary, parts.width) if has("embed_tokens") else None
    output = trunk.head
    if has("shared_head_head"):
        output = trunk.scoring(projection(weights, f"{name}.shared_head_head", parts.width, vocabulary))
    assert output is not None
    early = trunk.network.hidden_before_norm

    def run(rows: Node, state: Node) -> Node:
        x = fuse(enorm(rows), state)
        for step in filter(None, (layer.mix, layer.feed)):
            x = step(x)
        return x if early else conclude(x)

    def logits(state: Node) -> Node:
        return output(conclude(Crop(state)) if early else Crop(state))

    hnorm = (mtp.hnorm or make_norm)(parts, f"{name}.hnorm")
    return _Block(shelf(number, state_width), hnorm, trunk.rows(table)[0] if table else None, run, logits)


def _chain(blocks: list[_Block], rows: Node, memory: Remember | Recall) -> list[Node]:
    """Each block's state. Every block after the first reads the state of the one before."""
    states = [blocks[0](rows, memory)]
    for block in blocks[1:]:
        states.append(block(rows, block.given(states[-1])))
    return states


def _draft(blocks: list[_Block], rows: Node) -> Graph:
    """The first block guesses. Later ones only fill their memory at this row, and the last feeds itself."""
    states = _chain(blocks, rows, Recall(blocks[0].shelf))
    effects = memories(states[-1]) if len(blocks) > 1 else [blocks[0].given(states[0])]
    return Graph({"logits": blocks[0].logits(states[0])}, effects)


def _head(target: Description, file: Checkpoint, tensors: Mapping[str, Tensor], recode: Recode | None) -> Head:
    mtp, trunk = FAMILIES[target.architecture].mtp, target.trunk
    if mtp is None or not target.generates:
        raise UnsupportedError(f"MTP heads are not supported for this {target.architecture} model")
    outside = {name: tensor for name, tensor in file.tensors.items() if name.startswith(mtp.outside)}
    weights = Weights({**tensors, **outside}, recode)
    parts = Parts(own_settings(file.metadata, target.overrides), weights, causal=True, further=True)
    layer, state_width = mtp.layers(parts), target.graph("outputs").outputs["hidden"].width
    blocks = [_block(parts, mtp, layer(i), i, trunk, state_width) for i in range(target.layers, parts.blocks)]
    scaling = Scaling(weights)
    if unused := [name for name in tensors if name not in weights.taken]:
        raise UnsupportedError(f"tensor {unused[0]} is no part of the MTP head that plait runs")

    def hiding(node: Node) -> Node:
        # Rows that have no state before them were not there in training. Each block has one more.
        if not isinstance(node, Attend | AttendChosen | Choose):
            return node
        number = (node.memories[0] if isinstance(node, AttendChosen) else node.memory).state.layer - target.layers
        return replace(node, skipped=number + 1) if number >= 0 else node

    def finished(graph: Graph) -> Graph:
        return scaling.apply(graph).rewritten(hiding)

    def follow(seen: Seen) -> list[Remember]:
        last = _chain(blocks, seen.rows, blocks[0].given(seen.hidden))[-1]
        return memories(finished(Graph({"last": last})).outputs["last"])

    drafts = [finished(_draft(blocks[first:], trunk.rows()[0])) for first in range(len(blocks))]
    types = {name: tensor.layout.name for name, tensor in weights.taken.items()}
    return Head(follow, drafts, cache(lambda: fingerprint(replace(file, tensors=weights.stored), {}, types)))


def own_mtp(target: Description, recode: Recode | None = None) -> Head | None:
    """The head in the model's own files, if they have one that its family can run."""
    if not (target.skipped and FAMILIES[target.architecture].mtp and target.generates):
        return None
    with target.checkpoint.named_in_errors():
        return _head(target, target.checkpoint, target.skipped, recode)


def mtp_from(file: Checkpoint, target: Description, recode: Recode | None = None) -> Head | None:
    """The head in another file: one with no trunk, or with one of the target's shape. None for any other model."""
    with file.named_in_errors():
        if file.kind == "hf":
            if not recognise(file.metadata)[0].mtp:
                return None
            file = translate(file)
        architecture, settings = Settings(file.metadata).text("general.architecture"), own_settings(file.metadata)
        if not (count := settings.integer("nextn_predict_layers", 0, low=0)):
            return None
        layers = settings.integer("block_count") - count
        found = _summary(architecture, layers, settings.integer("embedding_length"))
        wanted = _summary(target.architecture, target.layers, target.width)
        names = tuple(f"blk.{number}." for number in range(target.layers, target.layers + count))
        tensors = {name: tensor for name, tensor in file.tensors.items() if name.startswith(names)}
        if (found != wanted or not tensors) and any(name.startswith("blk.0.") for name in file.tensors):
            return None
        if found != wanted:
            raise FileError(f"this MTP head is for {found}, and the model is {wanted}")
        table = file.tensors.get("token_embd.weight")
        if table and table.rows != target.vocab_size:
            raise FileError(f"this MTP head is for {table.rows} tokens, and the model has {target.vocab_size}")
        return _head(target, file, tensors, recode)


def _summary(architecture: str, layers: int, width: int) -> str:
    return f"a {architecture} of {layers} layers, {width} wide"
