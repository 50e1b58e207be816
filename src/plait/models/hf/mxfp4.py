"""MXFP4 weights as Hugging Face checkpoints store them, with the codes and the scales apart, in GGUF's blocks."""

import numpy as np
from numpy.typing import NDArray

from plait.errors import FileError
from plait.quant.layouts import MXFP4
from plait.quant.tensor import Tensor

CODE_BYTES = MXFP4.block // 2
_LOW_NIBBLES = np.uint64(0x0F0F_0F0F_0F0F_0F0F)


def _regrouped(codes: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """A checkpoint's byte i holds weights 2i and 2i + 1 of a block; GGUF's holds i and i + 16."""
    first, second = codes.view(np.uint64).T
    even = first & _LOW_NIBBLES | (second & _LOW_NIBBLES) << 4
    odd = first >> 4 & _LOW_NIBBLES | second & ~_LOW_NIBBLES
    pairs: NDArray[np.uint16] = even.view(np.uint8) | odd.view(np.uint8).astype(np.uint16) << 8
    return pairs.view(np.uint8).reshape(-1, CODE_BYTES)


def packed(name: str, codes: Tensor, scales: Tensor) -> Tensor:
    """`codes` is [..., blocks, 16] and `scales` is [..., blocks], both bytes. No weight changes."""
    if codes.shape != (*scales.shape, CODE_BYTES) or {codes.layout.name, scales.layout.name} != {"U8"}:
        found = " and ".join(f"{tensor.layout} {list(tensor.shape)}" for tensor in (codes, scales))
        raise FileError(f"the blocks and scales of tensor {name} are {found}, which is not MXFP4")
    blocks = scales.width

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        rows = np.empty(((stop - start) * blocks, MXFP4.block_bytes), np.uint8)
        rows[:, 0] = scales.read(start, stop).ravel()
        rows[:, 1:] = _regrouped(codes.read(start * blocks, stop * blocks))
        return rows.reshape(stop - start, blocks * MXFP4.block_bytes)

    return Tensor(name, MXFP4, (*scales.shape[:-1], blocks * MXFP4.block), read)
