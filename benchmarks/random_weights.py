"""Random quantized weights of any size, made as fast as they can be copied."""

import math
import zlib
from functools import cache
from typing import NamedTuple

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from plait.quant.layouts import FLOATS, Q4_K, Q6_K, Blocks, Layout
from plait.quant.tensor import Tensor

# Every matrix is a stretch of one cycle of random blocks. Its length is prime, so that many rows in a row all differ.
CYCLE = 131071
DEVIATION = 0.015


def _set_scale(blocks: np.ndarray, layout: Blocks, scale: float) -> None:
    if layout.exponent:
        blocks[:, layout.d] = 128 + round(math.log2(scale))
    elif layout.d is None:
        blocks[:, : len(layout.scales)] = max(56 + round(8 * math.log2(scale)), 1)
    elif isinstance(layout.d, int):
        blocks[:, layout.d : layout.d + 2] = np.float16([scale]).view(np.uint8)
    else:
        for index, (byte, _, _) in enumerate(layout.d):
            blocks[:, byte] = blocks[:, byte] & 0xF | (int(np.float16(scale).view(np.uint16)) >> 4 * index & 0xF) << 4
    if layout.m is not None:
        middle = (2**layout.code_bits - 1) / 2
        blocks[:, layout.m : layout.m + 2] = np.float16([-layout.min_sign * middle * scale]).view(np.uint8)


@cache
def cycle(layout: Layout, deviation: float = DEVIATION) -> np.ndarray:
    """Random blocks whose weights have a mean near 0 and about this deviation."""
    if layout in FLOATS:
        values = np.random.default_rng(0).normal(0, deviation, (CYCLE, 1)).astype(np.float32)
        return gguf.quants.quantize(values, layout.ggml_type).view(np.uint8)
    blocks = np.random.default_rng(0).integers(0, 256, (CYCLE, layout.block_bytes), np.uint8)
    _set_scale(blocks, layout, 1)
    _set_scale(blocks, layout, deviation / gguf.quants.dequantize(blocks[:1024], layout.ggml_type).std())
    return blocks


def matrix(name: str, layout: Layout, *shape: int, deviation: float = DEVIATION) -> Tensor:
    first, per_row = zlib.crc32(name.encode()), shape[-1] // layout.block

    def read(start: int, stop: int) -> np.ndarray:
        picked = (first + np.arange(start * per_row, stop * per_row)) % CYCLE
        return cycle(layout, deviation).take(picked, axis=0).reshape(stop - start, -1)

    return Tensor(name, layout, shape, read)


def finer(layer: int, layers: int) -> bool:
    """Whether llama.cpp's Q4_K_M gives more bits to a layer's values and down projection."""
    return layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2


def metadata_for(architecture: str, settings: dict, vocab: int) -> dict:
    """`settings` under their prefix, and a vocabulary of made-up tokens."""
    vocabulary = {
        "model": "gpt2",
        "pre": "llama-bpe",
        "tokens": [*sorted(ByteLevel.alphabet()), *(f"t{number}" for number in range(vocab - 256))],
        "merges": ["t 0"],
    }
    return {
        "general.architecture": architecture,
        **{f"{architecture}.{key}": value for key, value in settings.items()},
        **{f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()},
    }


class Llama(NamedTuple):
    layers: int
    width: int
    inner: int
    heads: int
    key_heads: int
    vocab: int
    rope_base: float = 500000.0
    eps: float = 1e-5

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """A layer's, as rows and columns."""
        square, keys = (self.width, self.width), (self.width // self.heads * self.key_heads, self.width)
        attention = {"attn_q": square, "attn_k": keys, "attn_v": keys, "attn_output": square}
        wide = (self.inner, self.width)
        return attention | {"ffn_gate": wide, "ffn_up": wide, "ffn_down": wide[::-1]}

    def contents(self, layout: Layout | None = None) -> tuple[dict, dict[str, Tensor]]:
        """A GGUF file's metadata and tensors: all of one type, or else mixed as in Q4_K_M."""
        usual, fine, layers = layout or Q4_K, layout or Q6_K, range(self.layers)
        norms = ["output_norm", *(f"blk.{i}.{part}_norm" for i in layers for part in ("attn", "ffn"))]
        tensors = [Tensor.of(f"{name}.weight", np.ones(self.width)) for name in norms]
        for name, kind in (("token_embd", usual), ("output", fine)):
            tensors.append(matrix(f"{name}.weight", kind, self.vocab, self.width))
        for i in layers:
            for part, shape in self.matrices.items():
                kind = fine if finer(i, self.layers) and part in ("attn_v", "ffn_down") else usual
                tensors.append(matrix(f"blk.{i}.{part}.weight", kind, *shape))
        settings = {
            "block_count": self.layers,
            "context_length": 32768,
            "embedding_length": self.width,
            "feed_forward_length": self.inner,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.key_heads,
            "attention.layer_norm_rms_epsilon": self.eps,
            "rope.freq_base": self.rope_base,
        }
        return metadata_for("llama", settings, self.vocab), {tensor.name: tensor for tensor in tensors}


LLAMA_8B = Llama(32, 4096, 14336, 32, 8, 128256)
