"""Answering questions about a state. Each is a sequence of its own, and micro-batches are packed with whole ones."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from reprlib import repr as short
from typing import Any

import numpy as np

from plait.batch import Batch, Span, token_positions
from plait.engine.adapting import Scales
from plait.engine.embedding import packs
from plait.engine.engine import longest_sequence
from plait.engine.images import Sight
from plait.engine.prompt import Prompt, with_tiles
from plait.errors import ContextLengthError, InputError, TemplateError, UnsupportedError
from plait.graph.state import PAGE
from plait.memory.prefix import Keys
from plait.models.decision import OPTION, QUESTION, Decision
from plait.models.rows import picked, unpacked
from plait.runtime.context import Context
from plait.text.asking import QuestionTemplate
from plait.text.questions import Question, content, read_questions
from plait.text.tokenizer import Tokenizer

_TAGS = {None: 0, "mark_option": OPTION, "mark_question": QUESTION}
# Causal prompts that agree on this many rows have all that they agree on computed once, in sequence 0.
_LEAST_SHARED = 32
_NOTHING: Keys = np.empty(0, np.int64)


@dataclass(eq=False)
class Asked:
    """One question's prompt. `runs` has the end and the tag of each piece, and `reads` those ends that give logits."""

    question: Question
    prompt: Prompt
    runs: list[tuple[int, int]]
    reads: set[int]


@dataclass(frozen=True)
class Step:
    """Questions that are computed together, after the first `shared` rows, which are the same in all."""

    asked: Sequence[Asked]
    shared: int


@dataclass(frozen=True)
class Inquiry:
    """A checked request. Its steps can be run with others' in between."""

    names: list[str]
    steps: list[Step]
    tokens: int  # in all the prompts


