"""Small random drafters in their publishers' layouts, each with a reference that gives its logits."""

import json
from contextlib import closing
from functools import cached_property

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from plait.adapter import Mix
from plait.api.drafters import head_drafter
from plait.convert import convert
from plait.engine.speculation.drafter import Draft
from tests.recipes import DECODER, VOCAB, WIDTH, rope
from tests.recipes.windowed import DECODERS as WINDOWED
from tests.tiny import nmse, randomise

EPS, THETA, HEADS, KEY_HEADS = DECODER["rms_norm_eps"], 500.0, 4, 2
MASK, BLOCK = 300, 6


class Drafter:
    """`logits(prompt, tokens)` has a row for each guess, after `tokens[0]`. The other tokens are the guesses so far."""

    def __init__(self, folder, target):
        self.folder, self.target = folder, target
        self.tokens = torch.arange(VOCAB)  # those that it can draft

    def _spread(self, logits):
        whole = torch.full((len(logits), VOCAB), -torch.inf)
        whole[:, self.tokens] = logits
        return whole.numpy()

    def _save(self, config, weights):
        (self.folder / "config.json").write_text(json.dumps(config))
        save_file({name: weight.contiguous() for name, weight in weights.items()}, self.folder / "model.safetensors")

    @cached_property
    def gguf(self):
        path = self.folder.with_name(f"{self.folder.name}.gguf")
        convert(self.folder, path, "F32", drafts_for=self.target.folder)
        return path

    def _inputs(self, prompt, layers):
        """The inputs of the target's layers, side by side. transformers lists the last output only after its norm."""
        found, model = [], self.target.model
        decoder = model.get_decoder()
        hooks = [part.register_forward_pre_hook(lambda _, x: found.append(x[0][0])) for part in decoder.layers]
        hooks.append(decoder.norm.register_forward_pre_hook(lambda _, x: found.append(x[0][0])))
        model(torch.tensor([prompt]))
        for hook in hooks:
            hook.remove()
        return torch.cat([found[layer] for layer in layers], dim=-1)


def _rms(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPS) * weight


def _rotated(x):
    """x is [heads, rows, width], and a row's number is its position."""
    half = x.shape[-1] // 2
    angles = torch.arange(x.shape[1])[:, None] * THETA ** (-torch.arange(half) / half)
    one, other = x[..., :half], x[..., half:]
    return torch.cat([one * angles.cos() - other * angles.sin(), other * angles.cos() + one * angles.sin()], dim=-1)


class Eagle3(Drafter):
    """A plain EAGLE-3, with no cache: each draft computes every row again.

    "specforge" is the layout of the paper's authors and of SGLang, and "speculators" is vLLM's, with every option on.
    """

    def __init__(self, folder, target, layout="specforge"):
        super().__init__(folder, target)
        self.options = options = layout == "speculators"
        width, inner, known = 64 if options else WIDTH, 96, 100
        self.layers = [3, 0, 1] if options else [2, 1, 0] if layout == "specforge" else [1, 2, 3]
        generator = torch.Generator().manual_seed(1)
        layer = {
            "self_attn.q_proj": (width, 2 * width),
            "self_attn.k_proj": (width // 2, 2 * width),
            "self_attn.v_proj": (width // 2, 2 * width),
            "self_attn.o_proj": (width, width),
            "mlp.gate_proj": (inner, width),
            "mlp.up_proj": (inner, width),
            "mlp.down_proj": (width, inner),
            **dict.fromkeys(("input_layernorm", "hidden_norm", "post_attention_layernorm"), (width,)),
        }
        shapes = layer | {"fc": (width, 3 * WIDTH), "norm": (width,), "lm_head": (known, width)}
        shapes |= {"embed_tokens": (VOCAB, width), "input_norm": (3 * WIDTH,)} if options else {}
        self.weights = {}
        for name, shape in shapes.items():
            noise = torch.randn(shape, generator=generator)
            self.weights[name] = noise * shape[1] ** -0.5 if len(shape) == 2 else 1 + 0.3 * noise
        self.tokens = torch.randperm(VOCAB, generator=generator)[:known].sort().values

        prefix = "layers.0." if options else "midlayer."
        stored = {f"{prefix * (name in layer)}{name}.weight": weight for name, weight in self.weights.items()}
        stored |= {"d2t": self.tokens - torch.arange(known), "t2d": torch.isin(torch.arange(VOCAB), self.tokens)}
        sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": 1}
        config = DECODER | sizes | {"model_type": "llama", "rope_theta": THETA}
        if options:
            config = {"architectures": ["Eagle3Speculator"], "transformer_layer_config": config}
            config |= {"eagle_aux_hidden_state_layer_ids": self.layers, "target_hidden_size": WIDTH}
            config |= {"speculators_model_type": "eagle3", "norm_before_residual": True, "norm_before_fc": True}
        elif layout == "named layers":
            config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2], "use_aux_hidden_state": True}
        self._save({"architectures": ["LlamaForCausalLM"], **config, "draft_vocab_size": known}, stored)

    def _layer(self, tokens, states):
        w = self.weights
        table = w.get("embed_tokens", self.target.model.get_input_embeddings().weight)
        normed = _rms(states, w["hidden_norm"])
        both = torch.cat([_rms(table[tokens], w["input_layernorm"]), normed], dim=-1)
        queries, keys, values = (
            (both @ w[f"self_attn.{part}_proj"].T).unflatten(-1, (count, -1)).transpose(0, 1)
            for part, count in zip("qkv", (HEADS, KEY_HEADS, KEY_HEADS), strict=True)
        )
        attend = torch.nn.functional.scaled_dot_product_attention
        mixed = attend(_rotated(queries), _rotated(keys), values, is_causal=True, enable_gqa=True)
        x = (normed if self.options else states) + mixed.transpose(0, 1).flatten(1) @ w["self_attn.o_proj"].T
        y = _rms(x, w["post_attention_layernorm"])
        return (
            x + (torch.nn.functional.silu(y @ w["mlp.gate_proj"].T) * (y @ w["mlp.up_proj"].T)) @ w["mlp.down_proj"].T
        )

    def logits(self, prompt, tokens):
        w, taps = self.weights, self._inputs(prompt, self.layers)
        states = (_rms(taps, w["input_norm"]) if self.options else taps) @ w["fc"].T
        for count in range(1, len(tokens) + 1):
            # Each state goes with the token that came after it.
            states = torch.cat([states, self._layer([*prompt[1:], *tokens[:count]], states)[-1:]])
        return self._spread(_rms(states[len(prompt) :], w["norm"]) @ w["lm_head"].T)


