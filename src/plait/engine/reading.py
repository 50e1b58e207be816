"""Reads an answer's text as reasoning, text and tool calls, and holds the reasoning to its budget."""

import os

from plait.engine.results import Piece, ToolCall
from plait.text.tokenizer import Tokenizer
from plait.text.turns.formats import Shape
from plait.text.turns.parser import ReplyParser


class Reader:
    """For one answer. `shown` are the control tokens that its format is written with."""

    def __init__(self, shape: Shape, tokenizer: Tokenizer, budget: int | None) -> None:
        self.shown = {part for mark in shape.marks for part in tokenizer.split(mark) if isinstance(part, int)}
        self.calls = 0
        self._parser = ReplyParser(shape)
        self.budget = budget
        self._closing = [] if budget is None else tokenizer.encode(shape.layout.think_close, add_special=False)
        self._spent = 0
        self._forced = 0

    @property
    def due(self) -> int | None:
        """The token that must come next, to end reasoning that has used up its budget."""
        over = self.budget is not None and self._spent >= self.budget and self._parser.thinking
        return self._closing[self._forced] if over and self._forced < len(self._closing) else None

    def count(self, token: int) -> bool:
        """Note a token before its text is read. Returns whether it is part of the reasoning."""
        self._forced = self._forced + 1 if token == self.due else 0
        self._spent += self._parser.thinking
        return self._parser.thinking

    def read(self, text: str, piece: Piece, *, last: bool) -> str:
        """Add the reasoning and the calls to the piece, and return the text."""
        reasoning, text, calls = self._parser.push(text, last=last)
        piece.reasoning += reasoning
        for name, arguments in calls:
            piece.tool_calls += (ToolCall(self.calls, f"call_{os.urandom(12).hex()}", name, arguments),)
            self.calls += 1
        return text
