"""DFlash: Qwen3 layers that fill in a block of mask tokens, attending to keys made from the target's layers."""

from collections.abc import Callable
from typing import Any

from plait.formats.settings import Settings
from plait.graph.graph import Graph
from plait.graph.ops import Remember
from plait.models.blocks.attention import attention, windows
from plait.models.blocks.ffn import feed_forward
from plait.models.blocks.linear import projection
from plait.models.blocks.norm import pre_norm, rms_norm
from plait.models.blocks.rope import rope
from plait.models.description import Description
from plait.models.drafters.shared import (
    CAUSAL_WINDOWS,
    MASK_TOKEN,
    Ends,
    joined_taps,
    require_fit,
    require_layers,
    require_width,
    tapped_layers,
)
from plait.models.family import Block, Parts
from plait.models.head import Head, Seen
from plait.models.trunk import capped

_MAX_BLOCK = 256


class DFlash:
    def __init__(self, parts: Parts, general: Settings) -> None:
        settings, self._width = parts.settings, parts.width
        self._block = settings.integer("block_size", 16, low=2, high=_MAX_BLOCK)
        self._mask_token = general.integer(MASK_TOKEN, low=0)
        self._layers = tapped_layers(parts)
        self._fuse = projection(parts.weights, "fc", len(self._layers) * parts.width, parts.width)
        self._fused_norm = rms_norm(parts, "enc.output_norm")
        # The setting speaks only of the block. To the blocks that it is built from, this is a decoder with a memory.
        causal, parts.causal = settings.flag("attention.causal", False), True
        causal_windows = settings.flag(CAUSAL_WINDOWS, False)
        turn = rope(parts, axes="sectioned" if "rope.dimension_sections" in settings else None)
        self._frequencies = len(turn.angles.frequencies)
        self._attentions = [
            attention(
                parts,
                i,
                rope=turn,
                window=window,
                qk_norm=True,
                sinks=f"blk.{i}.attn_sinks.weight" in parts.weights,
                causal=causal or (causal_windows and bool(window)),
                guest=True,
            )
            for i, window in enumerate(windows(parts))
        ]
        value_scale = settings.positive("attention.value_scale", 1)
        self._blocks = [
            pre_norm(rms_norm(parts, f"blk.{i}.{norm}"), block)
            for i, attend in enumerate(self._attentions)
            for norm, block in (("attn_norm", _scaled(attend, value_scale)), ("ffn_norm", feed_forward(parts, i)))
        ]
        self._ends = Ends(parts)
        self._token_scale = settings.number("embedding_scale", 0)
        self._logit_scale = settings.number("logit_scale", 1) or 1
        self._logit_cap = settings.number("final_logit_softcapping", 0)

    def _follow(self, seen: Seen) -> list[Remember]:
        context = self._fused_norm(self._fuse(joined_taps(seen, self._layers)))
        return [layer.remember(context) for layer in self._attentions]

    def _draft(self, target: Description) -> Graph:
        ends, usual = self._ends, target.trunk.network.token_scale
        # The target's rows come with its scale, and its logits with its scale and cap. A file repeats those.
        x = ends.rows(target.trunk.rows()[0]) * ((self._token_scale or usual) / (1 if ends.table else usual))
        for block in self._blocks:
            x = block(x)
        logits = ends.logits(x, target)
        return Graph({"logits": capped(logits * self._logit_scale, self._logit_cap) if ends.output else logits})

    def implied(self, target: Description) -> dict[str, Any]:
        scale = target.trunk.network.token_scale
        found: dict[str, Any] = {} if scale == 1 else {"embedding_scale": scale}
        return found | ({"rope.dimension_sections": [self._frequencies, 0, 0, 0]} if target.multi_axis else {})

    def head(self, target: Description, fingerprint: Callable[[], str]) -> Head:
        mask, size = self._mask_token, target.vocab_size
        require_width(self._width, target)
        require_layers(self._layers, target)
        require_fit(mask < size, f"its mask is token {mask}, and this model has {size} tokens")
        self._ends.check(target)
        return Head(
            self._follow,
            [self._draft(target)],
            fingerprint,
            reads_hidden=target.layers in self._layers,
            tokens=self._ends.tokens,
            block=self._block,
            mask_token=mask,
        )


def _scaled(block: Block, factor: float) -> Block:
    return lambda x: block(x) * factor
