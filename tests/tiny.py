"""Small random checkpoints, built by transformers. Every weight is random, so a dropped term shows."""

import copy
import string
from functools import cached_property
from importlib import import_module
from pkgutil import iter_modules, resolve_name

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from plait.convert import convert
from plait.formats import open_checkpoint
from plait.models import describe
from tests import recipes

VOCAB, WIDTH, LAYERS = recipes.VOCAB, recipes.WIDTH, recipes.LAYERS
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_MODULES = [import_module(f"tests.recipes.{module.name}") for module in iter_modules(recipes.__path__)]
DECODERS, EMBEDDERS, RERANKERS, SEEDS, VISION, MASKED, STAND_INS, VARIANTS = (
    {name: recipe for module in _MODULES for name, recipe in getattr(module, kind, {}).items()}
    for kind in ("DECODERS", "EMBEDDERS", "RERANKERS", "SEEDS", "VISION", "MASKED", "STAND_INS", "VARIANTS")
)
DIFFERENT_THERE, HIDDEN_BEFORE_NORM = (
    {name for module in _MODULES for name in getattr(module, kind, ())}
    for kind in ("DIFFERENT_THERE", "HIDDEN_BEFORE_NORM")
)
RECIPES = DECODERS | EMBEDDERS | RERANKERS


def _byte_level_tokenizer():
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    merges = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("i", "n"), ("Ġ", "a")]
    pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = tokenizers.Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    return backend, {"eos_token": "<|im_end|>", "chat_template": CHATML}


def _word_piece_tokenizer():
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "pad", "cls", "sep", "mask")}
    letters = string.ascii_lowercase + string.digits
    pieces = [*special.values(), *letters, *string.punctuation, *(f"##{letter}" for letter in letters), "the"]
    backend = tokenizers.Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    backend.decoder = decoders.WordPiece()
    return backend, special


def randomise(model, seed):
    """Returns the weights by name."""
    import torch

    model.requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    # Some weights, such as a router's selection bias, are buffers.
    stored = {label: buffer for label, buffer in model.named_buffers() if label in model.state_dict()}
    weights = dict(model.named_parameters()) | {label: x for label, x in stored.items() if x.is_floating_point()}
    for label, weight in weights.items():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim <= 1:
            weight.copy_(0.3 * noise + (not label.endswith("bias")))
        else:
            weight.copy_(noise * (0.5 if "embed" in label else weight.shape[-1] ** -0.5))
    return weights


def save_tiny(name, folder, *, dtype="float32", seed=None, max_shard_size="1GB", **config):
    """Save a recipe's model and a tokenizer. The model comes back in float32, with the weights that were saved."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    class_name, settings, *adjustments = VISION[name].model if name in VISION else (RECIPES | VARIANTS)[name]
    kind = resolve_name(class_name) if ":" in class_name else getattr(transformers, class_name)
    model = kind(kind.config_class(**copy.deepcopy(settings | config), attn_implementation="eager")).eval()
    weights = randomise(model, SEEDS.get(name, 0) if seed is None else seed)
    for adjust in adjustments:
        adjust(model)
    copy.deepcopy(model).to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=max_shard_size)
    for weight in weights.values():
        weight.copy_(weight.to(getattr(torch, dtype)))
    backend, options = _word_piece_tokenizer() if "bert" in name else _byte_level_tokenizer()
    if name in VISION:
        backend.add_special_tokens(list(VISION[name].markers))
        options |= VISION[name].tokenizer or {}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options).save_pretrained(folder)
    return model


class Tiny:
    """A saved recipe. Tests share these, so copy the folder before changing it."""

    def __init__(self, name, folder, **options):
        self.folder = folder
        self.model = save_tiny(name, folder, **options)
        if name in VISION:
            from transformers import PreTrainedTokenizerFast

            self.processor = VISION[name].processor(PreTrainedTokenizerFast.from_pretrained(folder))
            self.processor.image_processor.save_pretrained(folder)

    @cached_property
    def description(self):
        return describe(open_checkpoint(self.folder))

    @cached_property
    def gguf(self):
        """The model as an F32 file."""
        path = self.folder.with_name(f"{self.folder.name}.gguf")
        convert(self.folder, path, "F32")
        return path


def nmse(found, expected):
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    assert found.shape == expected.shape
    return np.sum((found - expected) ** 2) / np.sum(expected**2)
