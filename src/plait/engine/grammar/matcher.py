"""Compiles constraints with llguidance, and follows an answer through one."""

import re
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from plait.engine.grammar import native
from plait.engine.grammar.lark import lark_source
from plait.engine.options import SamplingOptions
from plait.errors import InputError, UnsupportedError
from plait.text.tokenizer import Tokenizer

CACHED_GRAMMARS = 16
# A larger source is first compiled in another process. Each link in a chain of rules or references takes a colon.
TRUSTED_LENGTH = 4096
TRUSTED_COLONS = 200
# llguidance takes a token that starts with this byte as a control token, which no text matches.
_CONTROL = b"\xff"


class Matcher:
    """One answer's place in a grammar."""

    def __init__(self, matcher: LLMatcher, vocab_size: int, name: str) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._name = name

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self._vocab_size, self._name)

    @property
    def finished(self) -> bool:
        """Whether the text is complete and nothing can follow it."""
        return self._matcher.is_stopped()

    def allows(self, token: int) -> bool:
        return self._matcher.validate_tokens([token]) == 1

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"{self._name} cannot be enforced: {_one_line(self._matcher.get_error())}")


class Compiler:
    """Makes the matchers of one model, on any thread."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._ends = sorted(token for token in tokenizer.end_tokens if token < vocab_size)
        if not self._ends:
            raise UnsupportedError("structured output needs an end token, and this model has none")
        tokens = _spellings(tokenizer, vocab_size)
        self._table = native.token_table(tokens, self._ends)
        # Enough for a trial, and quick to index.
        self._few_tokens = [data if len(data) == 1 or data[0] == _CONTROL[0] else b"" for data in tokens]
        self._cached = lru_cache(CACHED_GRAMMARS)(self._compile)

    def matcher(self, options: SamplingOptions) -> Matcher:
        """A matcher at the start of the options' constraint. It is shared, so follow a `copy`."""
        return self._cached(lark_source(options, self._tokenizer), options.constraints[0])

    def _compile(self, source: str, name: str) -> Matcher:
        large = len(source) > TRUSTED_LENGTH or source.count(":") > TRUSTED_COLONS
        if large and (problem := native.trial_problem(self._few_tokens, self._ends, source)):
            raise InputError(f"{name} cannot be enforced: {problem}")
        matcher = Matcher(native.compile_lark(self._table, source), self._table.vocab_size, name)
        matcher.copy().allowed()  # raises for a grammar that is broken, or that nothing matches
        return matcher


def _spellings(tokenizer: Tokenizer, vocab_size: int) -> list[bytes]:
    controls = tokenizer.end_tokens.union(marker.id for marker in tokenizer.vocabulary.markers.values())
    tokens = list(map(tokenizer.spell, range(vocab_size)))
    for token, data in enumerate(tokens):
        if not data or data[0] == _CONTROL[0]:
            tokens[token] = _CONTROL + b"<unused %d>" % token
        elif token in controls:
            tokens[token] = _CONTROL + data
    return tokens


def _one_line(error: str) -> str:
    """llguidance's message, without its excerpt of the Lark source. The cause may be at either end of a long one."""
    if error.startswith("NoExtension"):
        return "no text can complete it"
    if error.startswith("panic"):
        return "it is too large"
    line = " ".join(re.sub(r"(?m)^ *(\d+ )?\|.*$|^ *\^+ *$|<non-verbose/>|^at 1\(8\):", "", error).split())
    return line if len(line) < 400 else f"{line[:200]} ... {line[-200:]}"
