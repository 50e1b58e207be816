"""Calls into llguidance's compiler. Run as a script, it tries one grammar, so it imports nothing of plait's.

The compiler recurses along chains of rules and has no limit on time, so a large grammar can kill or hang a process.
"""

import marshal
import subprocess
import sys
import threading
from collections.abc import Sequence
from types import SimpleNamespace

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

TRIAL_SECONDS = 5
# Less than any system gives a thread of Python's, so that what fits here fits there.
TRIAL_STACK_BYTES = 3 << 19
# llguidance's default suits grammars with long lexemes. GBNF has none, so a mask costs items for every byte.
STEP_ITEMS_PER_TOKEN = 200
# Tokens that a mask can allow all at once, inside a JSON string. llguidance's other such sets double the indexing time.
STRING_TOKENS = r'[^"\\\x00-\x1F\x7F]+'


class _Tokens(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        """llguidance tokenizes only text that it forces, and it forces none here."""
        return []


def token_table(tokens: Sequence[bytes], ends: list[int]) -> LLTokenizer:
    wrapper = TokenizerWrapper(_Tokens(eos_token_id=ends[0], bos_token_id=None, tokens=tokens))
    return LLTokenizer(wrapper, eos_token=ends, slices=[STRING_TOKENS])


def compile_lark(table: LLTokenizer, source: str) -> LLMatcher:
    limits = LLParserLimits(step_max_items=STEP_ITEMS_PER_TOKEN * max(table.vocab_size, 1000), verbose_errors=False)
    # With forcing, a mask allows one spelling of fixed text while a single token's check allows any.
    grammar = LLMatcher.grammar_from_lark(source + '\n%llguidance {"no_forcing": true}')
    return LLMatcher(table, grammar, log_level=0, limits=limits)


def trial_problem(tokens: list[bytes], ends: list[int], source: str) -> str | None:
    """Why a process of its own could not get through compiling the grammar, if it could not."""
    job = marshal.dumps((tokens, ends, source))
    try:
        trial = subprocess.run([sys.executable, "-P", __file__], input=job, capture_output=True, timeout=TRIAL_SECONDS)
    except subprocess.TimeoutExpired:
        return f"it takes more than {TRIAL_SECONDS} seconds to compile"
    return "its rules refer to each other too deeply" if trial.returncode else None


def _try() -> None:
    tokens, ends, source = marshal.load(sys.stdin.buffer)
    compile_lark(token_table(tokens, ends), source).compute_bitmask()


if __name__ == "__main__":
    threading.stack_size(TRIAL_STACK_BYTES)
    threading.Thread(target=_try).start()