class Decider:
    """Calls from several threads take turns, a step at a time. The context is for it alone.

    `adapters` are the model's own, which every question takes.
    """

    def __init__(self, context: Context, tokenizer: Tokenizer, decision: Decision, adapters: Scales) -> None:
        self._adapters = adapters
        self._context, self._decision, self._description = context, decision, context.description
        self._tagged = decision.head.tag_count > 0
        self._template = QuestionTemplate(tokenizer, decision.template, sort_keys=self._tagged)
        self._limit = min(longest_sequence(context), decision.max_length)
        self._held = _NOTHING  # the keys of sequence 0's rows
        self._lock = threading.Lock()

    def inquiry(self, state: object, questions: object, sights: Sequence[Sight], adapters: Scales) -> Inquiry:
        shown, adapters = content("state", state), {**self._adapters, **adapters}
        listed = read_questions(questions, None if self._tagged else self._decision.true_first)
        table = self._description.trunk.table.name
        changes_table = any(each.changes and table in each.changes.pairs for each in adapters)
        if sights and changes_table and not self._description.causal:
            raise UnsupportedError("an adapter that changes the token embeddings cannot be used with images here")
        asked = [self._asked(shown, question, sights, adapters) for question in listed]
        tokens = sum(len(each.prompt) for each in asked)
        return Inquiry([question.name for question in listed], list(self._steps(asked)), tokens)

    def run(self, step: Step) -> dict[str, dict[str, Any]]:
        """The answers to the step's questions, by their names."""
        context, batch = self._context, Batch()
        with self._lock:
            for sight in step.asked[0].prompt.unencoded(0):
                sight.rows = sight.encode(lambda: None)
            if self._description.causal:
                self._share(step)
            for seq, asked in enumerate(step.asked, context.sequences - len(step.asked)):
                if step.shared:
                    context.copy(0, seq)
                spans = self._spans(asked, seq, step.shared, len(asked.prompt))
                batch.spans += spans if self._description.causal else self._whole(spans)
            logits = context.decode(batch).logits
        assert logits is not None
        ends = list(accumulate(len(asked.reads) for asked in step.asked))
        return {
            question.name: question.answer(self._decision.probabilities(question.kind, len(question.options), rows))
            for question, rows in zip((asked.question for asked in step.asked), np.split(logits, ends), strict=False)
        }

    def _asked(self, state: Any, question: Question, sights: Sequence[Sight], adapters: Scales) -> Asked:
        title, count = f"question {short(question.name)}", len(question.options)
        if count > len(labels := self._decision.head.labels[question.kind]):
            raise InputError(f"{title} has {count} options, but this model takes {len(labels)} in a {question.kind}")
        if self._tagged and (state is None or not question.instructions):
            raise InputError(f"{title}: this model needs a state and instructions")
        layouts = [[sight.vision.family.frame[0], *sight.layout, sight.vision.family.frame[1]] for sight in sights]
        pieces = self._template.pieces(state, question, labels, layouts)
        tokens = [token for piece in pieces for token in piece.tokens]
        if len(tokens) > self._limit:
            raise ContextLengthError(f"the prompt of {title} has {len(tokens)} tokens, but the limit is {self._limit}")
        prompt = Prompt(with_tiles(tokens, sights), self._context.rules, adapters)
        if not self._tagged:
            return Asked(question, prompt, [(len(tokens), 0)], {len(tokens)})
        runs = list(zip(accumulate(len(p.tokens) for p in pieces), (_TAGS[p.mark] for p in pieces), strict=True))
        if [tag for _, tag in runs if tag] != [*[OPTION] * count, QUESTION]:
            raise TemplateError("the template for decisions must mark each option, and then the question")
        return Asked(question, prompt, runs, {end for end, tag in runs if tag})

    def _steps(self, asked: Sequence[Asked]) -> Iterator[Step]:
        context, causal = self._context, self._description.causal
        groups = defaultdict[bytes, list[Asked]](list)
        for each in asked:
            groups[each.prompt.keys[:_LEAST_SHARED].tobytes() if causal else b""].append(each)
        # A sequence reads one slot and writes another.
        most = min(context.sequences - 1, context.slots // 2 - 1)
        for group in groups.values():
            shared = _common(group) if causal and len(group) > 1 and most > 0 else 0
            lengths = [len(each.prompt) - shared for each in group]
            for pack in packs(lengths, min(context.micro_batch, context.size - shared), most):
                yield from self._fitted([group[index] for index in pack], shared)

    def _fitted(self, asked: Sequence[Asked], shared: int) -> Iterator[Step]:
        """Each sequence copies the last, partial page of the shared rows, for which a small context may lack room."""
        if shared + sum(len(each.prompt) - shared // PAGE * PAGE for each in asked) <= self._context.size:
            yield Step(asked, shared)
        elif len(asked) == 1:
            yield Step(asked, 0)
        else:
            yield from self._fitted(asked[::2], shared)
            yield from self._fitted(asked[1::2], shared)

    def _share(self, step: Step) -> None:
        """Leave nothing in memory but the step's shared rows. This comes first, as the last call may have failed."""
        context, first = self._context, step.asked[0]
        wanted = first.prompt.keys[: step.shared]
        kept = bool(step.shared) and np.array_equal(wanted, self._held)
        self._held = wanted if kept else _NOTHING
        for seq in range(kept, context.sequences):
            if context.length(seq):
                context.remove(seq)
        if step.shared and not kept:
            context.decode(Batch(self._spans(first, 0, 0, step.shared)))
            self._held = wanted

    def _spans(self, asked: Asked, seq: int, start: int, stop: int) -> list[Span]:
        spans = []
        for end, tag in asked.runs:
            if start < (last := min(end, stop)):
                piece = Batch()
                asked.prompt.add_rows(piece, seq, start, last, "last" if last in asked.reads else "none")
                spans += [replace(s, tags=np.full(s.rows, tag, np.int32)) if tag else s for s in piece.spans]
                start = last
        return spans

    def _whole(self, spans: list[Span]) -> list[Span]:
        """One span, as no row sees a later one. With pictures, that means looking the tokens up here."""
        if len(spans) == 1:
            return spans
        if self._tagged:
            raise UnsupportedError("a model that marks its options must be causal")
        trunk, rows, positions, following = self._description.trunk, [], [], 0
        for span in spans:
            if span.embeddings is None:
                found = unpacked(picked("rows", trunk.table, span.tokens or ())).floats() * trunk.network.token_scale
                rows.append(np.pad(found, ((0, 0), (0, self._description.input_width - trunk.table.width))))
            else:
                rows.append(span.embeddings)
            counted = token_positions(np.arange(following, following + span.rows))
            positions.append(counted if span.positions is None else span.positions)
            following = int(positions[-1].max()) + 1
        batch, last = Batch(), spans[-1]
        batch.add(embeddings=np.vstack(rows), seq=last.seqs, positions=np.vstack(positions), adapters=last.adapters)
        return batch.spans


def _common(group: Sequence[Asked]) -> int:
    """The rows that the prompts all start with, short of any that is tagged or read."""
    first = group[0].prompt
    count = min(min(each.runs[0][0], min(each.reads) - 1) for each in group)
    for each in group[1:]:
        if len(differing := np.flatnonzero(each.prompt.keys[:count] != first.keys[:count])):
            count = int(differing[0])
    return count if first.uncut(0, count) == count else 0
