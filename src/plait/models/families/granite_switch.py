"""Granite Switch: Granite with built-in LoRA adapters. The last control token so far chooses each row's."""

import re
from dataclasses import replace
from functools import partial
from types import MappingProxyType

import numpy as np

from plait.errors import FileError, UnsupportedError
from plait.graph.choices import Digits, Either, Marks
from plait.graph.columns import Affine, Columns, Gate
from plait.graph.experts import ExpertLinear, Route
from plait.graph.ops import Attend, Linear, Lookup, Node, Remember
from plait.graph.state import Paged
from plait.models.blocks.by_row import by_row, products
from plait.models.families import granite, llama
from plait.models.family import Family, Network, Parts
from plait.models.hf.shared import DECODER_NAMES
from plait.models.hf.source import Draft, Source
from plait.models.rows import concatenated, cut, reorder, transposed, unpacked
from plait.quant.tensor import Tensor

_COUNT, _RANK = "adapters.count", "adapters.lora_rank"
_CONTROLS, _SUBSTITUTES = "adapters.token_ids_activate", "adapters.token_ids_substitute"
_MAX_ADAPTERS, _MAX_RANK = 1023, 4096
# A control token outweighs one in the row before by e to this power.
_RECENCY = 16

# Module -> its matrix, and the products that have adapters of their own.
_MODULES = (
    ("self_attn.qkv_proj", "attn_qkv", ("attn_q", "attn_k", "attn_v")),
    ("self_attn.o_proj", "attn_output", ("attn_output",)),
    ("shared_mlp.input_linear", "ffn_gate_up", ("ffn_gate", "ffn_up")),
    ("shared_mlp.output_linear", "ffn_down", ("ffn_down",)),
)
_NAMES = MappingProxyType(
    {
        **{theirs: ours for theirs, ours in DECODER_NAMES.items() if not theirs.endswith("_proj")},
        **{
            f"layers.{{}}.{module}{base}": f"blk.{{}}.{matrix}"
            for module, matrix, _ in _MODULES
            for base in ("", ".base_layer")
        },
        **{
            f"layers.{{}}.{module}.lora_{half.upper()}{f'_slices.{i}' * (len(own) > 1)}": f"blk.{{}}.{name}.lora_{half}"
            for module, _, own in _MODULES
            for i, name in enumerate(own)
            for half in "ab"
        },
    }
)


def latest(groups: tuple[tuple[int, ...], ...]) -> Node:
    """A column for each group of tokens. The highest is that of the last such token so far; with none, all are 0.

    This is one small attention head, so its memory is paged and can be cut at any row. A control token's key is its
    position in binary, which every `kv_type` holds, and the query gives each digit its worth.
    """
    keys = Gate(Digits(), Marks((sum(groups, ()),)))
    values = Marks(groups + ((),) * (-len(groups) % keys.width))
    # A GPU rounds queries to F16, so they are kept within its range.
    worths = Tensor.of("worths", 2.0 ** np.minimum(np.arange(keys.width) - 14, 15))
    memory = Remember(keys, values, Paged(0, 1, keys.width, values.width, name="switch"))
    return Columns(Attend(Affine(keys * 0, bias=worths), memory, _RECENCY * 2.0**14, causal=True), 0, len(groups))


def _adapted(a: Tensor, b: Tensor, base: Linear, route: Route) -> Node:
    return base + ExpertLinear(ExpertLinear(base.x, a, route, blank=True), b, route, blank=True)


def _tokens(parts: Parts, key: str, vocabulary: int, *counts: int) -> list[int]:
    tokens = parts.settings.items(key, int)
    if len(tokens) not in counts or not all(0 <= token < vocabulary for token in tokens):
        parts.settings.malformed(key, f"a list of {counts[0]} tokens below {vocabulary}", tokens)
    return tokens


