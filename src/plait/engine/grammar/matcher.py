"""Compiles constraints with llguidance, and follows an answer through one."""

import re
from functools import lru_cache, partial
from types import SimpleNamespace

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from plait.engine.grammar.lark import lark_source
from plait.engine.options import SamplingOptions
from plait.errors import InputError, UnsupportedError
from plait.text.tokenizer import Tokenizer

CACHED_GRAMMARS = 16
# llguidance's default suits grammars with long lexemes. GBNF has none, so a mask costs items for every byte.
STEP_ITEMS_PER_TOKEN = 200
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
        self._compile = lru_cache(CACHED_GRAMMARS)(partial(_compile, _token_table(tokenizer, vocab_size)))

    def matcher(self, options: SamplingOptions) -> Matcher:
        """A matcher at the start of the options' constraint. It is shared, so follow a `copy`."""
        return self._compile(lark_source(options, self._tokenizer), options.constraints[0])


def _compile(table: LLTokenizer, source: str, name: str) -> Matcher:
    limits = LLParserLimits(step_max_items=STEP_ITEMS_PER_TOKEN * max(table.vocab_size, 1000), verbose_errors=False)
    # With forcing, a mask allows one spelling of fixed text while a single token's check allows any.
    grammar = LLMatcher.grammar_from_lark(source + '\n%llguidance {"no_forcing": true}')
    matcher = Matcher(LLMatcher(table, grammar, log_level=0, limits=limits), table.vocab_size, name)
    matcher.copy().allowed()  # raises for a grammar that is broken, or that nothing matches
    return matcher


def _token_table(tokenizer: Tokenizer, vocab_size: int) -> LLTokenizer:
    ends = sorted(token for token in tokenizer.end_tokens if token < vocab_size)
    if not ends:
        raise UnsupportedError("structured output needs an end token, and this model has none")
    controls = tokenizer.end_tokens.union(marker.id for marker in tokenizer.vocabulary.markers.values())
    tokens = []
    for token in range(vocab_size):
        data = tokenizer.token_bytes(token)
        if not data or data.startswith(_CONTROL):
            tokens.append(_CONTROL + b"<unused %d>" % token)
        else:
            tokens.append(_CONTROL + data if token in controls else data)
    return LLTokenizer(
        TokenizerWrapper(_Tokens(eos_token_id=ends[0], bos_token_id=None, tokens=tokens)), eos_token=ends
    )


class _Tokens(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        """llguidance tokenizes only text that it forces, and it forces none here."""
        return []


def _one_line(error: str) -> str:
    """llguidance's message, without its excerpt of the Lark source and its parser's state."""
    if error.startswith("NoExtension"):
        return "no text can complete it"
    lines = re.sub(r"(?m)^\s*(\d+ )?\|.*$|^\s*\^+\s*$|<non-verbose/>|^at 1\(8\):", "", error)
    return " ".join(lines.split())[:400]
