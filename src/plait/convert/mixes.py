"""Which type each matrix gets. A name such as Q4_K_M stands for the same mix, and so the same size, as in llama.cpp."""

import re
from collections.abc import Callable, Collection, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from plait.errors import InputError
from plait.models.families import FAMILIES
from plait.quant import layouts
from plait.quant.layouts import (
    FLOATS,
    IQ4_NL,
    IQ4_XS,
    Q2_K,
    Q3_K,
    Q4_0,
    Q4_1,
    Q4_K,
    Q5_0,
    Q5_1,
    Q5_K,
    Q6_K,
    Q8_0,
    Layout,
)

TABLES = ("token_embd.weight", "per_layer_token_embd.weight")
HEAD = "output.weight"
# The matrices that make attention's values.
_VALUES = ("attn_v.weight", "attn_qkv.weight", "attn_qkv_gate.weight", "attn_kv_b.weight")
# In any family: built-in adapters, and small matrices that steer every layer.
_UNQUANTIZED = (".lora_", "altup", "laurel", "per_layer_model_proj")
# For rows that are no whole number of 256-weight blocks.
_FALLBACKS: Mapping[Layout, Layout] = MappingProxyType(
    {Q2_K: Q4_0, Q3_K: Q4_0, Q4_K: Q5_0, Q5_K: Q5_1, Q6_K: Q8_0, IQ4_XS: IQ4_NL}
)


def _layer(name: str) -> int:
    return int(found[1]) if (found := re.match(r"blk\.(\d+)\.", name)) else 0


class Shape(NamedTuple):
    """What the mixes ask about a model."""

    layers: int = 1
    value_layers: tuple[int, ...] = ()
    grouping: int = 1  # query heads to a head of keys and values
    experts: int = 0
    tied: bool = True
    unquantized: tuple[str, ...] = ()  # these two are its family's
    eight_bits: tuple[str, ...] = ()

    @staticmethod
    def of(metadata: Mapping[str, Any], names: Collection[str]) -> "Shape":
        def first(key: str, default: int) -> int:
            """A setting may have a value for each layer."""
            return int(np.ravel(metadata.get(f"{metadata['general.architecture']}.{key}", default))[0])

        heads = first("attention.head_count", 1)
        shared = first("attention.head_count_kv", heads)
        values = tuple(sorted(_layer(name) for name in names if name.endswith(_VALUES)))
        grouping = heads // shared if shared else 0
        family = FAMILIES.get(metadata["general.architecture"])  # a drafter has none
        spared = (family.unquantized, family.eight_bits) if family else ((), ())
        return Shape(first("block_count", 1), values, grouping, first("expert_count", 0), HEAD not in names, *spared)


class Place(NamedTuple):
    """A matrix is number `rank` of `total` of its kind. `guided` says that there is an importance matrix."""

    rank: int
    total: int
    grouped: bool
    guided: bool

    def in_first(self, share: int) -> bool:
        return self.rank < self.total // share

    @property
    def favoured(self) -> bool:
        """The first and last eighths, and every third between."""
        return self.in_first(8) or self.rank >= 7 * self.total // 8 or (self.rank - self.total // 8) % 3 == 2


# A wider type for a matrix, or None for the mix's own.
Rule = Callable[[Place], Layout | None]


