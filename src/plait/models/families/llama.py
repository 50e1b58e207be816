"""Llama, and the models of its shape: Mistral, Mixtral, SmolLM2 and many more."""

from types import MappingProxyType

import numpy as np

from plait.models.blocks.decoder import decoder
from plait.models.blocks.moe import mixture
from plait.models.blocks.rope import rope
from plait.models.family import Family, Network, Parts
from plait.models.hf.experts import expert_names, translate_experts
from plait.models.hf.llava import inside_llava
from plait.models.hf.shared import DECODER_NAMES, translate_decoder, translate_windows
from plait.models.hf.source import Draft, Source
from plait.models.rows import reorder

DEFAULTS = MappingProxyType({"rope_theta": 10_000, "max_position_embeddings": 2048})
_IDEFICS3_TEXT = (r"model\.(text_model\.)?", r"(vision_model|connector)\..*")
_MIXTRAL_NAMES = MappingProxyType(
    {
        **DECODER_NAMES,
        **expert_names(),
        **expert_names("layers.{}.block_sparse_moe"),
        "layers.{}.block_sparse_moe.experts.{}.w1": "blk.{}.ffn_gate_exps",
        "layers.{}.block_sparse_moe.experts.{}.w2": "blk.{}.ffn_down_exps",
        "layers.{}.block_sparse_moe.experts.{}.w3": "blk.{}.ffn_up_exps",
    }
)


def build(parts: Parts) -> Network:
    return decoder(parts, rope(parts, adjacent=True), feed=mixture)


def arrange(draft: Draft) -> None:
    """transformers rotates a head's two halves against each other; GGUF interleaves them, to rotate neighbours."""
    head_width = draft.settings["attention.key_length"]
    for name, tensor in draft.tensors.items():
        # A shape that does not fit is refused when the model is built.
        if (".attn_q." in name or ".attn_k." in name) and head_width % 2 == 0 and tensor.shape[0] % head_width == 0:
            halves = np.arange(tensor.shape[0]).reshape(-1, 2, head_width // 2)
            draft.tensors[name] = reorder(tensor, halves.swapaxes(1, 2).ravel())


def translate_mistral(draft: Draft) -> None:
    translate_decoder(draft)
    translate_windows(draft, draft.config.integer("sliding_window", 0, low=0), [True] * draft.settings["block_count"])


def translate_mixtral(draft: Draft) -> None:
    translate_mistral(draft)
    translate_experts(draft)


_LLAMA = Source("llama", DECODER_NAMES, translate_decoder, DEFAULTS)
MISTRAL = Source("mistral", DECODER_NAMES, translate_mistral, {"rope_theta": 10_000, "sliding_window": 4096})
LLAMA = Family(
    "llama",
    build,
    (
        _LLAMA,
        MISTRAL,
        Source("mixtral", _MIXTRAL_NAMES, translate_mixtral, {"rope_theta": 1e6, "rms_norm_eps": 1e-5}),
        *(
            Source(name, DECODER_NAMES, translate_decoder, DEFAULTS, *_IDEFICS3_TEXT)
            for name in ("idefics3", "smolvlm")
        ),
        inside_llava(_LLAMA),
        inside_llava(MISTRAL),
    ),
    arrange=arrange,
    notes="Biases; Mistral's sliding window; Mixtral's experts",
    checked=("SmolLM2-135M-Instruct",),
)
