"""What every family shares: input rows, cropping to the output rows, hidden states, taps and the head."""

from collections.abc import Callable, Collection
from typing import Literal

from plait.graph.columns import Columns
from plait.graph.graph import Graph
from plait.graph.ops import Activate, Crop, Linear, Lookup, Node
from plait.models.blocks.streams import mean, repeated
from plait.models.family import Block, Network, Parts
from plait.models.head import Head, Seen
from plait.quant.tensor import Tensor

Hidden = Literal["none", "outputs", "all"]


class Trunk:
    def __init__(self, parts: Parts, network: Network, *, embedder: bool) -> None:
        self.network = network
        self.table = parts.weights.matrix("token_embd.weight", None, parts.width)
        self.head: Block | None = network.scorer
        # A file with no head of its own ties it to the table, unless the model was made to embed.
        untied = "output.weight" in parts.weights
        self.generates = parts.causal and not self.head and (untied or not embedder)
        if self.generates or (untied and not self.head):
            weight = parts.weights.matrix("output.weight", self.table.rows, parts.width) if untied else self.table
            bias = parts.weights.optional_vector("output.bias", self.table.rows)
            self.head = self.scoring(lambda x: Linear(x, weight, bias))

    def scoring(self, product: Block) -> Block:
        """A head's product, with the model's scale and cap."""
        return lambda x: capped(product(x) * self.network.logit_scale, self.network.logit_cap)

    def rows(self, table: Tensor | None = None) -> list[Node]:
        """The input rows, and then what deepstack adds to them, which is zero for tokens."""
        width, more = self.table.width, self.network.deepstack
        wide = Lookup(table or self.table, scale=self.network.token_scale, padding=more * width)
        return [Columns(wide, index * width, width) for index in range(1 + more)] if more else [wide]

    def _input(self, rows: Node) -> Node:
        network = self.network
        x = rows * network.input_scale
        if network.tags:
            x += Lookup(network.tags, "tag")
        if network.positions:
            x += Lookup(network.positions, "position")
        return network.input_norm(x) if network.input_norm else x

    def trace(
        self,
        hidden: Hidden,
        taps: Collection[int],
        logits: bool,
        steer: Callable[[int, Node], Node] | None = None,
        rider: Head | None = None,
    ) -> Graph:
        """`steer` is given each layer's number and output, and returns the next one's input."""
        network, head = self.network, self.head if logits else None
        pool = network.pool if head else None
        # Rows that give no output are dropped as soon as nothing else needs them.
        crop_at = None if hidden == "all" or pool or (rider and rider.reads_hidden) else len(network.layers) - 1
        inputs: list[Node] = []
        rows, *deepstack = self.rows()
        x = self._input(rows)
        sides = network.side(x) if network.side else ()
        x = network.spread(x) if network.spread else repeated(x, network.streams)
        for index, layer in enumerate(network.layers):
            inputs.append(mean(x, network.streams))
            if layer.mix:
                x = layer.mix(x)
            if index == crop_at:
                x = Crop(x)
            if layer.feed:
                x = layer.feed(x)
            if layer.finish:
                x = layer.finish(x, Crop(sides[index]) if x.cropped else sides[index])
            if index < len(deepstack):
                x += repeated(Crop(deepstack[index]) if x.cropped else deepstack[index], network.streams)
            if steer:
                x = steer(index, x)
        before, x = x, network.output_norm(x) if network.output_norm else x
        states = before if network.hidden_before_norm else x
        outputs = {f"tap.{index}": inputs[index] for index in sorted(taps)}
        if hidden != "none":
            outputs["hidden"] = states if hidden == "all" else _cropped(states)
        if head:
            outputs["logits"] = head(_cropped(pool(x) if pool else x))
        seen = Seen(rows, [*inputs, mean(before, network.streams)], states)
        graph = Graph(outputs, rider.follow(seen) if rider else ())
        return graph.rewritten(network.rewrite) if network.rewrite else graph


def capped(x: Node, cap: float) -> Node:
    return Activate("tanh", x * (1 / cap)) * cap if cap else x


def _cropped(x: Node) -> Node:
    return x if x.cropped else Crop(x)
