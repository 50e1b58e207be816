"""BPE backends from a GGUF vocabulary, whole or cut down to what one text can use.

The whole of a large vocabulary takes longer to build than a first answer should. But BPE can only ever form pieces
that occur in the text, so for a prompt it is enough to pick those out, with their merges in the same order.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from plait.text.cuts import code_points

Merges = Callable[[Mapping[str, int]], list[tuple[str, str]]]
"""Gives the merges among some pieces, best first."""

# A piece is kept for a text if this many of its first characters occur there. Keeping too many does no harm.
_START = 8
# A start's hash is the sum of its characters times these, so padding it with zeros changes nothing.
_FACTORS = np.full(_START, 0x9E3779B1, np.uint32).cumprod(dtype=np.uint32)
_BYTE_TOKENS = "".join(f"<0x{byte:02X}>" for byte in range(256))


def listed_merges(merges: Sequence[str]) -> Merges:
    """For a file that lists its merges, each as two pieces with a space between."""

    def among(pieces: Mapping[str, int]) -> list[tuple[str, str]]:
        listed: Iterable[str]
        # With few pieces, it is quicker to spell out every merge that could make one than to look into each merge.
        if 8 * len(pieces) < len(merges):
            possible = {f"{piece[:cut]} {piece[cut:]}" for piece in pieces for cut in range(1, len(piece))}
            listed = filter(possible.__contains__, merges)
        else:
            listed = [merge for merge in merges if merge.replace(" ", "", 1) in pieces]
        pairs = (merge.partition(" ") for merge in listed)
        return [(left, right) for left, _, right in pairs if left in pieces and right in pieces]

    return among


def scored_merges(scores: Sequence[float]) -> Merges:
    """For SentencePiece, which joins any two neighbours that make a piece, highest score first."""

    def among(pieces: Mapping[str, int]) -> list[tuple[str, str]]:
        # Runs of spaces share one score, and the leftmost pair wins a tie, so a run that has begun goes on growing.
        return [
            (left, right)
            for piece in sorted(pieces, key=lambda piece: (-scores[pieces[piece]], -len(piece)))
            for cut in range(1, len(piece))
            if (left := piece[:cut]) in pieces and (right := piece[cut:]) in pieces
        ]

    return among


@dataclass(frozen=True)
class Bpe:
    tokens: Sequence[str]
    merges: Merges
    literals: Mapping[str, int]
    normalizer: normalizers.Normalizer
    pre_tokenizer: pre_tokenizers.PreTokenizer
    speller: pre_tokenizers.PreTokenizer
    """The pre-tokenizer without its patterns, which only cut, and take most of its time."""
    byte_fallback: bool = False
    whole_words: bool = False
    unknown: str | None = None

    def whole(self) -> Tokenizer:
        return self._assemble({token: number for number, token in enumerate(self.tokens)}, self.literals)

    def for_text(self, text: str) -> Tokenizer:
        literals = {literal: number for literal, number in self.literals.items() if literal in text}
        longest_first = "|".join(map(re.escape, sorted(literals, key=len, reverse=True)))
        runs = re.split(longest_first, text) if literals else [text]
        # A space before each run stands for the prefix that some vocabularies put there.
        words = self.speller.pre_tokenize_str(" ".join(map(self.normalizer.normalize_str, runs)))
        spelled = " ".join([*(word for word, _ in words), self.unknown or "", _BYTE_TOKENS * self.byte_fallback])
        kept = _occurring(self._starts, spelled).nonzero()[0].tolist()
        return self._assemble({self.tokens[number]: number for number in kept}, literals)

    @cached_property
    def _starts(self) -> NDArray[np.uint32]:
        hashes: NDArray[np.uint32] = np.array(self.tokens, f"U{_START}")[:, None].view(np.uint32) @ _FACTORS
        return hashes

    def _assemble(self, pieces: dict[str, int], literals: Mapping[str, int]) -> Tokenizer:
        model = models.BPE(
            pieces | dict(literals),
            self.merges(pieces),
            unk_token=self.unknown,
            byte_fallback=self.byte_fallback,
            ignore_merges=self.whole_words,
        )
        return assemble(model, self.normalizer, self.pre_tokenizer, list(literals))


def _occurring(starts: NDArray[np.uint32], text: str) -> NDArray[np.bool_]:
    """Which of these hashed starts occur in the text. A few others are said to."""
    bits = min(len(text).bit_length() + 12, 24)
    codes, hashes = code_points(text + "\0" * _START), np.zeros(len(text), np.uint32)
    seen = np.zeros(2**bits, np.bool_)
    for offset, factor in enumerate(_FACTORS):
        hashes += codes[offset : offset + len(text)] * factor
        seen[hashes >> (32 - bits)] = True
    return seen.take(starts >> (32 - bits))


def assemble(
    model: models.Model,
    normalizer: normalizers.Normalizer,
    pre_tokenizer: pre_tokenizers.PreTokenizer,
    literals: Sequence[str],
) -> Tokenizer:
    """A backend from its parts. The literals keep the ids that the model has for them."""
    backend = Tokenizer(model)
    backend.normalizer = normalizer
    backend.pre_tokenizer = pre_tokenizer
    backend.add_tokens([AddedToken(literal, normalized=False) for literal in literals])
    return backend
