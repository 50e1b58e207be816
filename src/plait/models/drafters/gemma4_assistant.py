"""Gemma 4's assistant: a few narrow Gemma 4 layers with no keys or values of their own, which read the target's."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from plait.formats.settings import Settings
from plait.graph.columns import Join
from plait.graph.graph import Graph
from plait.graph.ops import Crop, Recall
from plait.graph.shelf import Shelved, shelf, shelve
from plait.graph.state import Paged
from plait.models.blocks.attention import attention, layer_heads, state, windows
from plait.models.blocks.linear import projection
from plait.models.blocks.norm import rms_norm
from plait.models.blocks.rope import local_rope, rope
from plait.models.description import Description
from plait.models.drafters.shared import MOST_PADDING, require_fit, require_width
from plait.models.families.gemma4 import GEMMA4, gemma4_layer
from plait.models.family import MAX_LAYERS, Block, Parts
from plait.models.head import Head

# Some files keep the centroids, which only pick the head's rows that are worth computing.
_CENTROIDS = ("masked_embd_centroids.weight", "masked_embd_ordering")


def _shape(memory: Paged) -> str:
    window = f"a window of {memory.window}" if memory.window else "no window"
    return f"{memory.heads} key heads of {memory.key_width} with {window}"


def _last_like(wanted: Paged, target: Description) -> Paged:
    """The keys and values of the target's last layer that stores any of this kind."""
    states = (memory for memory in target.trunk_states if isinstance(memory, Paged))
    alike = [memory for memory in states if bool(memory.window) == bool(wanted.window)]
    last = max(alike, key=lambda memory: memory.layer, default=None)
    problem = f"it reads {_shape(wanted)}, and this model has {_shape(last) if last else 'no such layer'}"
    require_fit(last is not None and replace(last, layer=wanted.layer) == wanted, problem)
    assert last
    return last


class Assistant:
    def __init__(self, parts: Parts, general: Settings) -> None:
        settings, weights, self._parts = parts.settings, parts.weights, parts
        settings.expect("embedding_length_per_layer_input", 0)
        settings.expect("attention.shared_kv_layers", parts.layers, 0)
        # Its config is a whole Gemma 4's, but transformers never caps an assistant's logits.
        settings.number("final_logit_softcapping", 0)
        for name in filter(weights.__contains__, _CENTROIDS):
            weights.taken[name] = weights.stored[name]
        self._target_width = settings.integer("embedding_length_out")
        self._narrow = projection(weights, "nextn.pre_projection", 2 * self._target_width, parts.width)
        self._widen = projection(weights, "nextn.post_projection", parts.width, self._target_width)
        self._norm = rms_norm(parts, "output_norm")
        # Its own table is only ever a head.
        self._output = projection(weights, "token_embd", parts.width, None)
        if "output.weight" in weights:
            self._output = projection(weights, "output", parts.width, self._output.weight.rows)
        self._far, self._near = rope(parts), local_rope(parts, layer_heads(parts, 0, window=1).key_width)
        self._wanted = [state(parts, i, window) for i, window in enumerate(windows(parts, period=6))]
        self._shelf = shelf(MAX_LAYERS, self._target_width)
        # The layers' tensors are checked now, with or without a target.
        self._blocks(self._wanted)

    def _blocks(self, memories: Sequence[Paged]) -> list[Block]:
        blocks: list[Block] = []
        for i, memory in enumerate(memories):
            turn = self._near if memory.window else self._far
            mix = attention(self._parts, i, rope=turn, window=memory.window, scale=1.0, qk_norm=True, shares=memory)
            blocks += filter(None, gemma4_layer(self._parts, i, mix)[:2])
        return blocks

    def _draft(self, target: Description, blocks: Sequence[Block], back: int) -> Graph:
        x = self._narrow(Join(target.trunk.rows()[0], Shelved(Recall(self._shelf), back)))
        for block in blocks:
            x = block(x)
        x = self._norm(x)
        return Graph({"logits": self._output(Crop(x))}, [shelve(self._widen(x), self._shelf)])

    def implied(self, target: Description) -> dict[str, Any]:
        return {}

    def head(self, target: Description, fingerprint: Callable[[], str]) -> Head:
        architecture, size = target.architecture, self._output.weight.rows
        require_fit(architecture == GEMMA4.architecture, f"it reads a gemma4 model's keys, and this is {architecture}")
        require_width(self._target_width, target)
        fits = 0 <= target.vocab_size - size <= MOST_PADDING
        require_fit(fits, f"it knows {size} tokens, and this model has {target.vocab_size}")
        blocks = self._blocks([_last_like(wanted, target) for wanted in self._wanted])
        # Every guess is made in one row, so the first reads the target's state and the others the row's own.
        drafts = [self._draft(target, blocks, back) for back in (1, 0)]
        return Head(lambda seen: [shelve(seen.hidden, self._shelf)], drafts, fingerprint, blind=True)
