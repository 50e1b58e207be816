"""Questions for a decision model, and its answers, in the shapes of the System One API."""

from collections.abc import Mapping, Sequence
from reprlib import repr as short
from typing import Any, Literal, NamedTuple

from plait.errors import InputError
from plait.text.chat import plain

MAX_QUESTIONS = 64
_CRITERIA = {
    "choice": 'a dict of options and their descriptions, such as {"calm": "A polite message", "angry": null}',
    "score": 'a list of levels, lowest first, such as ["Can wait", "Today"]',
    "noul": 'absent, or a dict that describes "true" and "false"',
}


class Question(NamedTuple):
    name: str
    kind: Literal["noul", "choice", "score"]
    instructions: Any
    options: dict[str, Any]  # each one's description, in the prompt's order

    def answer(self, probabilities: Sequence[float]) -> dict[str, Any]:
        named, count = dict(zip(self.options, probabilities, strict=True)), len(probabilities)
        if self.kind == "noul":
            return {"type": "noul", "noul": named["true"]}
        best = max(range(count), key=probabilities.__getitem__)
        # Confidence compares the doubt in the answer with that of even odds.
        if self.kind == "choice":
            found: dict[str, Any] = {"choice": list(named)[best]}
            doubt, even = 1 - probabilities[best], 1 - 1 / count
        else:
            found = {"score": sum(level * share for level, share in enumerate(probabilities)), "legend": self.options}
            doubt = sum(abs(level - best) * share for level, share in enumerate(probabilities))
            even = (count * count // 4) / count
        confidence = max(1 - doubt / even, 0.0) if even else 1.0
        return {"type": self.kind, **found, "probabilities": named, "confidence": confidence}


def content(name: str, value: object) -> Any:
    """A copy of something that a prompt shows."""
    if not isinstance(value, str | Mapping | list | tuple | None):
        raise InputError(f"{name} must be text, a dict, a list or null, not {short(value)}")
    return plain(value, what=name)


def read_questions(questions: object, true_first: bool | None) -> list[Question]:
    """`true_first` is the order of a noul's options. With None, they go as the criteria do if those have both."""
    if not _is_named(questions) or not isinstance(questions, Mapping) or not questions:
        raise InputError(
            'questions must be a dict of at least one name and question, such as {"spam": {"type": "noul"}}'
        )
    if len(questions) > MAX_QUESTIONS:
        raise InputError(f"there are {len(questions)} questions; the limit is {MAX_QUESTIONS}")
    return [_question(name, given, true_first) for name, given in questions.items()]


def _is_named(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(key, str) for key in value)


def _question(name: str, given: Any, true_first: bool | None) -> Question:
    title = f"question {short(name)}"
    if not _is_named(given) or not isinstance(kind := given.get("type"), str) or kind not in _CRITERIA:
        raise InputError(f'{title} must be a dict whose "type" is "choice", "score" or "noul"')
    if unknown := given.keys() - {"type", "instructions", "criteria"}:
        raise InputError(f"{title}: {short(min(unknown))} is not supported")
    criteria: Any = given.get("criteria")
    options = {}
    if kind == "choice" and _is_named(criteria):
        options = criteria
    elif kind == "score" and isinstance(criteria, list | tuple):
        options = {str(level): description for level, description in enumerate(criteria)}
    elif (
        kind == "noul" and _is_named(said := {} if criteria is None else criteria) and said.keys() <= {"true", "false"}
    ):
        first = list(said) == ["true", "false"] if true_first is None else true_first
        options = {key: said.get(key) for key in (("true", "false") if first else ("false", "true"))}
    if not options:
        raise InputError(f"{title}: the criteria of a {kind} must be {_CRITERIA[kind]}")
    described = {key: content(f"each description in {title}", value) for key, value in options.items()}
    return Question(name, given["type"], content(f"the instructions of {title}", given.get("instructions")), described)
