"""The one kind of request that the engine serves, and the answers that it grows."""

from collections.abc import Callable, Sequence
from time import perf_counter

from plait.batch import Batch
from plait.engine.options import SamplingOptions
from plait.engine.prompt import Prompt
from plait.engine.results import FinishReason, LogProb, Piece, Reply, Timings, Usage
from plait.engine.sampling.adjusters import adjusters
from plait.engine.sampling.filters import Logits
from plait.engine.sampling.sampler import Sampler, Shortlist, log_probabilities
from plait.engine.scheduler import Task
from plait.engine.stops import StopScanner
from plait.runtime.shortlist import SHORTLIST
from plait.text.tokenizer import Tokenizer


class Request:
    """A prompt and how to continue it. Once it is submitted, only the engine's thread changes it.

    That thread calls `on_piece` for each piece, then `on_done` once, however the request ends. Both must be quick.
    `continuing` and `special` are as for `Tokenizer.decoder`.
    """

    def __init__(
        self,
        prompt: Prompt,
        options: SamplingOptions,
        tokenizer: Tokenizer,
        *,
        continuing: bool = True,
        special: bool = False,
    ) -> None:
        self.prompt = prompt
        self.options = options
        self.tokenizer = tokenizer
        self.continuing = continuing
        self.special = special
        self.on_piece: Callable[[Piece], object] | None = None
        self.on_done: Callable[[Request], object] | None = None

        self.pieces: list[Piece] = []
        self.done = False
        self.error: BaseException | None = None
        self.cached_tokens = 0
        self.output_tokens = 0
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
        return Reply(choices, Usage(len(self.prompt), self.cached_tokens, self.output_tokens), timings)

    def _joined(self, pieces: Sequence[Piece], index: int, unfinished: FinishReason | None) -> Piece:
        return Piece(
            "".join(piece.text for piece in pieces),
            [token for piece in pieces for token in piece.tokens],
            None if self.options.logprobs is None else [entry for piece in pieces for entry in piece.logprobs or ()],
            index,
            (pieces[-1].finish_reason if pieces else None) or unfinished,
        )


class Answer(Task):
    """One of a request's `n` answers, as it is being written. `limit` is the most rows that it may store."""

    def __init__(self, request: Request, index: int, limit: int, vocab_size: int) -> None:
        super().__init__(request.prompt.keys)
        self.request = request
        self._index = index
        self._limit = limit
        options, tokenizer = request.options, request.tokenizer
        banned = [token for token in tokenizer.end_tokens if options.ignore_eos and token < vocab_size]
        self._sampler = Sampler(
            options, adjusters(options, request.prompt.tokens, banned, tokenizer.token_bytes), index
        )
        self.takes_shortlist = options.logprobs is None and self._sampler.depth < SHORTLIST
        self._decoder = tokenizer.decoder(continuing=request.continuing, special=request.special)
        self._stops = StopScanner(options.stop)
        # A control token adds no text, so a stop string that names one is matched by id.
        markers = tokenizer.vocabulary.markers
        self._end_tokens = tokenizer.end_tokens.union(markers[stop].id for stop in options.stop if stop in markers)

    def add_rows(self, batch: Batch, rows: int) -> None:
        """Add the next rows to a step, asking for logits if they are the last that are known."""
        start, stop, prompt_rows = self.stored, self.stored + rows, len(self.prompt)
        output = rows == self.pending
        if start < prompt_rows:
            self.request.prompt.add_rows(batch, self.seq, start, stop, output=output)
        if stop > prompt_rows:
            tokens = self.output[max(start - prompt_rows, 0) : stop - prompt_rows]
            batch.add(tokens, seq=self.seq, outputs="last" if output else "none")

    def extend(self, logits: Logits, shortlist: Shortlist | None = None) -> Piece:
        """Choose the next token."""
        request, options = self.request, self.request.options
        request.last_token_at = perf_counter()
        request.first_token_at = request.first_token_at or request.last_token_at
        if options.max_tokens == 0:
            return self.end("length")
        token = self._sampler.pick(logits, shortlist)
        request.output_tokens += 1
        if token in self._end_tokens:
            return self.end("stop")
        self.output.append(token)
        logprobs = None if options.logprobs is None else [self._logprob(logits, token, options.logprobs)]
        piece = Piece(self._stops.push(self._decoder.push(token)), [token], logprobs, self._index, None)
        if self._stops.found is not None:
            piece.finish_reason = "stop"
        elif len(self.output) == options.max_tokens:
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
        piece.text += self._stops.push(self._decoder.flush()) + self._stops.flush()
        piece.finish_reason = reason if self._stops.found is None else "stop"

    def _logprob(self, logits: Logits, token: int, alternatives: int) -> LogProb:
        spell = self.request.tokenizer.token_bytes
        (_, own), *top = log_probabilities(logits, token, alternatives)
        return LogProb(token, own, spell(token), tuple(LogProb(other, value, spell(other)) for other, value in top))
