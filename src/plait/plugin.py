"""All that a package may import to register a family. These names are kept stable; see docs/adding-a-family.md."""

from plait.models.blocks.attention import attention
from plait.models.blocks.ffn import feed_forward
from plait.models.blocks.moe import mixture
from plait.models.blocks.norm import pre_norm, rms_norm
from plait.models.blocks.rope import rope
from plait.models.family import Family, Layer, Network, Parts
from plait.models.hf.shared import DECODER_NAMES, translate_decoder
from plait.models.hf.source import Draft, Source

__all__ = [
    "DECODER_NAMES",
    "Draft",
    "Family",
    "Layer",
    "Network",
    "Parts",
    "Source",
    "attention",
    "feed_forward",
    "mixture",
    "pre_norm",
    "rms_norm",
    "rope",
    "translate_decoder",
]
