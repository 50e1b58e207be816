"""argparse, made to read llama.cpp's flags and to fail in one line."""

import argparse
import re
from collections.abc import Sequence
from typing import NoReturn

from plait.errors import InputError

# llama.cpp's flags that cannot change an answer here.
_IGNORED = (
    *("--jinja", "--no-mmap", "--mmap", "--mlock", "--embedding", "--embeddings", "--no-warmup"),
    *("--no-display-prompt", "--simple-io", "-st", "--single-turn"),
)
_FLASH_ATTENTION = ("-fa", "--flash-attn")
_SCALED = ("--lora-scaled", "--control-vector-scaled")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_FLAG = re.compile(r"--?[A-Za-z][\w-]*(?==|$)")
_COUNT = re.compile(r"-[a-z]\d+")


class UsageError(InputError):
    """The command line is wrong."""


class Parser(argparse.ArgumentParser):
    """Every command takes a model, as its first word or by flag. The other words come back as `words`."""

    def __init__(self, command: str, summary: str) -> None:
        super().__init__(prog=command, description=summary.capitalize() + ".", allow_abbrev=False)
        self.add_argument("words", nargs="*", help=argparse.SUPPRESS)
        self.add_argument(
            "-m", "--model", "-hf", "--hf-repo", help="a GGUF file, a folder, org/repo or org/repo:Q4_K_M"
        )
        self.add_argument(*_IGNORED, *_FLASH_ATTENTION, action="store_true", dest="ignored", help=argparse.SUPPRESS)

    def takes(self, words: str) -> None:
        """Names the words after the model, for the help."""
        self.usage = f"{self.prog} MODEL {words} [flags]".replace("  ", " ")

    def read(self, arguments: Sequence[str]) -> argparse.Namespace:
        end = arguments.index("--") if "--" in arguments else len(arguments)
        args = self.parse_intermixed_args(self._checked(arguments[:end]))
        args.words += arguments[end + 1 :]
        if args.model is None:
            if not args.words:
                self.error("name a model: a GGUF file, a folder, or a hub name such as org/repo")
            args.model = args.words.pop(0)
        return args

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")

    def _checked(self, arguments: Sequence[str]) -> list[str]:
        kept: list[str] = []
        for previous, argument in zip(["", *arguments], arguments, strict=False):
            # Old commands have -fa alone and new ones give it a value.
            if previous in _FLASH_ATTENTION and argument in ("on", "off", "auto", "0", "1"):
                continue
            # Old commands give the scale as a word of its own.
            if (
                len(kept) > 1
                and kept[-2] in _SCALED
                and _NUMBER.fullmatch(argument)
                and not _NUMBER.fullmatch(kept[-1].rpartition(":")[2])
            ):
                kept[-1] += f":{argument}"
                continue
            # argparse would read an unknown -mu as -m with the value "u".
            flag = _FLAG.match(argument)
            if flag and flag[0] not in self._option_string_actions and not _COUNT.fullmatch(argument):
                self.error(f"{flag[0]} is not supported")
            kept.append(argument)
        return kept


def refuse_words(words: Sequence[str]) -> None:
    """For the words that a command has no use for."""
    if words:
        raise UsageError(f"unexpected argument {words[0]!r}; put quotes round a text or a path that has spaces")
