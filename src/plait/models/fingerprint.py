"""Tells one model from another. Saved sequences carry the result, so it must never change; see docs/batches.md."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from plait.formats.checkpoint import Checkpoint
from plait.quant.tensor import Tensor


def fingerprint(source: Checkpoint, overrides: Mapping[str, Any], recoded: Mapping[str, str]) -> str:
    """Reads every weight. It takes the files as they are, so that no change in how plait translates them can show."""
    from concurrent.futures import ThreadPoolExecutor

    settings = dict(source.metadata)
    if source.kind == "gguf":
        prefix = f"{settings['general.architecture']}."
        settings = {key: value for key, value in settings.items() if key.startswith(prefix)}
    with ThreadPoolExecutor() as pool:
        tensors = dict(zip(source.tensors, pool.map(_summary, source.tensors.values()), strict=True))
    whole = {"overrides": dict(overrides), "recoded": dict(recoded), "settings": settings, "tensors": tensors}
    text = json.dumps(whole, sort_keys=True, separators=(",", ":"), default=lambda array: array.tolist())
    return hashlib.sha256(text.encode()).hexdigest()


def _summary(tensor: Tensor) -> tuple[str, tuple[int, ...], str]:
    digest = hashlib.sha256()
    for rows in tensor.pieces():
        digest.update(rows.data)
    return tensor.layout.name, tensor.shape, digest.hexdigest()