def build(parts: Parts) -> Network:
    settings, weights, network = parts.settings, parts.weights, granite.build(parts)
    # The gain is for llama.cpp's own way to find the control token, and the others are for its decision route.
    for key in settings.unread():
        if key == "adapters.router_gain" or key.startswith("decision."):
            settings.get(key)
    count, rank = settings.integer(_COUNT, high=_MAX_ADAPTERS), settings.integer(_RANK, high=_MAX_RANK)
    table = weights.matrix("token_embd.weight", None, parts.width)
    # One more token than adapters means that the first returns to the base model.
    controls = _tokens(parts, _CONTROLS, table.rows, count, count + 1)
    substitutes = _tokens(parts, _SUBSTITUTES, table.rows, len(controls))
    if len(set(controls)) < len(controls):
        settings.malformed(_CONTROLS, "a list of different tokens", controls)
    groups = ((), *((token,) for token in controls))

    changes = []
    for layer in range(parts.layers):
        for part, product in products(parts, layer).items():
            if f"{(name := f'blk.{layer}.{part}')}.lora_a" in weights:
                a = weights.stack(f"{name}.lora_a", count + 1, rank, product.weight.width)
                b = weights.stack(f"{name}.lora_b", count + 1, product.weight.rows, rank)
                changes.append((product.weight, partial(_adapted, a, b)))
    adapt = by_row(latest(groups[-count - 1 :]), changes)

    # A control token is read as its substitute. The table stays as it is, since the head may share it.
    marks = Marks(groups)
    rows = transposed(unpacked(concatenated("substitutes", [cut(table, token, 1) for token in substitutes])))
    substituted, is_control = Linear(Columns(marks, 1, len(controls)), rows), Route(marks, 1)

    def rewrite(node: Node) -> Node:
        looked_up = isinstance(node, Lookup) and node.table is table
        return Either(node, substituted, is_control) if looked_up else adapt(node)

    return replace(network, rewrite=rewrite)


def _with_base(halves: Tensor) -> Tensor:
    """GGUF's stacks start with zeros, for the rows that have no adapter."""
    if len(halves.shape) != 4 or halves.shape[1] != 1:
        raise FileError(f"tensor {halves.name} is {list(halves.shape)}, not a matrix for each adapter")
    count, _, *shape = halves.shape
    zeros = Tensor("zeros", halves.layout, tuple(shape), lambda lo, hi: np.zeros((hi - lo, halves.row_bytes), np.uint8))
    return replace(concatenated(halves.name, [zeros, halves]), shape=(count + 1, *shape))


def translate(draft: Draft) -> None:
    config, settings, tensors = draft.config, draft.settings, draft.tensors
    config.expect("num_local_experts", 0)
    config.expect("dual_stream", False)
    if "classifier" in config.items("adapter_kinds", str, []):
        raise UnsupportedError(f"{config.label}adapter_kinds, with a classifier, is not supported")
    granite.translate(draft)
    inner = config.integer("shared_intermediate_size", settings["feed_forward_length"])
    # `num_hidden_layers` may count the switch's own layers, which have no weights.
    blocks = sum(name.endswith(".attn_norm.weight") for name in tensors)
    settings.update(
        {
            "block_count": blocks,
            "feed_forward_length": inner,
            "rope.scaling.finetuned": config.choice("position_embedding_type", {"rope": True, "nope": False}, "nope"),
            _COUNT: config.integer("num_adapters"),
            _RANK: config.integer("max_lora_rank", 8),
            _CONTROLS: config.items("adapter_token_ids", int),
            _SUBSTITUTES: config.items("adapter_substitute_token_ids", int),
        }
    )
    for name, tensor in list(tensors.items()):
        if ".lora_" in name:
            tensors[name] = _with_base(tensor)
        elif ".ffn_gate_up." in name and tensor.shape[0] == 2 * inner:
            del tensors[name]
            for index, part in enumerate(("gate", "up")):
                draft.add(name.replace("gate_up", part), cut(tensor, index * inner, inner))


def arrange(draft: Draft) -> None:
    """As for Llama, in the fused matrix and in the adapters."""
    settings = draft.settings
    head = settings["attention.key_length"]
    turned = (settings["attention.head_count"] + settings["attention.head_count_kv"]) * head
    for name, tensor in draft.tensors.items():
        count = tensor.rows if len(tensor.shape) > 1 else tensor.width
        first = turned if ".attn_qkv." in name else count if re.search(r"\.attn_[qk]\.lora_b", name) else 0
        # A shape that does not fit is refused when the model is built.
        if 0 < first <= count and head % 2 == first % head == 0:
            order = np.arange(count)
            order[:first] = order[:first].reshape(-1, 2, head // 2).swapaxes(1, 2).ravel()
            draft.tensors[name] = reorder(tensor, order)


GRANITE_SWITCH = Family(
    "graniteswitch",
    build,
    (
        Source(
            "granite_switch",
            _NAMES,
            translate,
            {**llama.DEFAULTS, "position_embedding_type": "rope"},
            ignored=r"switch\..*|adapter_token_ids|control_to_substitute_lut|.*rotary_emb\.inv_freq",
            aliases={"projection_head_dim": "head_dim"},
        ),
    ),
    arrange=arrange,
    notes="[Built-in adapters](weights-by-row.md#granite-switch). Checked against a reference in the tests",
)
