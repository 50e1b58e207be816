"""Adapters on disk: as peft saves them, and as llama.cpp's tools do."""

import copy
import warnings

import gguf
import numpy as np


def save_peft(tiny, folder, seed=0, **config):
    """Returns peft's model. It starts B at zero, so here both halves are made random."""
    import peft
    import torch

    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 3, "target_modules": "all-linear"} | config)
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(copy.deepcopy(tiny.model), config).eval().requires_grad_(False)
        for name, weight in model.named_parameters():
            if "lora_" in name:
                weight.copy_(torch.randn(weight.shape) * 0.5 * weight.shape[-1] ** -0.5)
        model.save_pretrained(folder)
    return model


def write(path, architecture, metadata, tensors):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        if isinstance(value, list):
            writer.add_key_value(key, value, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT32)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        writer.add_tensor(name, values, raw_dtype=gguf.GGMLQuantizationType.Q8_0 if values.dtype == np.uint8 else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def lora_tensors(description, seed=0, rank=4, only=("attn_q.", "attn_v.", "ffn_down.")):
    """Random halves for the matrices with one of `only` in their names."""
    rng, tensors = np.random.default_rng(seed), {}
    for name, tensor in description.tensors.items():
        if len(tensor.shape) > 1 and any(part in name for part in only):
            *experts, outputs, inputs = tensor.shape
            a = rng.standard_normal((*experts, rank, inputs), np.float32) * inputs**-0.5
            b = rng.standard_normal((*experts, outputs, rank), np.float32) * 0.3
            a, b = (b, a.T.copy()) if name == "token_embd.weight" else (a, b)
            tensors |= {f"{name}.lora_a": a, f"{name}.lora_b": b}
    return tensors


def write_lora(path, tensors, architecture="llama", alpha=6.0, invocation=None):
    metadata = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": alpha}
    activated = {"adapter.alora.invocation_tokens": invocation} if invocation else {}
    return write(path, architecture, metadata | activated, tensors)


def write_control_vector(path, directions, hint="llama"):
    tensors = {f"direction.{layer}": np.float32(row) for layer, row in directions.items()}
    return write(path, "controlvector", {"controlvector.model_hint": hint}, tensors)
