"""Where a text can be cut so that its parts' ids, joined, are the whole's: before most spaces that follow a word."""

import random
import re
from collections.abc import Iterable

from tokenizers.pre_tokenizers import PreTokenizer

from plait.text.vocabulary import SPACE

# Random runs of these are cut differently by every two known pre-tokenizers.
_PROBE_PARTS = (
    *("word", "Word", "WORD", "'s", "'LL", "é", "É", "e\u0301", "中文", "かな", "한글", "ไทย", "\u200c"),
    *("1", "23", "4567", "½", " ", " ", " ", "    ", "\t", "\n", "\n", "\r\n", "\u00a0"),
    *(".", ",", "!?", "/", "`", "$", "_", "(", "。", "…", "🙂"),
)


def probe_text() -> str:
    return "".join(random.Random(0).choices(_PROBE_PARTS, k=1500))


def free_spaces(joiners: Iterable[str] = ()) -> re.Pattern[str]:
    """Matches a space that follows neither a blank nor one of these characters."""
    return re.compile(rf" (?<=[^\s{re.escape(''.join(set(joiners)))}] )")


def joiners(tokens: Iterable[str]) -> set[str]:
    """The characters that some token joins to a space after them."""
    text = "\n".join(tokens).replace(SPACE, " ")
    return {SPACE, *(text[space.start() - 1] for space in free_spaces().finditer(text))}


def between_words(pre_tokenizer: PreTokenizer, literals: Iterable[str]) -> re.Pattern[str] | None:
    """The free spaces of a vocabulary that merges only within words, or None if its words run over spaces."""

    def words(text: str) -> list[str]:
        return [word for word, _ in pre_tokenizer.pre_tokenize_str(text)]

    probe = probe_text()
    first, *rest = free_spaces().split(probe)
    apart = [*words(first), *(word for part in rest for word in words(" " + part))]
    return free_spaces(joiners(literals)) if apart == words(probe) else None
