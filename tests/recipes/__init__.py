"""Recipes for tiny models. tests/tiny.py gathers these from every module here:

- DECODERS, EMBEDDERS, RERANKERS: name -> the class in transformers, its config and, if the random weights need
  adjusting, a function of the model. Where transformers has none, "module:Class" names a stand-in.
- VARIANTS: as DECODERS, for another `model_type` or setting of a family. Only their logits are checked, which is quick.
- DIFFERENT_THERE: the names of the recipes for which llama.cpp departs from transformers.
- SEEDS: name -> the seed of its weights, where 0 leaves two experts so nearly tied for some row that rounding keys
  to F16 changes the router's choice.
- HIDDEN_BEFORE_NORM: those whose hidden states are taken before the last norm.
- MASKED: name -> a function like the conformance tests' `masked_logits`, where transformers takes no such mask.
- STAND_INS: name -> the token that an embedding row counts as, where that is not 0.
- VISION: name -> a `Seeing`, for the vision conformance tests. The name may also be among the DECODERS.
"""

from collections.abc import Callable
from typing import NamedTuple

VOCAB = 320
WIDTH = 128
LAYERS = 3

SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": 160,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
}
DECODER = {**SIZES, "num_key_value_heads": 2, "rms_norm_eps": 0.01, "bos_token_id": None, "eos_token_id": 2}


def rope(kind="default", **more):
    return {**DECODER, "rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **more}}


# The id of the first of a vision recipe's markers.
FIRST_MARKER = 264


class Seeing(NamedTuple):
    model: tuple  # as for a decoder
    markers: tuple[str, ...]  # control tokens, numbered from FIRST_MARKER
    processor: Callable  # makes transformers' processor, given the tokenizer
    # The family's rules, said again here so that a change shows.
    bidirectional: bool = False
    multi_axis: bool = False
    tokenizer: dict | None = None  # further options, such as extra_special_tokens or chat_template
    sizes: tuple = ((97, 45), (60, 133))  # the pictures' widths and heights
    peer_size: tuple | None = None  # a size that llama.cpp leaves as it is too, so that its rows can be compared
    in_peer: bool = True  # whether llama.cpp runs it at all
