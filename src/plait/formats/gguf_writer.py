"""Writes a GGUF file, a few megabytes at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from plait.formats.files import atomic_path
from plait.formats.gguf_types import SCALARS
from plait.quant.tensor import Tensor

_CHUNK_WEIGHTS = 1 << 20


def _value_type(dtype: np.dtype[Any]) -> gguf.GGUFValueType:
    return next(gguf.GGUFValueType(kind) for kind, code in SCALARS.items() if np.dtype(code) == dtype)


def _add(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    """llama.cpp checks types, and wants 32 bits unsigned for nearly every whole number."""
    if isinstance(value, list | np.ndarray):
        # The package cannot write an empty array, and no reader tells one from an absent key.
        if len(value):
            item_type = _value_type(value.dtype) if isinstance(value, np.ndarray) else None
            items = value.tolist() if isinstance(value, np.ndarray) else value
            writer.add_key_value(key, items, gguf.GGUFValueType.ARRAY, item_type)
    elif isinstance(value, np.generic):
        writer.add_key_value(key, value.item(), _value_type(value.dtype))
    elif type(value) is int:
        fitting = (kind for kind in ("<I", "<i", "<Q", "<q") if np.iinfo(kind).min <= value <= np.iinfo(kind).max)
        writer.add_key_value(key, value, _value_type(np.dtype(next(fitting))))
    else:
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def _chunks(tensors: Iterable[Tensor], pool: ThreadPoolExecutor, ahead: int) -> Iterator[NDArray[np.uint8]]:
    """Every tensor's rows in order. A read may quantize, so the pool works on a few more than have been asked for."""
    pending: deque[Future[NDArray[np.uint8]]] = deque()
    for tensor in tensors:
        step = max(1, _CHUNK_WEIGHTS // tensor.width)
        for start in range(0, tensor.rows, step):
            pending.append(pool.submit(tensor.read, start, min(start + step, tensor.rows)))
            if len(pending) > ahead:
                yield pending.popleft().result()
    yield from (future.result() for future in pending)


def write_gguf(
    path: Path,
    metadata: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    progress: Callable[[int, int], None] | None = None,
    threads: int = 1,
) -> None:
    """Replace `path` with a whole file, or leave it as it was. `progress` gets the bytes done and in all."""
    writer = gguf.GGUFWriter(None, metadata["general.architecture"])
    for key, value in metadata.items():
        # The writer sets the first two itself, and the result is a single file.
        if key not in ("general.architecture", "general.alignment") and not key.startswith("split."):
            _add(writer, key, value)
    for name, tensor in tensors.items():
        kind = gguf.GGMLQuantizationType(tensor.layout.ggml_type)
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), tensor.nbytes, kind)

    done, total = 0, sum(tensor.nbytes for tensor in tensors.values())
    with atomic_path(path) as partial:
        try:
            writer.write_header_to_file(partial)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()
        # The package wants each tensor whole in memory, so the data is appended here.
        with partial.open("ab") as file, ThreadPoolExecutor(threads) as pool:
            chunks = _chunks(tensors.values(), pool, 2 * threads)
            writer.write_padding(file, file.tell())
            for tensor in tensors.values():
                end = done + tensor.nbytes
                while done < end:
                    done += file.write(next(chunks).data)
                    if progress:
                        progress(done, total)
                writer.write_padding(file, tensor.nbytes)
