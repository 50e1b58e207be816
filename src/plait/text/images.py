"""Prompts with pictures in them.

A picture's place is held by a stamp: random digits, which come through any template unchanged and which no user can
know. So the placeholder in a message's text, in any spelling, is only text.
"""

import re
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, Self

from plait.errors import TemplateError
from plait.text.chat import ChatTemplate
from plait.text.masking import new_stamp
from plait.text.rows import Layout, Rows


class ImageTemplate(ChatTemplate):
    """For messages whose text has `stamp` where their pictures are.

    `placeholder` is what the model's template writes for a picture, and `frame` what it writes round that.
    """

    def __init__(self, template: ChatTemplate, placeholder: str, frame: tuple[str, str]) -> None:
        super().__init__(template._tokenizer, template._given)
        self.stamp = new_stamp()
        self._placeholder = placeholder
        self._marker = self.stamp.join(frame)
        self._rows = Rows()
        self._layouts: Sequence[Layout] = ()
        self._templates = {}
        self._sources = {name: text.replace(placeholder, self.stamp) for name, text in self._sources.items()}
        self._named = {role: self.stamp if text == placeholder else text for role, text in self._named.items()}
        self._writes_images = self.stamp in self._probe([{"type": "image"}, {"type": "text", "text": "probe"}])

    def showing(self, layouts: Sequence[Layout]) -> Self:
        """The template for one conversation, whose pictures have these layouts."""
        template = copy(self)
        template._layouts = layouts
        return template

    def _content(self, content: Any) -> Any:
        if not (isinstance(content, str) and self.stamp in content):
            return super()._content(content)
        if not self._writes_images:
            return super()._content(content.replace(self.stamp, self._marker))
        pieces = filter(None, re.split(f"({self.stamp})", content))
        return [{"type": "image"} if piece == self.stamp else {"type": "text", "text": piece} for piece in pieces]

    def _render(self, inputs: Mapping[str, Any]) -> str:
        first, *rest = super()._render(inputs).split(self.stamp)
        if len(rest) != len(self._layouts):
            raise TemplateError(
                f"the chat template writes {len(rest)} of the conversation's {len(self._layouts)} images; "
                "it may take them only in the user's messages"
            )
        return first + "".join(
            self._rows.write(layout) + text for layout, text in zip(self._layouts, rest, strict=True)
        )

    def _finish(self, text: str, parts: Sequence[str | int]) -> tuple[str, list[int]]:
        ids = self._rows.encode(self._tokenizer, parts)
        return self._rows.show(text, self._placeholder), self._tokenizer.opened(ids) if self._needs_parts else ids