class DFlash(Drafter):
    """transformers' model. "speculators" has a table and a head of its own, and "causal" a causal window."""

    def __init__(self, folder, target, layout="muse"):
        super().__init__(folder, target)
        self._causal = layout == "causal"
        kinds = ["sliding_attention" if layout in ("muse", "causal") else "full_attention", "full_attention"]
        settings = rope() | {"num_hidden_layers": 2, "head_dim": 32, "layer_types": kinds, "block_size": BLOCK}
        own = {"target_layer_ids": [0, 2], "mask_token_id": MASK}
        # Its window counts the rows before a row, and llama.cpp's counts the row too.
        config = transformers.MuseGlimmerAssistantConfig(**settings, **own, sliding_window=11, pad_token_id=None)
        config._attn_implementation = "eager"
        self.model = transformers.MuseGlimmerAssistantModel(config).eval()
        randomise(self.model, 1)
        self.model.save_pretrained(folder)
        weights = load_file(folder / "model.safetensors")
        if layout == "muse":
            self._save(json.loads((folder / "config.json").read_text()) | {"sliding_window": 12}, weights)
            return
        renamed = {"encoder.fc.weight": "fc.weight", "encoder.output_norm_enc.weight": "hidden_norm.weight"}
        weights = {renamed.get(name, name): x for name, x in weights.items()}
        settings |= {"model_type": "qwen3", "use_sliding_window": self._causal, "sliding_window": 12}
        if layout == "speculators":
            self.tokens = torch.arange(100) * 3
            table, head = target.model.get_input_embeddings().weight, target.model.get_output_embeddings().weight
            weights |= {"embed_tokens.weight": table, "lm_head.weight": head[self.tokens], "d2t": torch.arange(100) * 2}
            settings = {
                "transformer_layer_config": settings,
                "aux_hidden_state_layer_ids": [1, 3],
                "mask_token_id": MASK,
            }
            settings |= {"speculators_model_type": "dflash", "draft_vocab_size": 100}
        else:
            settings["dflash_config"] = own
        self._save(settings | {"architectures": ["DFlashDraftModel"]}, weights)

    def logits(self, prompt, tokens):
        target, block = self.target.model, torch.tensor([[tokens[0], *[MASK] * len(tokens)]])
        context = self._inputs(prompt, [layer + 1 for layer in self.model.config.target_layer_ids])
        cache = transformers.cache_utils.DFlashCache(config=self.model.config)
        cache.set_previous_accepted_tokens(len(prompt))
        rows, masks = torch.arange(len(prompt) + block.shape[1]), None
        if self._causal:
            back = (rows[len(prompt) :, None] - rows)[None, None]
            near = torch.where((back >= 0) & (back < 12), 0.0, -torch.inf)
            masks = {"sliding_attention": near, "full_attention": None}
        found = self.model(target.get_input_embeddings()(block), context[None], masks, cache=cache).last_hidden_state
        return self._spread(target.get_output_embeddings()(found[0, 1:])[:, self.tokens])


