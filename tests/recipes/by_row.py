"""Models whose weights are chosen by row."""

from importlib import import_module

import numpy as np

from tests.recipes import FIRST_MARKER, VOCAB, Seeing, rope

_EVA = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_heads": 2, "layer_norm_eps": 0.01}
_COGVLM = {"vision_config": _EVA | {"image_size": 32, "patch_size": 4}, "image_token_id": FIRST_MARKER}
_COGVLM2 = rope(rope_theta=500_000.0) | _COGVLM | {"num_multi_query_heads": 2}
# These are in the conformance tests' prompt: two side by side, and one among the single steps.
CONTROLS = np.random.default_rng(0).integers(2, VOCAB, 75)[[12, 13, 66]].tolist()
_SWITCH = rope() | {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.5,
    "tie_word_embeddings": True,
    "num_adapters": 3,
    "max_lora_rank": 8,
    "adapter_token_ids": [CONTROLS[2], CONTROLS[0], CONTROLS[1]],
    "adapter_substitute_token_ids": [5, 9, 5],
}


def _seeing(config, cells):
    def processor(tokenizer):
        return import_module("tests.references.cogvlm").processor(32, cells + 2, tokenizer)

    return Seeing(("tests.references.cogvlm:CogVlm", config), ("<image>",), processor, multi_axis=True)


VISION = {
    "cogvlm": _seeing(rope(rope_theta=10_000.0) | _COGVLM | {"num_key_value_heads": 4}, 64),
    "cogvlm2": _seeing(_COGVLM2, 16)._replace(in_peer=False),
}
DECODERS = {
    "cogvlm": VISION["cogvlm"].model,
    "graniteswitch": ("tests.references.granite_switch:GraniteSwitch", _SWITCH),
}
# llama.cpp averages the adapters' numbers where there are several control tokens.
DIFFERENT_THERE = {"graniteswitch"}
