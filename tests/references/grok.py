"""Grok as xAI's code for Grok 1 and SGLang's for Grok 2 describe it, with enough of transformers' interface to test."""

import math

import torch
from torch import nn
from torch.nn.functional import gelu
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput


class FirstConfig(PreTrainedConfig):
    model_type = "grok"


class SecondConfig(PreTrainedConfig):
    model_type = "git"


def capped(x, cap):
    return cap * torch.tanh(x / cap) if cap else x


class _Grok(PreTrainedModel):
    """A subclass gives each module's path. In these, {0} is a layer and {1} an expert."""

    def __init__(self, config):
        super().__init__(config)
        width, size = config.hidden_size, config.hidden_size // config.num_attention_heads
        self._put(self.TABLE, nn.Embedding(config.vocab_size, width))
        if not config.tie_word_embeddings:
            self.lm_head = nn.Linear(width, config.vocab_size, bias=False)
        layers, keys = range(config.num_hidden_layers), config.num_key_value_heads * size
        for path in (self.LAST_NORM, *(path.format(layer) for layer in layers for path in self.NORMS)):
            self._put(path, nn.RMSNorm(width, config.rms_norm_eps))
        inner = self._setting("moe_intermediate_size", config.intermediate_size)
        for layer in layers:
            for path, outputs in zip(self.ATTENTION, (width, keys, keys, width), strict=True):
                self._put(path.format(layer), nn.Linear(width, outputs, bias=False))
            self._put(self.ROUTER.format(layer), nn.Linear(width, config.num_local_experts, bias=False))
            for expert in range(config.num_local_experts):
                self._put_ffn(self.EXPERT, inner, layer, expert)
            if self._setting("residual_moe"):
                self._put_ffn(self.DENSE, config.intermediate_size, layer)
        self.post_init()

    def _setting(self, key, default=None):
        return getattr(self.config, key, default)

    def _put(self, path, module):
        *parents, name = path.split(".")
        owner = self
        for parent in parents:
            if not hasattr(owner, parent):
                owner.add_module(parent, nn.Module())
            owner = getattr(owner, parent)
        owner.add_module(name, module)

    def _put_ffn(self, paths, inner, *numbers):
        wide = (self.config.hidden_size, inner)
        for path, shape in zip(paths, (wide, wide, wide[::-1]), strict=True):
            self._put(path.format(*numbers), nn.Linear(*shape, bias=False))

    def _at(self, paths, *numbers):
        return [self.get_submodule(path.format(*numbers)) for path in paths]

    def get_input_embeddings(self):
        return self.get_submodule(self.TABLE)

    def _attend(self, layer, x, mask):
        config, rows = self.config, torch.arange(len(x))
        *projections, output = self._at(self.ATTENTION, layer)
        size = config.hidden_size // config.num_attention_heads
        heads = [projection(x).view(len(x), -1, size).transpose(0, 1) for projection in projections]
        queries, keys, values = (h.repeat_interleave(config.num_attention_heads // len(h), 0) for h in heads)
        turns = torch.exp(1j * rows[:, None] * config.rope_theta ** (-torch.arange(0, size, 2) / size))
        queries, keys = (torch.complex(*h.chunk(2, -1)) * turns for h in (queries, keys))
        scores = (queries @ keys.conj().mT).real * self._setting("attn_output_multiplier", size**-0.5)
        scores = capped(scores, self._setting("attn_logit_softcapping", 30))
        if length := self._setting("attn_temperature_len"):
            scores = scores * torch.where(rows > length, rows.log2() / math.log2(length), 1)[:, None]
        return output(((scores + mask).softmax(-1) @ values).transpose(0, 1).flatten(1))

    def _ffn(self, x, paths, *numbers):
        gate, up, down = self._at(paths, *numbers)
        return down(gelu(gate(x), approximate="tanh") * up(x))

    def _feed(self, layer, x):
        logits = capped(self._at([self.ROUTER], layer)[0](x), self._setting("router_logit_softcapping"))
        weights, chosen = logits.softmax(-1).topk(self.config.num_experts_per_tok)
        every = torch.stack([self._ffn(x, self.EXPERT, layer, expert) for expert in range(logits.shape[1])], dim=1)
        total = (every.take_along_dim(chosen[..., None], 1) * weights[..., None]).sum(1)
        return (total + self._ffn(x, self.DENSE, layer)) / math.sqrt(2) if self._setting("residual_moe") else total

    def forward(self, input_ids, attention_mask=None, **_):
        config, table = self.config, self.get_input_embeddings()
        x, states = table(input_ids)[0] * config.embedding_multiplier_scale, []
        mask = torch.full((len(x), len(x)), -math.inf).triu(1) if attention_mask is None else attention_mask[0]
        for layer in range(config.num_hidden_layers):
            states.append(x[None])
            norms = self._at(self.NORMS, layer)
            x = x + norms[1](self._attend(layer, norms[0](x), mask))
            x = x + norms[3](self._feed(layer, norms[2](x)))
        x = self.get_submodule(self.LAST_NORM)(x)[None]
        logits = (
            x @ table.weight.T if config.tie_word_embeddings else self.lm_head(x)
        ) * config.output_multiplier_scale
        return CausalLMOutput(
            logits=capped(logits, self._setting("final_logit_softcapping")), hidden_states=(*states, x)
        )


def _paths(parent, names):
    return tuple(f"{parent}.{name}" for name in names.split())


class GrokForCausalLM(_Grok):
    config_class = FirstConfig
    _LAYER = "transformer.decoder_layer.{0}"
    TABLE, LAST_NORM = _paths("transformer", "in_out_embed rms_norm")
    NORMS, ROUTER = _paths(_LAYER, "rms_norm rms_norm_1 rms_norm_2 rms_norm_3"), f"{_LAYER}.router"
    ATTENTION = _paths(f"{_LAYER}.multi_head_attention", "query key value linear")
    EXPERT = _paths(_LAYER + ".moe.{1}", "linear linear_v linear_1")


class Grok1ForCausalLM(_Grok):
    """Grok 2, despite the name."""

    config_class = SecondConfig
    _LAYER = "model.layers.{0}"
    TABLE, LAST_NORM = _paths("model", "embed_tokens norm")
    NORMS = _paths(_LAYER, "pre_attn_norm post_attn_norm pre_moe_norm post_moe_norm")
    ATTENTION = _paths(f"{_LAYER}.self_attn", "q_proj k_proj v_proj o_proj")
    ROUTER, EXPERT = f"{_LAYER}.block_sparse_moe.gate", _paths(_LAYER + ".block_sparse_moe.experts.{1}", "w1 w3 w2")
    DENSE = _paths(f"{_LAYER}.mlp", "gate_proj up_proj down_proj")
