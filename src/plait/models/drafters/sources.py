"""The drafters' Hugging Face folders. Each trainer has a layout of its own, and all become llama.cpp's."""

from dataclasses import replace
from types import MappingProxyType

import numpy as np

from plait.errors import UnsupportedError
from plait.formats.checkpoint import Checkpoint
from plait.formats.settings import Settings
from plait.models import keys
from plait.models.drafters.shared import CAUSAL_WINDOWS, MASK_TOKEN
from plait.models.drafters.vocabulary import MAP, integers, stored_map
from plait.models.families import llama
from plait.models.hf import gemma4
from plait.models.hf.gemma import gemma_source
from plait.models.hf.rope import translate_rope
from plait.models.hf.shared import DECODER_NAMES, translate_sizes, translate_windows
from plait.models.hf.source import Draft, Source
from plait.models.hf.translate import translate_as

_NAMES = MappingProxyType({**DECODER_NAMES, "fc": "fc", MAP: MAP})
_EAGLE_LAYER = MappingProxyType({**_NAMES, "layers.{}.hidden_norm": "blk.{}.attn_norm_2"})
_EAGLE_NAMES = MappingProxyType(
    {
        **_EAGLE_LAYER,
        **{key.replace("layers.{}", "midlayer"): name.format(0) for key, name in _EAGLE_LAYER.items()},
        "input_norm": "enc.output_norm",
    }
)
_DFLASH_NAMES = MappingProxyType(
    {**_NAMES, "encoder.fc": "fc", "hidden_norm": "enc.output_norm", "encoder.output_norm_enc": "enc.output_norm"}
)
_ASSISTANT_NAMES = MappingProxyType(
    {**gemma4.NAMES, "pre_projection": "nextn.pre_projection", "post_projection": "nextn.post_projection"}
)
# t2d says which of the target's tokens are in the map, which the map itself does too.
_IGNORED = r"t2d|.*rotary_emb\.inv_freq"
_DFLASH_NUMBERS = MappingProxyType(
    {
        "input_embedding_scale": "embedding_scale",
        "output_multiplier": "logit_scale",
        "final_logit_softcapping": "final_logit_softcapping",
        "attention_value_scale": "attention.value_scale",
    }
)


def _translate_layers(draft: Draft) -> None:
    """A drafter may lack both a table and a head."""
    draft.config.expect("hidden_act", "silu", "swish")
    translate_sizes(draft)
    translate_rope(draft, partial=1)
    draft.settings["attention.layer_norm_rms_epsilon"] = draft.config.number("rms_norm_eps", 1e-6)
    if "vocab_size" in draft.config:
        draft.settings["vocab_size"] = draft.config.integer("vocab_size")
    if distances := draft.tensors.get(MAP):
        # A folder has each token's distance from its own column.
        draft.tensors[MAP] = stored_map(integers(distances) + np.arange(distances.width))


def _translate_eagle(draft: Draft) -> None:
    config, settings, key = draft.config, draft.settings, "eagle_aux_hidden_state_layer_ids"
    _translate_layers(draft)
    llama.arrange(draft)
    nested = config.section("eagle_config")
    nested.expect("use_aux_hidden_state", True)
    for unknown in ("fc_norm", "norm_output", "parallel_drafting"):
        config.expect(unknown, False)
    # vLLM's layout numbers the layers whose inputs are read, and SGLang's those whose outputs are.
    if layers := config.items(key, int, []) or [layer + 1 for layer in nested.items(key, int, [])]:
        settings["target_layers"] = layers
    settings["target_hidden_size"] = config.integer("target_hidden_size", settings["embedding_length"])
    settings["norm_before_residual"] = config.flag("norm_before_residual", False)
    settings["norm_before_fc"] = config.flag("norm_before_fc", nested.flag("norm_before_fc", False))
    if config.flag("use_sliding_window", False) or "sliding_attention" in config.items("layer_types", str, []):
        translate_windows(draft, config.integer("sliding_window"), [True] * settings["block_count"])


