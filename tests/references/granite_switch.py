"""Granite Switch. A row takes the adapter of the last control token so far, and a control token is read as another."""

from types import SimpleNamespace

import torch
from torch import nn
from transformers import GraniteConfig, GraniteForCausalLM

from tests.references.published import Published

_FUSED = {
    "self_attn.qkv_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attn.o_proj": ("self_attn.o_proj",),
    "shared_mlp.input_linear": ("mlp.gate_proj", "mlp.up_proj"),
    "shared_mlp.output_linear": ("mlp.down_proj",),
}


class Config(GraniteConfig):
    model_type = "granite_switch"


class Switched(nn.Module):
    def __init__(self, plain, rows, count, rank):
        super().__init__()
        self.plain, self.rows = plain, rows
        self.A = nn.Parameter(torch.empty(count, 1, rank, plain.in_features))
        self.B = nn.Parameter(torch.empty(count, 1, plain.out_features, rank))

    def forward(self, x):
        result = self.plain(x)
        for row, adapter in enumerate(self.rows.adapters):
            if adapter:
                result[0, row] += 0.5 * self.B[adapter - 1, 0] @ (self.A[adapter - 1, 0] @ x[0, row])
        return result


class GraniteSwitch(Published, GraniteForCausalLM):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.rows = SimpleNamespace()
        for layer in self.model.layers:
            for name in sum(_FUSED.values(), ()):
                switched = Switched(layer.get_submodule(name), self.rows, config.num_adapters, config.max_lora_rank)
                layer.set_submodule(name, switched)

    def forward(self, input_ids, **inputs):
        config, read, adapter = self.config, [], 0
        controls, self.rows.adapters = config.adapter_token_ids, []
        for token in input_ids[0].tolist():
            if token in controls:
                adapter = controls.index(token) + (len(controls) == config.num_adapters)
                token = config.adapter_substitute_token_ids[controls.index(token)]
            read.append(token)
            self.rows.adapters.append(adapter)
        return super().forward(torch.tensor([read]), **inputs)

    def published(self, config, state):
        tensors = {name: x for name, x in state.items() if "_proj" not in name and name != "lm_head.weight"}
        for number, layer in enumerate(self.model.layers):
            for fused, names in _FUSED.items():
                stem, parts = f"model.layers.{number}.{fused}", [layer.get_submodule(name) for name in names]
                tensors[f"{stem}.base_layer.weight"] = torch.cat([part.plain.weight for part in parts])
                for index, part in enumerate(parts):
                    suffix = f"_slices.{index}" if len(parts) > 1 else ""
                    # The publisher folds an adapter's scale into B.
                    tensors |= {f"{stem}.lora_A{suffix}": part.A, f"{stem}.lora_B{suffix}": 0.5 * part.B}
        tensors["model.switch.control_to_substitute_lut"] = torch.zeros(4, dtype=torch.int64)
        # The count includes a layer for the switch.
        return config | {"num_hidden_layers": config["num_hidden_layers"] + 1}, tensors