class Assistant(Drafter):
    def __init__(self, folder, target, unified=False):
        super().__init__(folder, target)
        kinds = ["sliding_attention", "sliding_attention", "full_attention"]
        theirs = WINDOWED["gemma4-unified"][1]["text_config"] if unified else WINDOWED["gemma4-small"][1]
        text = theirs | {"hidden_size": 64, "num_hidden_layers": 3, "layer_types": kinds, "num_kv_shared_layers": 3}
        text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "use_double_wide_mlp": False}
        kind = getattr(transformers, f"Gemma4{'Unified' * unified}AssistantForCausalLM")
        centroids = {"use_ordered_embeddings": not unified, "num_centroids": 8, "centroid_intermediate_top_k": 8}
        config = kind.config_class(text_config=text, backbone_hidden_size=WIDTH, **centroids)
        config._attn_implementation = "eager"
        self.model = kind(config).eval()
        randomise(self.model, 1)
        WINDOWED["gemma4-small"][2](self.model)
        if not unified:
            self.model.masked_embedding.token_ordering.copy_(torch.arange(VOCAB).flip(0))
        self.model.save_pretrained(folder)

    def logits(self, prompt, tokens):
        """As transformers' SinglePositionMultiTokenCandidateGenerator goes about it."""
        target = self.target.model
        seen = target(torch.tensor([prompt]), output_hidden_states=True, return_shared_kv_states=True, use_cache=False)
        state, shared, rows = seen.hidden_states[-1][:, -1:], dict(seen.shared_kv_states), []
        # The drafted row is the last of its window.
        behind = self.model.config.text_config.sliding_window - 1
        shared["sliding_attention"] = tuple(part[:, :, -behind:] for part in shared["sliding_attention"])
        for token in tokens:
            both = torch.cat([target.get_input_embeddings()(torch.tensor([[token]])), state], dim=-1)
            found = self.model(inputs_embeds=both, position_ids=torch.tensor([[len(prompt)]]), shared_kv_states=shared)
            state = found.last_hidden_state
            rows.append(found.logits[0, 0].numpy())
        return np.stack(rows)


# Name -> the kind, its target's recipe, and its options.
DRAFTERS = {
    "eagle3": (Eagle3, "llama", "specforge"),
    "eagle3-named": (Eagle3, "llama", "named layers"),
    "eagle3-speculators": (Eagle3, "gpt-oss", "speculators"),
    "dflash": (DFlash, "qwen35-text", "z-lab"),
    "dflash-muse": (DFlash, "llama", "muse"),
    "dflash-gemma": (DFlash, "gemma3", "causal"),
    "dflash-speculators": (DFlash, "llama", "speculators"),
    "assistant": (Assistant, "gemma4-small", False),
    "assistant-unified": (Assistant, "gemma4-unified", True),
}


class Overheard(Draft):
    """A draft that keeps the drafter's logits, and makes the guesses that it is told to."""

    def __init__(self, seq, stored, tokens):
        super().__init__(seq, stored, tokens[0], len(tokens), Mix.of(None), None)
        self._told, self.logits = [*tokens[1:], 0], np.full((len(tokens), VOCAB), -np.inf)

    def choose(self, logits, tokens=None):
        self.logits[len(self.tokens), slice(None) if tokens is None else tokens] = logits
        self.add(self._told[len(self.tokens)], 1.0)
        self.open = len(self.tokens) < self.most
        return self.tokens[-1]


def drafted_logits(context, guesses):
    """What the engine's drafter computes for each sequence, given its newest token and the guesses to make."""
    drafts = {seq: Overheard(seq, context.length(seq), tokens) for seq, tokens in guesses.items()}
    with closing(head_drafter(context, context.description.head).draft(list(drafts.values()))) as rounds:
        while any(draft.open for draft in drafts.values()):
            next(rounds)
    return {seq: draft.logits for seq, draft in drafts.items()}


def error(found, expected):
    """Over the tokens that were found, as a GPU lists only the likeliest."""
    listed = np.isfinite(found)
    assert listed.sum(axis=1).min() >= 100
    return nmse(found[listed], expected[listed])