class Mix(NamedTuple):
    name: str
    number: int  # in `general.file_type`
    base: Layout
    values: Rule = lambda _: None
    down: Rule = lambda _: None
    attention_output: Layout | None = None

    @property
    def is_uniform(self) -> bool:
        """Whether every matrix gets the one type, by plain rounding."""
        return self.base in (*FLOATS, Q8_0)

    @property
    def for_encoders(self) -> str:
        """A vision encoder is small, and suffers more from few bits than the text model does."""
        return self.name if self.is_uniform else Q8_0.name

    def layout(self, name: str, width: int, shape: Shape, guided: bool = False) -> Layout | None:
        """None if the rows are no whole number of any block, and for the matrices that are never quantized."""
        if self.base not in FLOATS and any(part in name for part in (*_UNQUANTIZED, *shape.unquantized)):
            return None
        wanted = self.base if self.is_uniform else self._wider(name, shape, guided) or self.base
        return next((kind for kind in (wanted, _FALLBACKS.get(wanted)) if kind and width % kind.block == 0), None)

    def _wider(self, name: str, shape: Shape, guided: bool) -> Layout | None:
        if any(part in name for part in shape.eight_bits):
            return Q8_0
        if name == HEAD or (shape.tied and name in TABLES):
            return Q6_K
        place = Place(_layer(name), shape.layers, shape.grouping >= 4, guided)
        # Attention is a small part of a Mixtral, and its values are a small part of a 70B model.
        if shape.experts == 8 and name.endswith((*_VALUES, "attn_k.weight")):
            return Q8_0
        if name.endswith(_VALUES):
            rank = sum(layer < place.rank for layer in shape.value_layers)
            wanted = self.values(place._replace(rank=rank, total=len(shape.value_layers))) or self.base
            return Q5_K if (shape.layers, shape.grouping) == (80, 8) and wanted in (Q3_K, Q4_K) else wanted
        if name.endswith("attn_output.weight"):
            if shape.experts == 8:
                narrow = self.base in (Q2_K, Q3_K, Q4_K, IQ4_NL, IQ4_XS) and self.name not in ("Q2_K_S", "Q3_K_L")
                return Q5_K if narrow else None
            return self.attention_output
        return self.down(place) if "ffn_down" in name else None


def _when(layout: Layout, test: Callable[[Place], bool], otherwise: Layout | None = None) -> Rule:
    return lambda place: layout if test(place) else otherwise


_FAVOURED = _when(Q6_K, lambda at: at.favoured)
_UNEVEN = (_when(Q5_K, lambda at: at.grouped), _when(Q5_K, lambda at: at.in_first(8) and not at.guided))
MIXES = (
    Mix("F32", 0, layouts.F32),
    Mix("F16", 1, layouts.F16),
    Mix("BF16", 32, layouts.BF16),
    Mix("Q8_0", 7, Q8_0),
    Mix("Q4_0", 2, Q4_0, down=_when(Q4_1, lambda at: at.guided and at.in_first(8))),
    Mix("Q4_1", 3, Q4_1),
    Mix("Q5_0", 8, Q5_0, down=_when(Q5_1, lambda at: at.guided and at.in_first(8))),
    Mix("Q5_1", 9, Q5_1),
    Mix("Q2_K_S", 21, Q2_K, _when(Q4_K, lambda at: at.grouped), _when(Q4_K, lambda at: at.in_first(8))),
    Mix("Q2_K", 10, Q2_K, _when(Q4_K, lambda at: at.grouped, Q3_K), lambda _: Q3_K, Q3_K),
    Mix("Q3_K_S", 11, Q3_K),
    Mix(
        "Q3_K_M",
        12,
        Q3_K,
        _when(Q5_K, lambda at: at.rank < 2, Q4_K),
        _when(Q5_K, lambda at: at.in_first(16), Q4_K),
        Q4_K,
    ),
    Mix("Q3_K_L", 13, Q3_K, lambda _: Q5_K, lambda _: Q5_K, Q5_K),
    Mix("Q4_K_S", 14, Q4_K, _when(Q5_K, lambda at: at.rank < 4), _when(Q5_K, lambda at: at.in_first(8))),
    Mix("Q4_K_M", 15, Q4_K, _FAVOURED, _FAVOURED),
    Mix("Q5_K_S", 16, Q5_K),
    Mix("Q5_K_M", 17, Q5_K, _FAVOURED, _FAVOURED),
    Mix("Q6_K", 18, Q6_K),
    Mix("IQ4_NL", 25, IQ4_NL, *_UNEVEN),
    Mix("IQ4_XS", 30, IQ4_XS, *_UNEVEN),
)


def mix_named(name: str) -> Mix:
    """Q3_K, Q4_K and Q5_K are short for their _M mixes."""
    typed = str(name).strip().upper()
    for mix in MIXES:
        if mix.name in (typed, f"{typed}_M"):
            return mix
    raise InputError(f"the weight type must be one of {', '.join(mix.name for mix in MIXES)}, not {name!r}")
