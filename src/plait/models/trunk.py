"""What every family shares: input rows, cropping to the output rows, hidden states, taps and the head."""

from collections.abc import Collection
from typing import Literal

from plait.graph.graph import Graph
from plait.graph.ops import Crop, Linear, Lookup, Node
from plait.models.family import Block, Network, Parts

Hidden = Literal["none", "outputs", "all"]


class Trunk:
    def __init__(self, parts: Parts, network: Network, *, embedder: bool) -> None:
        self.network = network
        self.table = parts.weights.matrix("token_embd.weight", None, parts.width)
        self.head: Block | None = network.scorer
        # A file with no head of its own ties it to the table, unless the model was made to embed.
        untied = "output.weight" in parts.weights
        self.generates = parts.causal and not self.head and (untied or not embedder)
        if self.generates or untied:
            weight = parts.weights.matrix("output.weight", self.table.rows, parts.width) if untied else self.table
            bias = parts.weights.optional_vector("output.bias", self.table.rows)
            self.head = lambda x: Linear(x, weight, bias)

    def _input(self) -> Node:
        network = self.network
        x: Node = Lookup(self.table)
        if network.tags:
            x += Lookup(network.tags, "tag")
        if network.positions:
            x += Lookup(network.positions, "position")
        return network.input_norm(x) if network.input_norm else x

    def trace(self, hidden: Hidden, taps: Collection[int], logits: bool) -> Graph:
        network, head = self.network, self.head if logits else None
        pool = network.pool if head else None
        # Rows that give no output are dropped as soon as nothing else needs them.
        crop_at = None if hidden == "all" or pool else len(network.layers) - 1
        outputs: dict[str, Node] = {}
        x = self._input()
        for index, layer in enumerate(network.layers):
            if index in taps:
                outputs[f"tap.{index}"] = x
            x = layer.mix(x)
            x = layer.feed(Crop(x) if index == crop_at else x)
        if network.output_norm:
            x = network.output_norm(x)
        if hidden != "none":
            outputs["hidden"] = x if hidden == "all" else _cropped(x)
        if head:
            outputs["logits"] = head(_cropped(pool(x) if pool else x))
        return Graph(outputs)


def _cropped(x: Node) -> Node:
    return x if x.cropped else Crop(x)
