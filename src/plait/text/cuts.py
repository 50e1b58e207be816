"""Where a text can be cut so that its parts' ids, joined, are the whole's. The finer the parts, the more repeat."""

import random
import string
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from tokenizers.pre_tokenizers import PreTokenizer

from plait.text.vocabulary import SPACE

Codes = NDArray[np.uint32]
Flags = NDArray[np.bool_]
Rule = Callable[[Codes], Flags]
"""Says, for each character but the first, whether to cut before it."""

# Pairs of characters are hashed into a table of this size. A collision only loses a cut.
_PAIRS = 2**22
# An apostrophe may go on with the word before it.
_SIGNS = string.punctuation.replace("'", "") + "\n"
_BLANKS = string.whitespace + "\x1c\x1d\x1e\x1f\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000"
_BLANKS += "".join(map(chr, range(0x2000, 0x200B)))
# Random runs of these are cut differently by every two known pre-tokenizers.
_PROBE_PARTS = (
    *("word", "Word", "WORD", "'s", "'LL", "é", "É", "e\u0301", "中文", "かな", "한글", "ไทย", "\u200c"),
    *("1", "23", "4567", "½", " ", " ", " ", "    ", "\t", "\n", "\n", "\r\n", "\u00a0"),
    *(".", ",", "!?", "/", "`", "$", "_", "(", "。", "…", "🙂"),
)


def probe_text() -> str:
    return "".join(random.Random(0).choices(_PROBE_PARTS, k=1500))


def code_points(text: str) -> Codes:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def _pairs(text: str) -> Codes:
    codes = code_points(text.replace(SPACE, " "))
    return (codes[:-1] * np.uint32(0x9E3779B1) + codes[1:]) & np.uint32(_PAIRS - 1)


def _among(codes: Codes, characters: str) -> Flags:
    members = code_points(characters)
    table = np.zeros(members.max() + 2, np.bool_)
    table[members] = True
    return table.take(codes, mode="clip")


def _anywhere(codes: Codes) -> Flags:
    return np.ones(len(codes) - 1, np.bool_)


def _spaces(codes: Codes) -> Flags:
    return _among(codes[1:], " ")


def _spaces_after_text(codes: Codes) -> Flags:
    return _spaces(codes) & ~_among(codes[:-1], _BLANKS)


def _spaces_before_letters(codes: Codes) -> Flags:
    found = _spaces(codes)
    found[:-1] &= _among(codes[2:], string.ascii_letters)
    found[-1] = False
    return found


def _signs_after_letters(codes: Codes) -> Flags:
    return _among(codes[:-1], string.ascii_letters) & _among(codes[1:], _SIGNS)


class Cuts:
    """Cuts where any of the rules says, but never between two characters that are neighbours in one of `tokens`."""

    def __init__(self, rules: Sequence[Rule], tokens: Iterable[str]) -> None:
        self._rules = rules
        self._joined = np.zeros(_PAIRS, np.bool_)
        self._joined[_pairs("\0".join(tokens))] = True

    def split(self, text: str) -> list[str]:
        """The text must have at least two characters."""
        codes = code_points(text)
        free = np.logical_or.reduce([rule(codes) for rule in self._rules]) & ~self._joined.take(_pairs(text))
        edges = [0, *(free.nonzero()[0] + 1).tolist(), len(text)]
        return [text[start:stop] for start, stop in pairwise(edges)]


def between_tokens(tokens: Iterable[str], literals: Iterable[str], *, space_prefix: bool) -> Cuts:
    """For merges that act on whole lines. A prefix goes after each literal too, so no cut may fall there."""
    if space_prefix:
        return Cuts([_spaces], [*tokens, *(literal + " " for literal in literals)])
    return Cuts([_anywhere], tokens)


def between_words(pre_tokenizer: PreTokenizer, literals: Iterable[str]) -> Cuts | None:
    """For merges that stay within words: the finest cuts that leave a probe's words alone, if any do."""

    def words(text: str) -> list[str]:
        return [word for word, _ in pre_tokenizer.pre_tokenize_str(text)]

    signs = "".join(f"word{sign}word A{sign}{sign} " for sign in _SIGNS)
    indents = "".join(f"{before}{' ' * width}word" for before in ("", ":\n", "\t") for width in range(1, 10))
    probe = signs + indents + probe_text()
    whole = words(probe)
    # A pattern may spell out a text of its own, such as "<sentinel:", which no probe would find.
    kept = [*literals, bytes(pre_tokenizer.__getstate__()).decode()]
    rules: list[Rule] = [_spaces_after_text, _signs_after_letters, _spaces_before_letters]
    for count in range(len(rules), 0, -1):
        cuts = Cuts(rules[:count], kept)
        if [word for part in cuts.split(probe) for word in words(part)] == whole:
            return cuts
    return None
