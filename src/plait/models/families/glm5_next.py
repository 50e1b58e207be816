"""GLM-5.3-Flash: hyper-connections around KDA, or around latent attention to the groups of rows that it chooses."""

from collections.abc import Callable

from plait.models.blocks.decoder import serial
from plait.models.blocks.ffn import clamped_swiglu
from plait.models.blocks.indexer import TYPES, Chooser, inherited
from plait.models.blocks.kda import is_linear, kda
from plait.models.blocks.latent import latent_attention
from plait.models.blocks.moe import mixture
from plait.models.blocks.norm import rms_norm
from plait.models.blocks.pooled_index import gated_indexer
from plait.models.blocks.streams import hyper_layer, mean, stream_count
from plait.models.family import Block, Family, Layer, Mtp, Network, Parts
from plait.models.hf.glm5_next import SOURCE


def _feed(parts: Parts, layer: int) -> Block:
    one_limit = "swiglu_clamp_shexp" not in parts.settings
    routed, unrouted = (clamped_swiglu(parts, layer, routed=kind, early=True) for kind in (True, one_limit))
    return mixture(parts, layer, routed, score="sigmoid", normalize=False, unrouted=unrouted)


def _chooser(parts: Parts, layer: int) -> Chooser:
    own = parts.per_layer(TYPES, 1)
    if own[layer]:
        return gated_indexer(parts, layer)
    if not (owners := [i for i in range(layer) if own[i] and not is_linear(parts, i)]):
        parts.settings.malformed(TYPES, "true for the first layer that has attention", own)
    return inherited(owners[-1])


def _layer(parts: Parts, layer: int) -> Layer:
    linear = is_linear(parts, layer)
    mix = kda(parts, layer) if linear else latent_attention(parts, layer, None, choose=_chooser(parts, layer))
    return hyper_layer(parts, layer, mix, _feed(parts, layer))


def build(parts: Parts) -> Network:
    parts.settings.expect("rope.dimension_count", 0)
    # Converters may write a base, although nothing is rotated.
    parts.settings.number("rope.freq_base", 0)
    layers = [_layer(parts, i) for i in range(parts.layers)]
    streams, norm = stream_count(parts), rms_norm(parts, "output_norm")
    idle = [f"blk.{i}.indexer" for i, own in enumerate(parts.per_layer(TYPES, 1)) if not own]
    return Network(layers, streams=streams, output_norm=lambda x: norm(mean(x, streams)), idle=idle)


def _further(parts: Parts) -> Callable[[int], Layer]:
    """A head has one stream, and always its own indexer."""
    return lambda i: serial(parts, i, latent_attention(parts, i, None, choose=gated_indexer(parts, i)), _feed(parts, i))


GLM5_NEXT = Family(
    "glm5-next",
    build,
    (SOURCE,),
    mtp=Mtp(_further),
    unquantized=("indexer", "ssm_f_", "ssm_g_", "ssm_beta", "attn_kv_a_mqa", "attn_k_b", "attn_v_b"),
    eight_bits=("attn_q_a", "attn_q_b", "nextn.eh_proj"),
    notes="[GLM-5.3-Flash](streams.md), text only",
)