def _translate_dflash(draft: Draft) -> None:
    config, settings = draft.config, draft.settings
    _translate_layers(draft)
    config.expect("rope_is_neox_style", True)
    config.expect("sample_from_anchor", False)
    settings["block_size"] = config.integer("block_size", 16)
    if "aux_hidden_state_layer_ids" in config:
        settings["target_layers"] = config.items("aux_hidden_state_layer_ids", int)
    else:
        # These are the layers whose outputs are read.
        settings["target_layers"] = [layer + 1 for layer in config.items("target_layer_ids", int)]
    settings.update({ours: config.number(theirs) for theirs, ours in _DFLASH_NUMBERS.items() if theirs in config})
    _translate_sight(draft)


def _translate_sight(draft: Draft) -> None:
    """Which rows each of DFlash's layers sees."""
    config, settings = draft.config, draft.settings
    muse, said = config.text("model_type", "") == "muse_glimmer_assistant", "is_causal" in config or "causal" in config
    if said:
        settings["attention.causal"] = config.flag("is_causal", config.flag("causal", False))
    window = config.integer("swa_window_size", config.integer("sliding_window", 0, low=0), low=0)
    if config.flag("use_swa", False):
        settings["attention.sliding_window"] = window
        settings["attention.sliding_window_pattern"] = [True] * settings["block_count"]
    elif config.flag("use_sliding_window", True):
        translate_windows(draft, window, [muse] * settings["block_count"])
        # As in vLLM, a layer with a window is causal unless the config says otherwise.
        if window and not (muse or said or config.flag("sliding_window_non_causal", False)):
            settings[CAUSAL_WINDOWS] = True


def _translate_assistant(draft: Draft) -> None:
    config, settings = draft.config, draft.settings
    # A whole Gemma 4 must have a layer with keys of its own.
    gemma4.translate(replace(draft, config=Settings({**config.values, "num_kv_shared_layers": 0}, config.label)))
    settings["attention.shared_kv_layers"] = settings["nextn_predict_layers"] = settings["block_count"]
    settings["embedding_length_out"] = config.integer("backbone_hidden_size")
    del settings[keys.BIDIRECTIONAL_SPANS]


_DEFAULTS = MappingProxyType({**llama.DEFAULTS, "num_hidden_layers": 1})
_SOURCES = MappingProxyType(
    {
        "eagle3": Source("EAGLE-3", _EAGLE_NAMES, _translate_eagle, _DEFAULTS, ignored=_IGNORED),
        "dflash": Source("DFlash", _DFLASH_NAMES, _translate_dflash, _DEFAULTS, ignored=_IGNORED),
        # The centroids only pick which of the head's rows are worth computing.
        "gemma4-assistant": replace(
            gemma_source("gemma4_assistant", _translate_assistant, _ASSISTANT_NAMES, sliding_window=512),
            ignored=r"masked_embedding\..*",
        ),
    }
)


def translate_drafter(checkpoint: Checkpoint, architecture: str) -> Checkpoint:
    """The GGUF file that a folder would convert to. Of the tokenizer's keys it has only DFlash's mask token."""
    if (checkpoint.path / "mask_embedding.pt").exists():
        raise UnsupportedError("its mask_embedding.pt is a pickle, which can run code; use llama.cpp's GGUF file of it")
    whole = Settings(checkpoint.metadata, "config.json's ")
    flat = {**whole.values, **whole.section("transformer_layer_config").values, **whole.section("dflash_config").values}
    file = translate_as(replace(checkpoint, metadata=flat), architecture, _SOURCES[architecture])
    if architecture != "dflash":
        return file
    mask = Settings(flat, whole.label).integer("mask_token_id", low=0)
    return replace(file, metadata={**file.metadata, MASK_TOKEN: mask})
