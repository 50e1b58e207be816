"""Idefics3 and SmolVLM."""

from tests.recipes import FIRST_MARKER, Seeing, rope

_VIT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
_CONFIG = {
    "text_config": rope() | {"model_type": "llama", "pad_token_id": None},
    "vision_config": _VIT | {"image_size": 32, "patch_size": 4, "layer_norm_eps": 0.01},
    "image_token_id": FIRST_MARKER,
    "pad_token_id": None,
    "scale_factor": 2,
}
_MARKERS = (
    "<image>",
    "<fake_token_around_image>",
    "<end_of_utterance>",
    "<global-img>",
    # llama.cpp looks for this among the tokens.
    "\n\n",
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
)


def _seeing(model, **images):
    def processor(tokenizer):
        from transformers import Idefics3ImageProcessorPil, Idefics3Processor

        colours = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
        resizer = Idefics3ImageProcessorPil(max_image_size={"longest_edge": 32}, **colours, **images)
        return Idefics3Processor(resizer, tokenizer, image_seq_len=16)

    return Seeing(model, _MARKERS, processor, peer_size=(96, 64) if "do_image_splitting" not in images else None)


DECODERS = {
    "idefics3": ("Idefics3ForConditionalGeneration", _CONFIG),
    "smolvlm": ("SmolVLMForConditionalGeneration", _CONFIG),
}
VISION = {
    "idefics3": _seeing(DECODERS["idefics3"], size={"longest_edge": 96}),
    "smolvlm": _seeing(DECODERS["smolvlm"], size={"longest_edge": 70}, do_image_splitting=False, resample=2),
}
