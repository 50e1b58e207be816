"""The one kind of request that the engine serves, and the answers that it grows."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from plait.batch import Batch
from plait.engine.options import SamplingOptions
from plait.engine.prompt import Prompt
from plait.engine.results import FinishReason, LogProb, Piece, Reply, Timings, Usage
from plait.engine.sampling.adjusters import adjusters
from plait.engine.sampling.filters import Logits
from plait.engine.sampling.infill import Infill
from plait.engine.sampling.sampler import Sampler, Shortlist, log_probabilities
from plait.engine.scheduler import Task
from plait.engine.stops import IndentScanner, StopScanner
from plait.runtime.shortlist import SHORTLIST
from plait.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from plait.engine.grammar.matcher import Matcher
    from plait.engine.reading import Reader


class Request:
    """A prompt and how to continue it. Once it is submitted, only the engine's thread changes it.

    That thread calls `on_piece` for each piece, then `on_done` once, however the request ends. Both must be quick.
    `continuing` and `special` are as for `Tokenizer.decoder`. `grammar` is the options' constraint, compiled.
    `prompt_logprobs` is whole before the first piece comes.
    """

    def __init__(
        self,
        prompt: Prompt,
        options: SamplingOptions,
        tokenizer: Tokenizer,
        *,
        continuing: bool = True,
        special: bool = False,
        grammar: "Matcher | None" = None,
    ) -> None:
        assert bool(grammar) == bool(options.constraints)
        self.grammar = grammar
        self.prompt = prompt
        self.options = options
        self.tokenizer = tokenizer
        self.continuing = continuing
        self.special = special
        self.reader: Callable[[], Reader] | None = None  # for each answer of a chat that may reason or call tools
        self.boundaries: Sequence[int] = ()  # where the prompt's messages end; see `Task`
        self.on_piece: Callable[[Piece], object] | None = None
        self.on_done: Callable[[Request], object] | None = None

        self.pieces: list[Piece] = []
        self.prompt_logprobs: list[LogProb | None] | None = None if options.prompt_logprobs is None else [None]
        self._row_tokens = [] if options.prompt_logprobs is None else prompt.row_tokens()
        self.end_logprobs: dict[int, LogProb] = {}  # by answer, of the end token that no piece holds
        self.done = False
        self.error: BaseException | None = None
        self.cached_tokens = 0
        self.output_tokens = 0
        self.reasoning_tokens = 0
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        self.submitted_at = 0.0
        self.started_at: float | None = None
        self.first_token_at: float | None = None
        self.last_token_at = 0.0

    def reply(self, count: int | None = None, unfinished: FinishReason | None = None) -> Reply:
        """The first `count` pieces joined. An answer that they do not finish gets the reason `unfinished`."""
        pieces: list[list[Piece]] = [[] for _ in range(self.options.n)]
        for piece in self.pieces[:count]:
            pieces[piece.index].append(piece)
        choices = [self._joined(own, index, unfinished) for index, own in enumerate(pieces)]
        started = self.started_at or self.submitted_at
        first = self.first_token_at or started
        timings = Timings(started - self.submitted_at, first - started, max(self.last_token_at - first, 0.0))
        counts = self.cached_tokens, self.output_tokens, self.reasoning_tokens, self.prompt.image_rows
        usage = Usage(len(self.prompt), *counts, self.drafted_tokens, self.accepted_tokens)
        return Reply(choices, usage, timings, self.prompt_logprobs)

    def score(self, logits: Logits, start: int) -> None:
        """Add to `prompt_logprobs` what is new in the logits, [rows, vocabulary], of the rows from `start` on."""
        scores, alternatives = self.prompt_logprobs, self.options.prompt_logprobs
        assert scores is not None and alternatives is not None
        for row in range(len(scores), min(start + len(logits) + 1, len(self.prompt))):
            token = self._row_tokens[row]
            scores.append(None if token is None else self.logprob(logits[row - 1 - start], token, alternatives))

    def logprob(self, logits: Logits, token: int, alternatives: int) -> LogProb:
        spell = self.tokenizer.token_bytes
        (_, own), *top = log_probabilities(logits, token, alternatives)
        return LogProb(token, own, spell(token), tuple(LogProb(other, value, spell(other)) for other, value in top))

    def _joined(self, pieces: Sequence[Piece], index: int, unfinished: FinishReason | None) -> Piece:
        return Piece(
            "".join(piece.text for piece in pieces),
            [token for piece in pieces for token in piece.tokens],
            None if self.options.logprobs is None else [entry for piece in pieces for entry in piece.logprobs or ()],
            index,
            (pieces[-1].finish_reason if pieces else None) or unfinished,
            "".join(piece.reasoning for piece in pieces),
            tuple(call for piece in pieces for call in piece.tool_calls),
            pieces[-1].stop if pieces else None,
        )


class Answer(Task):
    """One of a request's `n` answers, as it is being written. `limit` is the most rows that it may store."""

    def __init__(self, request: Request, index: int, limit: int, vocab_size: int) -> None:
        adaptation = request.prompt.adaptation
        super().__init__(request.prompt.keys, (*adaptation.changes, *request.boundaries), adaptation.last.key)
        self.request = request
        self._index = index
        self._limit = limit
        options, tokenizer = request.options, request.tokenizer
        unwanted = (*tokenizer.vocabulary.suppressed, *(tokenizer.end_tokens if options.ignore_eos else ()))
        banned = [token for token in unwanted if token < vocab_size]
        self._grammar = request.grammar and request.grammar.copy()
        may_end = not (options.ignore_eos or self._grammar or options.logit_bias.get(tokenizer.eos or 0) == -np.inf)
        infill = Infill(tokenizer.token_bytes, tokenizer.end_tokens, tokenizer.eos if may_end else None)
        adjusting = adjusters(options, request.prompt.tokens, banned, tokenizer.token_bytes)
        self.sampler = Sampler(options, adjusting, index, self._grammar, infill)
        scored = options.logprobs is not None or options.prompt_logprobs is not None
        self._reader = reader = request.reader() if request.reader else None
        self.takes_shortlist = (
            not scored and not (reader and reader.budget is not None) and self.sampler.depth < SHORTLIST
        )
        # A grammar has matched the first token's space too, so it must stay.
        self._decoder = tokenizer.decoder(
            continuing=request.continuing or bool(self._grammar),
            special=request.special,
            shown=reader.shown if reader else (),
        )
        self._stops = StopScanner(options.stop)
        self._indents = IndentScanner(options.n_indent) if options.n_indent else None
        # A control token adds no text, so a stop string that names one is matched by id.
        markers = tokenizer.vocabulary.markers
        self._stop_tokens = {markers[stop].id: stop for stop in options.stop if stop in markers}
        self._end_tokens = tokenizer.end_tokens.union(self._stop_tokens)

    @property
    def scored_from(self) -> int | None:
        scores = self.request.prompt_logprobs
        return None if scores is None or len(scores) == len(self.prompt) else len(scores) - 1

    @property
    def lacking(self) -> int | None:
        missing = self.request.prompt.unencoded(self.stored)
        return min(missing.values()) if missing else None

    @property
    def most_guesses(self) -> int:
        """The guesses that the next step could use. It gives one token more than it checks."""
        left, most = self._limit - self.stored, self.request.options.max_tokens
        return (left if most is None else min(left, most - len(self.output))) - 1

    def row_tokens(self, start: int, stop: int) -> Sequence[int | None]:
        rows = len(self.prompt)
        generated = self.output[max(start - rows, 0) : max(stop - rows, 0)]
        return [*self.request.prompt.row_tokens(start, min(stop, rows)), *generated] if start < rows else generated

    def uncut(self, rows: int) -> int:
        return self.request.prompt.uncut(self.stored, self.stored + rows) - self.stored

    def add_rows(self, batch: Batch, rows: int) -> int:
        """Add the next rows to a step. Returns how many give logits: the last that is known, or all if scored."""
        start, stop, prompt_rows = self.stored, self.stored + rows, len(self.prompt)
        due = self.due(rows)
        if self.scored_from is not None:
            self.request.prompt.add_rows(batch, self.seq, start, stop, "all", due)
            return rows
        output = rows == self.pending
        if start < prompt_rows:
            self.request.prompt.add_rows(batch, self.seq, start, stop, "last" if output else "none", due)
        if stop > prompt_rows:
            first = max(start, prompt_rows)
            tokens = self.output[first - prompt_rows : stop - prompt_rows]
            snapshots = [row - first for row in due if row >= first] if due else None
            mix = self.request.prompt.adaptation.last
            batch.add(tokens, seq=self.seq, outputs="last" if output else "none", snapshots=snapshots, adapters=mix)
        return int(output)

    def add_guesses(self, batch: Batch, guesses: Sequence[int]) -> None:
        mix = self.request.prompt.adaptation.last
        batch.add(guesses, seq=self.seq, outputs="all", snapshots="all", adapters=mix)

    def extend(self, logits: Logits, shortlist: Shortlist | None = None) -> Piece:
        """Choose the next token."""
        request, options = self.request, self.request.options
        request.last_token_at = perf_counter()
        request.first_token_at = request.first_token_at or request.last_token_at
        if options.max_tokens == 0:
            return self.end("length")
        token = self.sampler.pick(self._within_budget(logits) if self._reader else logits, shortlist)
        request.output_tokens += 1
        if token in self._end_tokens:
            if options.logprobs is not None:
                request.end_logprobs[self._index] = request.logprob(logits, token, options.logprobs)
            piece = self.end("stop")
            piece.stop = piece.stop or self._stop_tokens.get(token)
            return piece
        self.output.append(token)
        logprobs = None if options.logprobs is None else [request.logprob(logits, token, options.logprobs)]
        piece, text = Piece("", [token], logprobs, self._index, None), self._decoder.push(token)
        if self._reader:
            request.reasoning_tokens += self._reader.count(token)
            text = self._reader.read(text, piece, last=False)
        piece.text = self._before_stops(text)
        if self._stops.found is not None or (self._grammar and self._grammar.finished):
            self._finish(piece, "stop")
        elif len(self.output) == options.max_tokens or self._has_enough_lines(text):
            self._finish(piece, "length")
        elif self.stored == self._limit:
            self._finish(piece, "context")
        return piece

    def end(self, reason: FinishReason) -> Piece:
        """The last piece, with no new token."""
        piece = Piece("", [], None if self.request.options.logprobs is None else [], self._index, None)
        self._finish(piece, reason)
        return piece

    def _finish(self, piece: Piece, reason: FinishReason) -> None:
        reader, text = self._reader, self._decoder.flush()
        piece.text += self._before_stops(reader.read(text, piece, last=True) if reader else text) + self._stops.flush()
        piece.stop = self._stops.found
        reason = reason if piece.stop is None else "stop"
        piece.finish_reason = "tool_calls" if reason == "stop" and reader and reader.calls else reason

    def _before_stops(self, text: str) -> str:
        return self._stops.push(self._indents.push(text) if self._indents else text)

    def _has_enough_lines(self, text: str) -> bool:
        """Whether the indented block has ended, or `text` ends a line after the time is up."""
        request, limit = self.request, self.request.options.t_max_predict_ms
        if self._indents and self._indents.ended:
            return True
        return limit > 0 and "\n" in text and (request.last_token_at - (request.first_token_at or 0)) * 1000 > limit

    def _within_budget(self, logits: Logits) -> Logits:
        """Once the reasoning has used up its budget, logits that allow nothing but its closing mark."""
        token = self._reader.due if self._reader else None
        if token is None or (self._grammar and not self._grammar.allows(token)):
            return logits
        forced = np.full_like(logits, -np.inf)
        forced[token] = 0
        return forced
