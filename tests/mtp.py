"""MTP heads for the tiny models: random ones, under the names that publishers give them, and one that is right."""

import copy
import json
import re
import shutil
from functools import partial

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer, MtpModel

from plait.formats import open_checkpoint
from plait.formats.gguf_writer import write_gguf
from plait.models import describe
from plait.models.mtp import own_mtp
from plait.quant.tensor import Tensor
from tests.models.running import batch
from tests.tiny import HIDDEN_BEFORE_NORM, LAYERS, VOCAB, WIDTH

FAMILIES = ["deepseek-v3", "glm4moe", "qwen3next", "qwen35", "qwen35moe-text", "nemotron-h-moe"]
# The kinds of attention and FFN in these families' heads.
_KINDS = {
    **dict.fromkeys(("deepseek-v32", "glm-dsa"), ("indexed_attention", "sparse")),
    "hy-v3": ("full_attention", "sparse"),
    # transformers would not rotate in a block that has no window.
    "cohere2moe": ("sliding_attention", "sparse"),
    "mimo2": ("sliding_attention", "dense"),
    "step35": ("sliding_attention", "dense"),
}
FAMILIES += _KINDS
_QWEN = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "post_norm": "norm"}


class _TwoLayers(torch.nn.Module):
    """Nemotron's head, which transformers lacks: attention, then experts."""

    def __init__(self, layers):
        super().__init__()
        self.pair = torch.nn.ModuleList(copy.deepcopy([layers[0], layers[2]]))

    def forward(self, x, attention_mask, **_):
        return self.pair[1](self.pair[0](x, attention_mask=attention_mask))


def _reference(name, model, count):
    main = copy.deepcopy(model)
    config, decoder = main.config.get_text_config(), main.get_decoder()
    config.num_mtp_layers = count
    if name.startswith(("qwen", "nemotron")):
        config.mtp_layer_types = ["full_attention"] * count
    if name in _KINDS:
        config.mtp_layer_types, config.mtp_mlp_layer_types = ([kind] * count for kind in _KINDS[name])
    if name == "cohere2moe":
        config.sliding_window = config.max_position_embeddings
    if name == "step35":
        heads = {"num_attention_heads": config.num_sliding_attention_heads}
        config.mtp_per_layer_config, config.swiglu_limits_shared = dict.fromkeys(range(count), heads), None
    if name.startswith("qwen"):
        # MtpModel takes its classes from the last layer, which must have attention.
        decoder.layers = decoder.layers[:2]
    head = MtpModel(main, count)
    if name.startswith("nemotron"):
        head.layers[0].mtp_block = _TwoLayers(decoder.layers)
    if name == "glm-dsa":
        # Its layers also return their choices, which MtpLayer does not expect.
        head.layers[0].mtp_block.register_forward_hook(lambda _, __, results: results[0])
    if name == "cohere2moe":
        # MtpLayer asks for an RMS norm's epsilon.
        for norm in (module for label, module in head.layers.named_modules() if label.endswith("norm")):
            norm.variance_epsilon = config.layer_norm_eps
    assert isinstance(head.layers[0], MtpLayer)
    generator = torch.Generator().manual_seed(0)
    for label, weight in head.layers.state_dict().items():
        noise = torch.randn(weight.shape, generator=generator)
        weight.copy_(
            0.3 * noise + (not label.endswith("bias")) if weight.ndim == 1 else noise * weight.shape[-1] ** -0.5
        )
    return head.eval().requires_grad_(False)


def _published(name, label):
    number, module, rest = label.split(".", 2)
    if name.startswith("qwen"):
        return f"mtp.layers.{number}.{rest}" if module == "mtp_block" else f"mtp.{_QWEN[module]}.{rest}"
    if name.startswith("nemotron"):
        own = {"mtp_block": rest.removeprefix("pair."), "post_norm": f"1.final_layernorm.{rest}"}
        return "mtp.layers." + own.get(module, f"0.{module}.{rest}")
    if name == "mimo2":
        own = {"mtp_block": rest.replace("post_attention", "pre_mlp"), "post_norm": f"final_layernorm.{rest}"}
        return f"model.mtp.layers.{number}." + own.get(module, f"{module}.{rest}")
    last = {"hy-v3": "final_layernorm", "step35": "transformer.shared_head.norm"}.get(name, "shared_head.norm")
    own = {"mtp_block": rest, "post_norm": f"{last}.{rest}"}
    return f"model.layers.{LAYERS + int(number)}." + own.get(module, f"{module}.{rest}")


