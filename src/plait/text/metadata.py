"""Checked access to the tokenizer's keys in a GGUF file."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from plait.errors import FileError

PREFIX = "tokenizer.ggml."
TEMPLATE_KEY = "tokenizer.chat_template"
# A named token's key, by the name that Hugging Face gives it. The misspelling is GGUF's.
TOKEN_KEYS = (
    ("bos_token", "bos_token_id"),
    ("eos_token", "eos_token_id"),
    ("unk_token", "unknown_token_id"),
    ("sep_token", "seperator_token_id"),
    ("pad_token", "padding_token_id"),
    ("cls_token", "cls_token_id"),
    ("mask_token", "mask_token_id"),
)
END_KEYS = ("eot_token_id", "eom_token_id")

_Value = TypeVar("_Value", str, bool)


class Fields:
    """Reads keys under "tokenizer.ggml.", and raises a FileError for any that is not what it should be."""

    def __init__(self, metadata: Mapping[str, object], name: str) -> None:
        self.metadata = metadata
        self.name = name
        self.tokens = self.strings("tokens")
        if not self.tokens:
            raise self.damaged("tokens", "is empty")

    def damaged(self, key: str, problem: str) -> FileError:
        return FileError(f"{self.name} has no usable tokenizer: {PREFIX}{key} {problem}")

    def has(self, key: str) -> bool:
        return PREFIX + key in self.metadata

    def get(self, key: str, default: _Value) -> _Value:
        value = self.metadata.get(PREFIX + key, default)
        if not isinstance(value, type(default)):
            raise self.damaged(key, f"is not a {type(default).__name__}")
        return value

    def strings(self, key: str) -> list[str]:
        value = self._required(key)
        if not isinstance(value, list) or not set(map(type, value)) <= {str}:
            raise self.damaged(key, "is not a list of strings")
        return value

    def numbers(self, key: str, kinds: str) -> NDArray[Any]:
        """An array whose NumPy kind is among `kinds`."""
        value = self._required(key)
        if not isinstance(value, np.ndarray) or value.ndim != 1 or value.dtype.kind not in kinds:
            raise self.damaged(key, "is not an array of the right kind of number")
        return value

    def per_token(self, key: str, kinds: str, default: int) -> NDArray[Any]:
        value = self.numbers(key, kinds) if self.has(key) else np.full(len(self.tokens), default)
        if len(value) < len(self.tokens):
            raise self.damaged(key, f"has {len(value)} entries for {len(self.tokens)} tokens")
        if np.isnan(value).any():
            raise self.damaged(key, "holds a NaN")
        return value[: len(self.tokens)]

    def token(self, key: str, default: int | None = None) -> int | None:
        value = self.metadata.get(PREFIX + key)
        if value is None:
            return default if default is not None and default < len(self.tokens) else None
        if isinstance(value, bool) or not isinstance(value, int | np.integer):
            raise self.damaged(key, "is not an integer")
        if value in (-1, 2**32 - 1):  # how some converters say "none"
            return None
        if not 0 <= value < len(self.tokens):
            raise self.damaged(key, f"is {value}, but there are {len(self.tokens)} tokens")
        return int(value)

    def templates(self) -> dict[str, str]:
        found = {}
        for key, value in self.metadata.items():
            if key == TEMPLATE_KEY or key.startswith(TEMPLATE_KEY + "."):
                if not isinstance(value, str):
                    raise FileError(f"{self.name} is damaged: {key} is not a string")
                found[key[len(TEMPLATE_KEY) + 1 :] or "default"] = value
        return found

    def charsmap(self) -> bytes:
        """SentencePiece's normalisation table. The library trusts its offsets, so they are checked here."""
        key = "precompiled_charsmap"
        data = self.numbers(key, "iu").tobytes() if self.has(key) else b""
        if data and not _is_sound(data):
            raise self.damaged(key, "points outside itself")
        return data

    def _required(self, key: str) -> object:
        if not self.has(key):
            raise self.damaged(key, "is missing")
        return self.metadata[PREFIX + key]


def _is_sound(charsmap: bytes) -> bool:
    """The layout: a byte count, a double-array trie of that size in blocks of 256 units, then UTF-8 replacements."""
    size = int.from_bytes(charsmap[:4], "little")
    if size == 0 or size % 1024 or size + 4 >= len(charsmap):
        return False
    units = np.frombuffer(charsmap, "<u4", size // 4, 4).astype(np.int64)
    text = charsmap[4 + size :]
    is_branch = units >> 31 == 0
    children = np.arange(len(units)) ^ (units >> 10 << ((units & 512) >> 6))
    if not is_branch[0] or children[is_branch].max() >= len(units) or text.decode(errors="ignore").encode() != text:
        return False
    starts = units[children[is_branch & (units & 256 != 0)]] & 0x7FFFFFFF
    return bool((starts < len(text)).all() and (np.frombuffer(text, np.uint8)[starts] & 0xC0 != 0x80).all())
