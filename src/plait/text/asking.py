"""A question's prompt, by a decision model's template. Nothing in a state or a question can become a control token."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from plait.errors import TemplateError, UnsupportedError
from plait.text.chat import own_parts
from plait.text.masking import Mask, new_stamp
from plait.text.questions import Question
from plait.text.rows import Layout, Rows
from plait.text.sandbox import Template
from plait.text.tokenizer import Tokenizer


class Piece(NamedTuple):
    """Text that is tokenized alone. `mark` is the name of the template's variable that it began with, if any."""

    tokens: list[int]
    mark: str | None


class QuestionTemplate:
    """Renders as llama-server does its `systemone` template."""

    def __init__(self, tokenizer: Tokenizer, source: str, *, sort_keys: bool) -> None:
        vocabulary = tokenizer.vocabulary
        self._tokenizer, self._template, self._sort_keys = tokenizer, Template(source), sort_keys
        self._mask = Mask(vocabulary.markers, source)
        self._rows = Rows()
        self._separator = new_stamp()
        self._marks = {name: new_stamp() for name in ("mark_option", "mark_question")}
        named = {role: vocabulary.piece(token) for role, token in vocabulary.named.items()}
        self._own = {**named, **self._marks, "sep": self._separator}

    def pieces(self, state: Any, question: Question, labels: Sequence[str], pictures: Sequence[Layout]) -> list[Piece]:
        described = zip(question.options.items(), labels, strict=False)
        options = [{"key": key, "label": label, "description": text} for (key, text), label in described]
        asked = {"id": question.name, "type": question.kind, "instructions": question.instructions, "options": options}
        inputs = {**asked, "state": state, "questions": [asked]}
        images = [self._rows.write(layout) for layout in pictures]

        def render(variables: Mapping[str, Any]) -> str:
            text = self._template.render({**self._own, **variables, "images": images})
            if not all(image in text for image in images):
                raise UnsupportedError("this model's prompt for decisions has no place for images")
            return text

        _, parts = own_parts(self._tokenizer, self._mask, render, _sorted(inputs) if self._sort_keys else inputs)
        cut: list[list[str | int]] = [[]]
        for part in parts:
            first, *others = part.split(self._separator) if isinstance(part, str) else [part]
            cut[-1].append(first)
            cut += [[text] for text in others]
        return [self._piece(piece) for piece in cut]

    def _piece(self, parts: Sequence[str | int]) -> Piece:
        text = str(parts[0])
        mark = next((name for name, stamp in self._marks.items() if text.startswith(stamp)), None)
        tokens = self._rows.encode(self._tokenizer, [text.removeprefix(self._marks.get(mark or "", "")), *parts[1:]])
        if mark and not tokens:
            raise TemplateError(f"the template for decisions writes nothing after {mark}")
        return Piece(tokens, mark)


def _sorted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value)}
    return list(map(_sorted, value)) if isinstance(value, list) else value
