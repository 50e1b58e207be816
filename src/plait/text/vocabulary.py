"""What a tokenizer is made of, whichever kind of file it came from."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import TYPE_CHECKING

import tokenizers

if TYPE_CHECKING:
    from plait.text.cuts import Cuts

SPACE = "\u2581"
"""SentencePiece's spelling of a space."""

# Few files list every token that ends a turn, so these are known by their text.
END_MARKERS = frozenset({
    "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|ifm|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>",
    "<|end|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<end_of_turn>", "<end_of_utterance>", "<eos>",
    "<turn|>", "<|tool_response>", "<EOT>", "[EOT]", "[EOS]", "[e~[", "<｜end▁of▁sentence｜>",
    "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<fim_pad>", "<reponame>",
})  # fmt: skip


class Kind(IntEnum):
    """GGUF's token types."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Spelling(Enum):
    """How a vocabulary writes the text that a token stands for."""

    BYTE_LEVEL = auto()  # one printable character for each byte
    SENTENCEPIECE = auto()  # SPACE for a space, and <0x0A> for a lone byte
    WORDPIECE = auto()  # a space before each token, unless it starts with ##


@dataclass(frozen=True)
class Marker:
    """A control token, and whether it swallows the white space to its left and right."""

    id: int
    lstrip: bool = False
    rstrip: bool = False


@dataclass(frozen=True)
class Frame:
    """The tokens that go before a text, between the two texts of a pair, and after."""

    before: tuple[int, ...] = ()
    between: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    second_type: int = 0
    """The token type of a pair's second text and what follows it."""


@dataclass(frozen=True)
class Vocabulary:
    size: int
    piece: Callable[[int], str | None]
    """A token as the file spells it, or None if it only pads the model."""
    backend: Callable[[], tokenizers.Tokenizer]
    """Builds what turns plain text into ids. Control markers and the frame are not its business."""
    backend_for: Callable[[str], tokenizers.Tokenizer] | None
    """Builds, much sooner, a backend that is right for one text only."""
    placeholder: str
    """An extra added token of the backend's, which holds a control token's place in the text."""
    spelling: Spelling
    space_prefix: bool
    """Whether encoding puts a space before the text, which decoding must take off again."""
    markers: Mapping[str, Marker]
    literals: frozenset[int]
    """Added tokens that are ordinary text, such as <think>. They are matched whole and spelled as they read."""
    named: Mapping[str, int]
    """bos_token, eos_token and so on, by the names that chat templates use."""
    end_tokens: frozenset[int]
    frame: Frame
    templates: Mapping[str, str]
    """Chat templates by name; the usual one is "default"."""
    suppressed: tuple[int, ...] = ()
    """Tokens that the model's makers say must never be sampled."""
    cuts: Callable[[], "Cuts | None"] | None = None
    """Works out where a text may be cut without changing its ids."""


def new_placeholder() -> str:
    """A token that no text can be written to contain."""
    return f"<{os.urandom(16).hex()}>"


def end_markers(added: Mapping[str, int], markers: Mapping[str, Marker]) -> dict[str, int]:
    """Those of the added tokens whose text says that they end a turn."""
    found = {text: added[text] for text in END_MARKERS if text in added}
    # In these formats <|end|> closes one message of a turn, such as the reasoning.
    if "<|return|>" in found or "<|flush|>" in found:
        found.pop("<|end|>", None)
    # Where it is not a control token, </s> is the HTML tag.
    if "</s>" in markers:
        found["</s>"] = markers["</s>"].id
    return found
