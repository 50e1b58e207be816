"""The step loop: runs the requests of any number of threads together, on one context."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, zip_longest
from time import perf_counter

from plait.batch import Batch
from plait.engine.encoding import Encodings
from plait.engine.request import Answer, Request
from plait.engine.results import Piece
from plait.engine.sampling.sampler import Shortlist
from plait.engine.scheduler import Scheduler
from plait.engine.speculation.loop import Speculation, Speculator, Turn
from plait.errors import ContextLengthError, InputError, LostError, PlaitError
from plait.runtime.context import Context
from plait.runtime.execute import Result

# A request whose rows are lost more often than this may be what kills the backend.
MOST_LOSSES = 3


@dataclass
class Counters:
    """Totals since the engine was made, and how many sequences it has now."""

    requests: int = 0
    steps: int = 0
    rows: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    drafts: int = 0  # runs of guesses that were checked
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    pauses: int = 0
    images: int = 0  # encoded, and not found in a cache
    running: int = 0
    waiting: int = 0
    pages: int = 0  # held after the last step, by running sequences and the prefix cache


class Engine:
    """Steps run on a thread that lives only while there is work.

    So Ctrl-C never lands inside a step that others share, and an idle engine costs nothing and can be collected.
    """

    def __init__(self, context: Context, max_sequences: int, speculation: Speculation) -> None:
        self._context = context
        self._limit = longest_sequence(context)
        self._vocab_size = context.description.vocab_size
        self._scheduler: Scheduler[Answer] = Scheduler(
            context, max_sequences, context.accelerated, speculation.drafters
        )
        self._speculator = Speculator(speculation, context, self._scheduler)
        self._answers: dict[Request, list[Answer]] = {}  # the unfinished ones
        self._counters = Counters()
        self._encodings = Encodings()
        self._owed = 0.0  # seconds of steps before pictures have their next turn
        self._inbox: deque[tuple[Callable[[Engine, Request], None], Request]] = deque()
        self._handover = threading.Lock()  # guards the next two
        self._awake = False
        self._closed = False
        self._working = threading.RLock()
        # The interpreter must not be torn down under a running step.
        weakref.finalize(self, _close_if_alive, weakref.ref(self))

    @property
    def counters(self) -> Counters:
        scheduler = self._scheduler
        return replace(
            self._counters,
            images=self._encodings.finished,
            pauses=scheduler.pauses,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
        )

    def check(self, request: Request) -> None:
        """Raise if the request could never be served."""
        rows, limit, vocab_size = len(request.prompt), self._limit, self._vocab_size
        if rows > limit:
            raise ContextLengthError(f"the prompt has {rows} tokens, but the context holds {limit}")
        if (token := max(request.options.logit_bias, default=0)) >= vocab_size:
            raise InputError(f"logit_bias names token {token}; the vocabulary has ids 0 to {vocab_size - 1}")

    def submit(self, *requests: Request) -> None:
        """Queue requests and return at once."""
        for request in requests:
            self.check(request)
            request.submitted_at = perf_counter()
        with self._handover:
            if self._closed:
                raise PlaitError("the model is closed")
            self._inbox.extend([(Engine._open, request) for request in requests])
            if not self._awake:
                threading.Thread(target=self._work, name="plait-engine", daemon=True).start()
                self._awake = True

    def cancel(self, request: Request) -> None:
        """End a request before the next step. This takes no lock, so a finalizer may call it."""
        if not request.done:
            self._inbox.append((Engine._cancel, request))

    def close(self) -> None:
        """Wait for the current step, fail what is unfinished and free the memory."""
        with self._handover:
            self._closed = True
        with self._working:
            self._context.close()
            self._speculator.close()
            self._encodings.forget()

    def _work(self) -> None:
        with self._working:
            while self._has_work():
                try:
                    while self._inbox:
                        action, request = self._inbox.popleft()
                        action(self, request)
                    if self._closed:
                        raise PlaitError("the model is closed")
                    if self._answers:
                        self._advance()
                # Nobody may be left waiting, whatever went wrong.
                except BaseException as error:
                    for request in list(self._answers):
                        self._conclude(request, error)

    def _has_work(self) -> bool:
        if self._answers:
            return True
        self._encodings.want(())
        with self._handover:
            self._awake = bool(self._inbox)
            return self._awake

    def _open(self, request: Request) -> None:
        self._counters.requests += 1
        self._answers[request] = answers = []
        for index in range(request.options.n):
            answers.append(Answer(request, index, self._limit, self._vocab_size))
            self._scheduler.add(answers[-1])

    def _cancel(self, request: Request) -> None:
        for answer in list(self._answers.get(request, ())):
            self._deliver(answer, answer.end("cancelled"))

    def _advance(self) -> None:
        """While there are both steps to run and pictures to encode, each gets half of the time."""
        started = perf_counter()
        if chunks := self._scheduler.plan():
            try:
                self._step(self._speculator.turns(chunks))
            except LostError as error:
                self._start_over(error)
        stepped = perf_counter()
        self._owed -= stepped - started
        if self._owed <= 0 or not chunks:
            self._owed = perf_counter() - stepped if self._encode(idle=not chunks) else 0.0

    def _start_over(self, error: LostError) -> None:
        """Answers go on as after a pause, by reading their prompts and their own output again."""
        self._speculator.abandon()
        self._scheduler.start_over()
        for answer in [answer for answer in self._scheduler.waiting if answer.losses > MOST_LOSSES]:
            self._conclude(answer.request, error)

    def _encode(self, idle: bool) -> bool:
        """One turn for the pictures that running answers lack, if any do. A prefix hit lacks none."""
        lacking = []
        for answer in self._scheduler.running.values():
            missing = answer.request.prompt.unencoded(answer.stored)
            if sights := [sight for sight in missing if not self._encodings.recall(sight)]:
                self._note_start(answer)
                lacking.append((answer.request, sights))
        self._encodings.want(sights[0] for _, sights in lacking)
        if lacking and (ended := self._encodings.advance(idle)):
            digest, outcome = ended
            for request, sights in lacking:
                for sight in (sight for sight in sights if sight.picture.digest == digest):
                    if isinstance(outcome, BaseException):
                        self._conclude(request, outcome)
                    else:
                        sight.rows = outcome
        return bool(lacking)

    def _step(self, turns: Sequence[Turn]) -> None:
        batch, started = Batch(), perf_counter()
        outputs = []
        for turn in turns:
            outputs.append(turn.answer.add_rows(batch, turn.rows) + len(turn.guesses))
            if turn.guesses:
                turn.answer.add_guesses(batch, turn.guesses)
            self._note_start(turn.answer)
        shortlist = self._context.shortlists and all(turn.answer.takes_shortlist for turn in turns)
        try:
            result = self._context.decode(batch, shortlist=shortlist)
        except LostError:
            raise
        except Exception as error:
            self._isolate(turns, error)
            return
        seconds = perf_counter() - started
        self._counters.steps += 1
        self._counters.rows += batch.rows
        pieces: list[tuple[Answer, Piece]] = []
        failures = []
        for turn, count, end in zip(turns, outputs, accumulate(outputs), strict=True):
            try:
                for piece in self._pieces(turn, result, range(end - count, end)):
                    pieces.append((turn.answer, piece))
            except Exception as error:
                failures.append((turn.answer.request, error))
        # Before any sequence can become a cache entry.
        self._speculator.settle(turns, seconds)
        self._counters.pages = self._context.pages_held
        self._counters.output_tokens += len(pieces)
        # Last of all, so that the threads this wakes get the GIL while the next step runs without it.
        for answer, piece in pieces:
            self._deliver(answer, piece)
        for request, failure in failures:
            self._conclude(request, failure)

    def _pieces(self, turn: Turn, result: Result, outputs: range) -> Iterator[Piece]:
        """Choose tokens just as without guesses. Each that matches its guess finds the next logits already made."""
        answer, request, guesses = turn.answer, turn.answer.request, turn.guesses
        assert result.logits is not None
        answer.stored += turn.rows
        if answer.scored_from is not None:
            request.score(result.logits[outputs.start : outputs.stop], answer.stored - len(outputs))
        if answer.pending:
            return
        request.drafted_tokens += len(guesses)
        self._counters.drafted_tokens += len(guesses)
        self._counters.drafts += bool(guesses)
        for row, guess in zip_longest(outputs[-1 - len(guesses) :], guesses):
            listed = None if result.tokens is None else Shortlist(result.tokens[row], self._vocab_size)
            yield (piece := answer.extend(result.logits[row], listed))
            if piece.finish_reason or piece.tokens != [guess]:
                return
            answer.stored += 1
            request.accepted_tokens += 1
            self._counters.accepted_tokens += 1

    def _note_start(self, answer: Answer) -> None:
        if answer.request.started_at is not None:
            return
        answer.request.started_at = perf_counter()
        answer.request.cached_tokens = answer.stored
        self._counters.prompt_tokens += len(answer.prompt)
        self._counters.cached_tokens += answer.stored

    def _isolate(self, turns: Sequence[Turn], error: Exception) -> None:
        """A failed step changes nothing, so its parts can be tried alone, with no guesses, to find who is to blame."""
        self._speculator.abandon()
        if len(turns) == 1 and not turns[0].guesses:
            self._conclude(turns[0].answer.request, error)
            return
        for turn in turns:
            if not turn.answer.request.done:
                self._step([replace(turn, guesses=())])

    def _deliver(self, answer: Answer, piece: Piece) -> None:
        request = answer.request
        if request.done:
            return
        request.pieces.append(piece)
        if request.on_piece is not None:
            try:
                request.on_piece(piece)
            except Exception as error:
                self._conclude(request, error)
                return
        if piece.finish_reason:
            self._scheduler.remove(answer)
            self._answers[request].remove(answer)
            if not self._answers[request]:
                self._conclude(request)

    def _conclude(self, request: Request, error: BaseException | None = None) -> None:
        if request.done:
            return
        request.error, request.done = error, True
        request.prompt.release()
        try:
            for answer in self._answers.pop(request):
                self._scheduler.remove(answer)
        finally:
            # The callback was the only way to reach the caller, so its failure has nowhere to go.
            with suppress(Exception):
                if request.on_done is not None:
                    request.on_done(request)


def longest_sequence(context: Context) -> int:
    """A model with learned positions cannot use a larger context for one sequence."""
    return min(context.size, context.description.max_position or context.size)


def _close_if_alive(reference: "weakref.ref[Engine]") -> None:
    if (engine := reference()) is not None:
        engine.close()
