"""Tensors so large that a checkpoint stores them in parts."""

import re
from collections import defaultdict
from collections.abc import Mapping

from plait.errors import FileError
from plait.models.rows import beside, concatenated
from plait.quant.tensor import Tensor

_SHARD = re.compile(r"(.*)\.(?:shard|slice)_([0-9]{1,9})\.weight")
# GPUs share an expert by its inner width, which is this matrix's columns.
_BY_COLUMNS = ".w2.weight"


def joined(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The rows of X.shard_0.weight, X.shard_1.weight and so on become X.weight, and so do GPUs' slices."""
    tensors, shards = dict(stored), defaultdict[str, dict[int, Tensor]](dict)
    for found in filter(None, map(_SHARD.fullmatch, stored)):
        shards[f"{found[1]}.weight"][int(found[2])] = tensors.pop(found[0])
    for name, parts in shards.items():
        if missing := set(range(len(parts))) - set(parts):
            raise FileError(f"shard {min(missing)} of tensor {name} is missing")
        if name in tensors:
            raise FileError(f"tensor {name} is stored twice, whole and in shards")
        members = [parts[number] for number in sorted(parts)]
        tensors[name] = beside(*members) if name.endswith(_BY_COLUMNS) else concatenated(name, members)
    return tensors
