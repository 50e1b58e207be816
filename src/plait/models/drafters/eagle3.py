"""EAGLE-3: one Llama layer, which attends from a token's embedding and a fusion of the target's layers a row before."""

from collections.abc import Callable
from typing import Any

from plait.formats.settings import Settings
from plait.graph.columns import Join
from plait.graph.graph import Graph
from plait.graph.ops import Node, Recall, Remember
from plait.graph.shelf import Shelved, shelf, shelve
from plait.models.blocks.attention import attention, windows
from plait.models.blocks.ffn import feed_forward
from plait.models.blocks.linear import projection
from plait.models.blocks.norm import pre_norm, rms_norm
from plait.models.blocks.rope import rope
from plait.models.description import Description
from plait.models.drafters.shared import Ends, joined_taps, require_layers, require_width, tapped_layers
from plait.models.family import MAX_LAYERS, Parts
from plait.models.head import Head, Seen


def _usual_layers(count: int) -> list[int]:
    """A low, a middle and a high one of the target's, for a drafter that names none."""
    return [2, count // 2, count - 3]


class Eagle3:
    def __init__(self, parts: Parts, general: Settings) -> None:
        settings, width = parts.settings, parts.width
        settings.expect("block_count", 1)
        self._layers = tapped_layers(parts, [])
        self._target_width = settings.integer("target_hidden_size", width)
        joined = (len(self._layers) or 3) * self._target_width
        self._fuse = projection(parts.weights, "fc", joined, width)
        self._tap_norm = rms_norm(parts, "enc.output_norm", joined) if settings.flag("norm_before_fc", False) else None
        self._token_norm, self._state_norm = rms_norm(parts, "blk.0.attn_norm"), rms_norm(parts, "blk.0.attn_norm_2")
        self._normed_residual = settings.flag("norm_before_residual", False)
        # No state comes before the first token, so the drafter was trained with no row for it.
        self._attention = attention(
            parts, 0, rope=rope(parts, adjacent=True), window=windows(parts)[0], inputs=2 * width, guest=True, skipped=1
        )
        self._feed = pre_norm(rms_norm(parts, "blk.0.ffn_norm"), feed_forward(parts, 0))
        self._ends = Ends(parts)
        self._shelf = shelf(MAX_LAYERS + 1, width)

    def _input(self, rows: Node, normed_state: Node) -> Node:
        return Join(self._token_norm(self._ends.rows(rows)), normed_state)

    def _draft(self, target: Description) -> Graph:
        state = Shelved(Recall(self._shelf))
        normed = self._state_norm(state)
        mixed = self._attention(self._input(target.trunk.rows()[0], normed))
        x = self._feed((normed if self._normed_residual else state) + mixed)
        return Graph({"logits": self._ends.logits(x, target)}, [shelve(x, self._shelf)])

    def implied(self, target: Description) -> dict[str, Any]:
        return {"target_layers": _usual_layers(target.layers)}

    def head(self, target: Description, fingerprint: Callable[[], str]) -> Head:
        layers = self._layers or _usual_layers(target.layers)
        require_width(self._target_width, target)
        require_layers(layers, target)
        self._ends.check(target)

        def follow(seen: Seen) -> list[Remember]:
            taps = joined_taps(seen, layers)
            fused = shelve(self._fuse(self._tap_norm(taps) if self._tap_norm else taps), self._shelf)
            return [self._attention.remember(self._input(seen.rows, self._state_norm(Shelved(fused))))]

        drafts, reads_hidden = [self._draft(target)], target.layers in layers
        return Head(follow, drafts, fingerprint, reads_hidden, tokens=self._ends.tokens)
