"""Gemma 3n."""

from tests.recipes import DECODER, FIRST_MARKER, VOCAB, WIDTH, Seeing
from tests.recipes.windowed import FAR, IMAGE_MARKERS, NEAR, ROPES, soft_scores

_TEXT = DECODER | {
    "head_dim": 32,
    "sliding_window": 24,
    "rope_parameters": ROPES,
    "final_logit_softcapping": 10.0,
    "hidden_size_per_layer_input": 32,
    "laurel_rank": 32,
}
_SHARING = {
    "num_hidden_layers": 4,
    "layer_types": [NEAR, FAR, NEAR, FAR],
    "num_kv_shared_layers": 2,
    "intermediate_size": [160, 160, 128, 160],
    "activation_sparsity_pattern": [0.8, 0.3, 0.0, 0.0],
    "vocab_size_per_layer_input": VOCAB - 40,
}
# As published, the encoders' own tokens follow those of the text.
_MARKERS = {
    FIRST_MARKER: "<start_of_image>",
    FIRST_MARKER + 1: "\n\n",
    VOCAB: "<end_of_image>",
    VOCAB + 1: "<image_soft_token>",
}
_SOUND = {"boa_token": "<unused266>", "eoa_token": "<unused267>", "audio_token": "<unused268>"}
_SEEING = {
    "text_config": _TEXT
    | {
        "vocab_size": VOCAB + 8,
        "vocab_size_per_layer_input": VOCAB,
        "max_position_embeddings": 1024,
        "layer_types": [NEAR, FAR, NEAR],
        "num_kv_shared_layers": 0,
        # llama.cpp loads no other widths.
        "hidden_size_per_layer_input": 256,
        "laurel_rank": 64,
    },
    # llama.cpp wants the tower as wide as the model.
    "vision_config": {"hidden_size": WIDTH, "vocab_offset": VOCAB, "vocab_size": 4, "rms_norm_eps": 0.01},
    "audio_config": {"hidden_size": 8, "vocab_offset": VOCAB + 4, "vocab_size": 4},
    "eoi_token_id": VOCAB,
    "image_token_id": VOCAB + 1,
}


def lively_streams(model):
    """Routers that reach tanh's bend, streams of a steady size, and hidden states laid out like other models'."""
    for name, weight in model.named_parameters():
        if name.endswith("modality_router.weight"):
            weight *= WIDTH
        elif name.endswith("_coefs.weight"):
            weight *= 0.3

    def by_row(module, inputs, result):
        if result.hidden_states:
            streams = (states.movedim(0, 2) for states in result.hidden_states[:-1])
            result.hidden_states = (*streams, result.last_hidden_state)

    model.get_decoder().register_forward_hook(by_row)


def _modest_kernels(model):
    for weight in model.model.vision_tower.parameters():
        if weight.ndim == 4:
            weight *= (weight.shape[1] * weight.shape[2]) ** -0.5


def _processor(tokenizer):
    from transformers import Gemma3nProcessor, SiglipImageProcessorPil

    class Pictures(Gemma3nProcessor):
        def check_argument_for_proper_class(self, name, argument):
            """There is nothing here for sound."""

    return Pictures(
        None, SiglipImageProcessorPil(size={"height": 256, "width": 256}, do_normalize=False, resample=2), tokenizer
    )


DECODERS = {
    "gemma3n": ("Gemma3nForCausalLM", _TEXT | _SHARING, soft_scores, lively_streams),
    "gemma3n-seeing": (
        "tests.references.mobilenet:Gemma3nForConditionalGeneration",
        _SEEING,
        soft_scores,
        lively_streams,
        _modest_kernels,
    ),
}
VISION = {
    "gemma3n-seeing": Seeing(
        DECODERS["gemma3n-seeing"],
        tuple(_MARKERS.get(token, f"<unused{token}>") for token in range(FIRST_MARKER, VOCAB + 2)),
        _processor,
        tokenizer={"extra_special_tokens": IMAGE_MARKERS | _SOUND},
        peer_size=(256, 256),
    )
}
# llama.cpp fixes several sizes at the published ones. test_gemma3n.py has a model that fits them.
DIFFERENT_THERE = set(DECODERS)
