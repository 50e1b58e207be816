"""CogVLM and CogVLM2: Llama with a second set of matrices, the visual expert, for embedding rows."""

from dataclasses import replace
from functools import partial
from types import MappingProxyType

from plait.graph.choices import EMBEDDING, Digits, Either, LinearFor, Marks
from plait.graph.columns import Affine, Columns, Gate
from plait.graph.experts import Route
from plait.graph.ops import Linear, Node
from plait.models.blocks.by_row import by_row, products
from plait.models.blocks.decoder import decoder
from plait.models.blocks.linear import Projection
from plait.models.blocks.rope import rope
from plait.models.family import Family, Network, Parts
from plait.models.hf.shared import DECODER_NAMES, translate_decoder
from plait.models.hf.source import Draft, Source

_NAMES = MappingProxyType(
    {
        **{theirs: ours for theirs, ours in DECODER_NAMES.items() if not theirs.endswith("_proj")},
        "layers.{}.self_attn.language_expert_query_key_value": "blk.{}.attn_qkv",
        "layers.{}.self_attn.language_expert_dense": "blk.{}.attn_output",
        "layers.{}.self_attn.vision_expert_query_key_value": "blk.{}.vis_attn_qkv",
        "layers.{}.self_attn.vision_expert_dense": "blk.{}.vis_attn_output",
        **{
            f"layers.{{}}.mlp.{theirs}_mlp.{part}_proj": f"blk.{{}}.{ours}_{part}"
            for theirs, ours in (("language", "ffn"), ("vision", "vis"))
            for part in ("gate", "up", "down")
        },
    }
)


def _either(visual: Projection, text: Linear, route: Route) -> Node:
    def product(own: Linear | Projection, expert: int) -> Node:
        result = LinearFor(text.x, own.weight, route=route, expert=expert)
        return Affine(result, bias=own.bias) if own.bias else result

    return Either(product(text, 0), product(visual, 1), route)


def build(parts: Parts) -> Network:
    # A picture's patches share one position, which only a model with several axes may be given.
    network = decoder(parts, rope(parts), multi_axis=True)
    # The row that closes a picture takes the text's weights. It is told by an odd number on the fourth axis.
    visual = Gate(Marks(((), (EMBEDDING,))), Columns(Digits(axis=3), 0, 1))
    changes = [
        (text.weight, partial(_either, twin))
        for layer in range(parts.layers)
        for text, twin in zip(
            products(parts, layer).values(), products(parts, layer, "vis_attn", "vis").values(), strict=True
        )
    ]
    return replace(network, rewrite=by_row(visual, changes))


def translate(draft: Draft) -> None:
    translate_decoder(draft)
    # Only CogVLM2 has this key. The bases are in the publisher's code, and in no config.
    draft.settings["rope.freq_base"] = 500_000.0 if "num_multi_query_heads" in draft.config else 10_000.0


COGVLM = Family(
    "cogvlm",
    build,
    (
        Source(
            "cogvlm",
            _NAMES,
            translate,
            {"rope_theta": 10_000, "max_position_embeddings": 2048},
            ignored=r"vision\..*|.*rotary_emb\.inv_freq",
            aliases={"num_multi_query_heads": "num_key_value_heads"},
            saved_from="CogVLMForCausalLM",
        ),
    ),
    notes="Also CogVLM2. [Weights by row](weights-by-row.md#cogvlm). Checked against a reference in the tests",
)
