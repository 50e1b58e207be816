"""Prompts for filling in the middle of a file."""

from collections.abc import Sequence

from plait.errors import UnsupportedError
from plait.text.tokenizer import Tokenizer

# Each marker, as the families of code models spell it.
_PREFIX = "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> <|prefix|>"
_SUFFIX = "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> <|suffix|>"
_MIDDLE = "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> <|middle|>"
_REPOSITORY = "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>"
_FILE = "<|file_sep|>"


def infill_prompt(
    tokenizer: Tokenizer, prefix: str, begun: str, suffix: str, files: Sequence[tuple[str, str]]
) -> list[int]:
    """The layout is llama.cpp's. `begun` starts the middle; `files` are the names and texts of other files."""
    vocabulary = tokenizer.vocabulary
    added = {vocabulary.piece(token): token for token in vocabulary.literals}
    added |= {text: marker.id for text, marker in vocabulary.markers.items()}
    before, after, middle, repository, separator = (
        [added[name] for name in names.split() if name in added][:1]
        for names in (_PREFIX, _SUFFIX, _MIDDLE, _REPOSITORY, _FILE)
    )
    if not (before and after and middle):
        raise UnsupportedError("this model cannot infill: it has no prefix, suffix and middle tokens")

    def plain(text: str) -> list[int]:
        return tokenizer.encode(text, add_special=False, parse_special=False)

    tokens = list(tokenizer.frame.before)
    if repository:
        tokens += repository + plain("myproject\n")
    for name, text in files:
        tokens += separator + plain(f"{name}\n" if separator else "\n\n--- snippet ---\n\n") + plain(text)
    if separator:
        tokens += separator + plain("filename\n")
    return tokens + before + plain(prefix) + plain(begun) + after + plain(suffix) + middle