class Headed:
    """A tiny model's folder with a random head of `count` blocks, and that head in transformers."""

    def __init__(self, name, plain, folder, count=1):
        self.plain, self.folder, self.model = plain, folder, plain.model
        self.reference = _reference(name, plain.model, count)
        # Where hidden states are taken before the last norm, so are the head's.
        self.early = name in HIDDEN_BEFORE_NORM
        shutil.copytree(plain.folder, folder, dirs_exist_ok=True)
        self.tensors = {_published(name, label): x for label, x in self.reference.layers.state_dict().items()}
        save_file(load_file(folder / "model.safetensors") | self.tensors, folder / "model.safetensors")
        if not name.startswith("qwen"):
            config = json.loads((folder / "config.json").read_text())
            text = config.get("text_config", config)
            text["num_nextn_predict_layers"] = count
            if name == "step35":
                text["layer_types"] += ["sliding_attention"] * count
            (folder / "config.json").write_text(json.dumps(config))
        self.description = with_own_head(open_checkpoint(folder))

    def drafts(self, rows, known, positions=None):
        """The logits after each of `rows` from number `known` on, where the trunk has read only those before."""
        rows, head = torch.tensor(rows)[None], self.reference
        positions = torch.arange(rows.shape[1])[None] if positions is None else torch.tensor(positions.T[:, None])
        inputs = {"inputs_embeds": rows[:, :known], "position_ids": positions[..., :known]}
        decoder, logits = self.model.get_decoder(), []
        states = self._state(decoder.layers[-1], partial(decoder, **inputs))[0]
        for draft in range(rows.shape[1] - known):
            block = min(draft, len(head.layers) - 1)
            seen = slice(block + 1, known + draft + 1)
            run = partial(head.forward_layer, block, states, positions[..., seen], None, inputs_embeds=rows[:, seen])
            found, normed = self._state(head.layers[block].mtp_block, run)
            logits.append(head.shared_head(normed[0, -1]).numpy() * getattr(self.model, "logit_scale", 1))
            states = found if block + 1 < len(head.layers) else torch.cat([states, found[:, -1:]], dim=1)
        return np.array(logits)

    def _state(self, last_layer, run):
        """The state that is passed on, and the normed one."""
        before = []
        with last_layer.register_forward_hook(lambda _, __, rows: before.append(rows)):
            normed = run()
        normed = getattr(normed, "last_hidden_state", normed)
        return before[0] if self.early else normed, normed


def drafted(context, guesses, seq=0):
    """The head's logits after each token, where it has only its own states for them."""
    with context.ahead() as ahead:
        return np.vstack([ahead.decode(batch({"tokens": [t], "seq": seq}), n).logits for n, t in enumerate(guesses)])


def with_own_head(checkpoint):
    description = describe(checkpoint)
    return description.with_head(own_mtp(description))


def write_counter(source, path, step=1):
    """A GGUF model that counts upwards, with a head that does the same from hidden states alone if `step` is 1.

    A token is a point on 64 circles, so that counting is a rotation. Blocks add nothing.
    """
    file, angles = open_checkpoint(source), 2 * np.pi * np.arange(1, WIDTH // 2 + 1) / VOCAB
    turns = np.arange(VOCAB)[:, None] * angles
    table = np.hstack([np.cos(turns), np.sin(turns)])
    cos, sin = np.diag(np.cos(step * angles)), np.diag(np.sin(step * angles))
    made = {
        r"token_embd\.": lambda shape: table,
        r"^output\.": lambda shape: np.roll(table, 1, axis=0),
        r"eh_proj": lambda shape: np.hstack([np.zeros((WIDTH, WIDTH)), np.block([[cos, -sin], [sin, cos]])]),
        r"output_norm|nextn\..*norm": np.ones,
        r"attn_output|ffn_down|ssm_out": np.zeros,
    }
    tensors = dict(file.tensors)
    for name, tensor in tensors.items():
        if make := next((make for pattern, make in made.items() if re.search(pattern, name)), None):
            tensors[name] = Tensor.of(name, make(tensor.shape))
    write_gguf(path, file.metadata, tensors)
    return path
