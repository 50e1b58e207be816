"""Files differ in which matrices they store as one. This gives an adapter's pairs the names that its model has."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

import numpy as np

from plait.adapter import Floats, LowRank
from plait.errors import FileError
from plait.models.description import Description
from plait.models.families import FAMILIES
from plait.models.rows import unpacked
from plait.quant.tensor import Tensor

TABLE, HEAD = "token_embd.weight", "output.weight"
_FUSED = MappingProxyType(
    {f"ffn_gate_up{kind}": (f"ffn_gate{kind}", f"ffn_up{kind}") for kind in ("", "_exps", "_shexp")}
    | {"attn_qkv": ("attn_q", "attn_k", "attn_v"), "qk_proj": ("q_proj", "k_proj")}
    | {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
    | {f"hc_{kind}_down_inject": (f"hc_{kind}_down", f"hc_{kind}_inject") for kind in ("attn", "ffn")}
)


def values(tensor: Tensor) -> Floats:
    """Dequantized, and without a first axis of one: a converter's way to say that all experts share the rest."""
    found = (unpacked(tensor) if tensor.layout.block > 1 else tensor).floats()
    return found[0] if found.ndim == 3 and len(found) == 1 else found


def paired(name: str, halves: Mapping[str, Tensor], labels: tuple[str, str]) -> tuple[Floats, Floats]:
    """A and B, which a file knows by `labels`."""
    if missing := [label for label in labels if label not in halves]:
        raise FileError(f"{name} has {next(iter(halves))} but no {missing[0]}")
    a, b = (values(halves[label]) for label in labels)
    if not (2 <= a.ndim <= 3 and 2 <= b.ndim <= 3):
        raise FileError(f"the halves of {name} are {list(a.shape)} and {list(b.shape)}, which are not matrices")
    return a, b


def check_origin(kind: str, model: Description) -> None:
    """Refuse an adapter that names another architecture, in GGUF's words or transformers'. An unknown one passes."""
    spellings = {
        name: {name, *(source.model_type.removesuffix("_text") for source in family.sources)}
        for name, family in {**FAMILIES, model.architecture: FAMILIES[model.architecture]}.items()
    }
    kind = kind.removesuffix("_text")
    if kind not in spellings[model.architecture] and any(kind in names for names in spellings.values()):
        raise FileError(f"the adapter is for a {kind} model, and this one is {model.architecture}")


def fitted(pairs: Mapping[str, LowRank], model: Description) -> dict[str, LowRank]:
    """A name or a shape that fits nothing is left alone, to be refused by `check_adapter`."""
    found: dict[str, LowRank] = {}
    for name, pair in pairs.items():
        for target, part in [(name, pair)] if name in model.tensors else _regrouped(name, pair, model):
            if found.setdefault(target, part) is not part:
                raise FileError(f"{target} is adapted twice, under different names")
    return found


def _regrouped(name: str, pair: LowRank, model: Description) -> Iterator[tuple[str, LowRank]]:
    block, _, kind = name.removesuffix(".weight").rpartition(".")
    rows = pair.b.shape[-2]

    def stored(part: str) -> Tensor | None:
        return model.tensors.get(f"{block}.{part}.weight")

    def parted(parts: Sequence[str], pieces: Sequence[Floats]) -> Iterator[tuple[str, LowRank]]:
        return ((f"{block}.{part}.weight", replace(pair, b=b)) for part, b in zip(parts, pieces, strict=True))

    fused = next((whole for whole, parts in _FUSED.items() if kind in parts), "")
    if kind.endswith("_shexp") and not stored("ffn_gate_inp"):
        # A shared expert with no routed ones beside it is stored as the plain FFN.
        yield from fitted({name.replace("_shexp", ""): pair}, model).items()
    elif kind == "ssm_g_a" and stored("attn_kv_a_mqa"):
        # Ling's two kinds of layer give their gates one name.
        yield f"{block}.attn_gate.weight", pair
    elif kind in _FUSED and all(apart := [stored(part) for part in _FUSED[kind]]):
        ends = np.cumsum([tensor.shape[-2] for tensor in apart[:-1] if tensor])
        yield from parted(_FUSED[kind], np.split(pair.b, ends, axis=-2))
    elif whole := stored(fused):
        # The parts after the first are of one size.
        place = _FUSED[fused].index(kind)
        first = place and whole.shape[-2] - (len(_FUSED[fused]) - place) * rows
        yield f"{block}.{fused}.weight[{first}:{first + rows}]", pair
    elif kind == "attn_kv_b" and (keys := stored("attn_k_b")) and pair.b.ndim == 2 and rows % keys.shape[0] == 0:
        # Each head has a matrix of its own, and its keys' is transposed.
        heads = pair.b.reshape(keys.shape[0], -1, pair.rank)
        yield f"{block}.attn_k_b.weight", LowRank(heads[:, : keys.width].swapaxes(1, 2), pair.a.T, pair.gain)
        yield f"{block}.attn_v_b.weight", LowRank(pair.a, heads[:, keys.width :], pair.gain)
    elif kind == "ssm_in" and (mixed := stored("attn_qkv")) and (gate := stored("attn_gate")):
        if pair.b.shape[:-1] != (mixed.rows + gate.rows,):
            raise FileError(f"{name} has {rows} outputs in the adapter, and {mixed.rows + gate.rows} in the model")
        # Each key head has its queries, keys, values and gates side by side.
        count, width = int(model.metadata[f"{model.architecture}.ssm.group_count"]), (mixed.rows - gate.rows) // 2
        shares = np.split(pair.b.reshape(count, -1, pair.rank), np.cumsum([width, width, gate.rows]) // count, axis=1)
        *first_three, gates = (share.reshape(-1, pair.rank) for share in shares)
        yield from parted(("attn_qkv", "attn_gate"), (np.concatenate(first_three), gates))
    else:
        yield name, pair
