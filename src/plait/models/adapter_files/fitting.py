"""Files differ in which matrices they store as one. This gives an adapter's pairs the names that its model has."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from plait.adapter import Floats, LowRank
from plait.errors import FileError
from plait.models.description import Description
from plait.models.families import FAMILIES
from plait.models.rows import unpacked
from plait.quant.tensor import Tensor

TABLE, HEAD = "token_embd.weight", "output.weight"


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
        for name, family in FAMILIES.items()
    }
    kind = kind.removesuffix("_text")
    if kind not in spellings[model.architecture] and any(kind in names for names in spellings.values()):
        raise FileError(f"the adapter is for a {kind} model, and this one is {model.architecture}")


def fitted(pairs: Mapping[str, LowRank], model: Description) -> dict[str, LowRank]:
    """A name or a shape that fits nothing is left alone, to be refused by `check_adapter`."""
    found: dict[str, LowRank] = {}
    for name, pair in pairs.items():
        for target, part in [(name, pair)] if name in model.tensors else _regrouped(name, pair, model.tensors):
            if found.setdefault(target, part) is not part:
                raise FileError(f"{target} is adapted twice, under different names")
    return found


def _regrouped(name: str, pair: LowRank, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, LowRank]]:
    block, _, kind = name.removesuffix(".weight").rpartition(".")
    rows = pair.b.shape[-2]

    def named(part: str) -> str:
        return f"{block}.{part}.weight"

    def span(first: int, stop: int) -> LowRank:
        return replace(pair, b=pair.b[..., first:stop, :])

    if kind == "ffn_gate_up_exps" and named("ffn_gate_exps") in tensors:
        yield named("ffn_gate_exps"), span(0, rows // 2)
        yield named("ffn_up_exps"), span(rows // 2, rows)
    elif kind in ("ffn_gate_exps", "ffn_up_exps") and (both := tensors.get(named("ffn_gate_up_exps"))):
        half = both.shape[1] // 2
        first = 0 if kind == "ffn_gate_exps" else half
        yield f"{named('ffn_gate_up_exps')}[{first}:{first + half}]", pair
    elif kind == "attn_kv_b" and (keys := tensors.get(named("attn_k_b"))) and rows % keys.shape[0] == 0:
        # Each head has a matrix of its own, and its keys' is transposed.
        heads = pair.b.reshape(keys.shape[0], -1, pair.rank)
        yield named("attn_k_b"), LowRank(heads[:, : keys.width].swapaxes(1, 2), pair.a.T, pair.gain)
        yield named("attn_v_b"), LowRank(pair.a, heads[:, keys.width :], pair.gain)
    else:
        yield name, pair
