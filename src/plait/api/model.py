"""`Model`: a loaded model, as a Python user sees it."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, get_args, overload
from weakref import WeakSet

from plait.adapter import Adapter, Mix
from plait.backends.base import Backend
from plait.engine.adapting import Scales
from plait.engine.embedding import Embedder, Floats, Item, Pooling, normalized
from plait.engine.engine import Engine, longest_sequence
from plait.engine.images import Eyes
from plait.engine.options import SamplingOptions
from plait.engine.progress import progress_bar
from plait.engine.prompt import Prompt, PromptLike, prompt_parts, with_tiles
from plait.engine.request import Request
from plait.engine.results import Reply
from plait.engine.waiting import Stream, complete
from plait.errors import ContextLengthError, FileError, InputError, PlaitError, UnsupportedError
from plait.formats import Checkpoint
from plait.media.picture import Picture
from plait.models import Description
from plait.runtime.checks import whole
from plait.runtime.context import Context
from plait.text.tokenizer import Tokenizer, all_below

if TYPE_CHECKING:
    from plait.api.drafters import Drafters
    from plait.engine.chat import ChatPrompt, Prompter
    from plait.engine.grammar.matcher import Compiler
    from plait.text.chat import ChatTemplate

Messages = Sequence[Mapping[str, Any]]
T = TypeVar("T")
R = TypeVar("R")

# Finished sequences that the prefix cache has ids for, even while `max_sequences` others run.
CACHED_SEQUENCES = 64
CHAT_OPTIONS = ("tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs", "prefill", "reasoning_budget")


@dataclass(frozen=True)
class Setup:
    """The arguments of `load` that outlive it."""

    context_size: int | None
    micro_batch: int
    kv_type: str
    max_sequences: int
    chat_template: str | None
    quiet: bool


def read_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    if checkpoint.kind == "hf":
        return Tokenizer.from_folder(checkpoint.path)
    return Tokenizer.from_gguf(checkpoint.metadata, str(checkpoint.path))


def notice(line: str) -> None:
    print(f"plait: {line}", file=sys.stderr, flush=True)


class Model:
    """A loaded model; `load` makes one. Any number of threads may call it, and their requests are batched together.

    `options` are those of `SamplingOptions`, and `adapters`; see docs/sampling.md and docs/adapters.md.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        description: Description,
        backend: Backend,
        eyes: Eyes,
        drafters: "Drafters",
        setup: Setup,
    ) -> None:
        self.name = checkpoint.name
        self.description = description
        self.backend = backend
        self._config = checkpoint.metadata if checkpoint.kind == "hf" else {}
        try:
            self._tokenizer: Tokenizer | PlaitError = read_tokenizer(checkpoint)
        except PlaitError as error:
            self._tokenizer = error.with_traceback(None)
        self._eyes = eyes
        self._setup = setup
        self._contexts: WeakSet[Context] = WeakSet()
        self._adapters: WeakSet[Adapter] = WeakSet()
        self._lock = threading.Lock()  # keeps a new context or adapter from slipping past `close`
        self._closed = False
        self._context = self._new_context(setup, setup.max_sequences + CACHED_SEQUENCES, None, drafters.share)
        if description.generates and not backend.remote:
            self._context.prepare()
        self.context_size = longest_sequence(self._context)
        self.engine = Engine(self._context, setup.max_sequences, drafters.start(self._context))

    @property
    def tokenizer(self) -> Tokenizer:
        """A tokenizer that cannot be read raises here, not in `load`, as `context` works without one."""
        if isinstance(self._tokenizer, PlaitError):
            raise copy(self._tokenizer)
        return self._tokenizer

    @property
    def reads_images(self) -> bool:
        """Whether it has a vision encoder that plait can run. For a model from the hub, asking may download that."""
        return self._eyes.usable

    def check_images(self, images: Iterable[object]) -> None:
        """Raise what a prompt with these pictures would."""
        _each("images", images, lambda image: self._eyes.look(Picture.of(image)))

    def check_room(self, pictures: Iterable[Picture]) -> None:
        """Raise if their headers show that one prompt cannot hold these pictures, which saves decoding them."""
        if (rows := sum(map(self._eyes.fewest_rows, pictures))) > self.context_size:
            raise ContextLengthError(
                f"the prompt's images take {rows} tokens, but the context holds {self.context_size}"
            )

    @property
    def defaults(self) -> SamplingOptions:
        return self.options({})

    def options(self, given: Mapping[str, object]) -> SamplingOptions:
        """The given options, checked, over the defaults in the model's files."""
        own = {name: value for name, value in self.description.sampling.items() if given.get(name) is None}
        try:
            defaults = SamplingOptions().updated(own)
        except PlaitError as error:
            raise FileError(f"{self.name} sets a default that you must override: {error}") from None
        return defaults.updated(given)

    @cached_property
    def template(self) -> "ChatTemplate":
        from plait.text.chat import ChatTemplate

        return ChatTemplate(self.tokenizer, self._setup.chat_template)

    def tokenize(self, text: str, *, add_special: bool = True, parse_special: bool = True) -> list[int]:
        """`add_special` adds the model's BOS or the like; `parse_special` reads control markers as their tokens."""
        return self.tokenizer.encode(text, add_special=add_special, parse_special=parse_special)

    def detokenize(self, ids: Iterable[int], *, special: bool = True) -> str:
        """The reverse of `tokenize`. `special=False` leaves control markers out."""
        tokenizer, last = self.tokenizer, max(self.description.vocab_size, self.tokenizer.size) - 1
        if isinstance(ids, list) and all_below(ids, tokenizer.size):
            return tokenizer.decode(ids, special=special)
        checked = _each("ids", ids, lambda token: whole("a token", token, 0, last))
        return tokenizer.decode([token for token in checked if token < tokenizer.size], special=special)

    @overload
    def generate(self, prompt: PromptLike, *, stream: Literal[False] = False, **options: Any) -> Reply: ...
    @overload
    def generate(self, prompt: PromptLike, *, stream: Literal[True], **options: Any) -> Stream: ...
    def generate(self, prompt: PromptLike, *, stream: bool = False, **options: Any) -> Reply | Stream:
        """Continue text, token ids, or a list mixing those with pictures and arrays of [rows, input width]."""
        return self._run(self._requests(**options)(prompt), stream)

    @overload
    def chat(self, messages: Messages, *, stream: Literal[False] = False, **options: Any) -> Reply: ...
    @overload
    def chat(self, messages: Messages, *, stream: Literal[True], **options: Any) -> Stream: ...
    def chat(self, messages: Messages, *, stream: bool = False, **options: Any) -> Reply | Stream:
        """Write the assistant's next message. See docs/tools.md for `tools` and the other `CHAT_OPTIONS`."""
        return self._run(self._chat_requests(**options)(messages), stream)

    def generate_many(self, prompts: Iterable[PromptLike], **options: Any) -> list[Reply]:
        """`generate` for each prompt, batched, in order. All are checked before any is run."""
        return self._run_many(_each("prompts", prompts, self._requests(**options)))

    def chat_many(self, conversations: Iterable[Messages], **options: Any) -> list[Reply]:
        """`chat` for each conversation, batched, in order. All are checked before any is run."""
        return self._run_many(_each("conversations", conversations, self._chat_requests(**options)))

    def request(
        self, prompt: PromptLike, options: SamplingOptions, *, adapters: Scales | None = None, continuing: bool = True
    ) -> Request:
        """A checked request, for callers that hand it to `engine` themselves."""
        self._check_generates()
        rows = Prompt(prompt_parts(prompt, self.tokenizer, self._eyes), self._context.rules, self._scales(adapters))
        grammar = self._grammars.matcher(options) if options.constraints else None
        request = Request(rows, options, self.tokenizer, grammar=grammar, continuing=continuing)
        self.engine.check(request)
        return request

    def chat_request(
        self,
        messages: Messages,
        options: SamplingOptions,
        *,
        adapters: Scales | None = None,
        reasoning_budget: int | None = None,
        **chat: Any,
    ) -> Request:
        """`request` for a conversation. The other keywords are those of `chat_prompt`."""
        budget = None if reasoning_budget is None else whole("reasoning_budget", reasoning_budget, 0)
        prompt = self.chat_prompt(messages, **chat)
        options = prompt.constrained(options, self.tokenizer, lambda tried: self._grammars.matcher(tried))
        parts = with_tiles(prompt.tokens, prompt.sights)
        request = self.request(parts, options, adapters=adapters, continuing=prompt.continuing)
        request.reader = prompt.reader(self.tokenizer, budget)
        request.boundaries = prompt.boundaries(self.tokenizer)
        return request

    def chat_prompt(self, messages: Messages, **chat: Any) -> "ChatPrompt":
        """The prompt that `chat` would run, as `tokens` and `text`. See docs/tools.md for the keywords."""
        self._check_generates()
        return self._prompter.prompt(messages, **chat)

    def embed(
        self,
        texts: str | Iterable[str | list[int]],
        *,
        pooling: Pooling | None = None,
        normalize: bool | None = None,
        truncate: bool = False,
        adapters: Scales | None = None,
    ) -> Floats:
        """float32 [texts, width]. `pooling` and `normalize` default to the model's own, else "last" and True."""
        own = self.description.pooling
        if pooling is None and own == "rank":
            raise UnsupportedError(f"{self.name} is a reranker: rerank with it, or name a pooling to embed anyway")
        chosen: Any = ("last" if own == "none" else own) if pooling is None else pooling
        if chosen not in get_args(Pooling):
            raise InputError(f'pooling must be "mean", "cls" or "last", not {pooling!r}')
        scales, listed = self._scales(adapters), [texts] if isinstance(texts, str) else texts
        items = [item.adapted(scales) for item in self.embedding_inputs(listed, truncate=truncate)]
        with progress_bar("Embedding", len(items), shown=not self._setup.quiet, delay=1) as advance:
            vectors = self._embedder.embed(items, chosen, advance)
        return normalized(vectors) if (self.description.normalize if normalize is None else normalize) else vectors

    def embedding_inputs(self, texts: Iterable[str | list[int]], *, truncate: bool = False) -> list[Item]:
        """What `embed` would read for each text or list of token ids, checked."""
        embedder = self._embedder
        return _each("texts", texts, lambda text: embedder.text(text, truncate))

    def rerank(
        self, query: str, documents: Iterable[str], *, truncate: bool = False, adapters: Scales | None = None
    ) -> Floats:
        """Each document's raw score for the query, in the order given. Higher is more relevant."""
        scales = self._scales(adapters)
        items = [item.adapted(scales) for item in self.reranking_inputs(query, documents, truncate=truncate)]
        with progress_bar("Reranking", len(items), shown=not self._setup.quiet, delay=1) as advance:
            return self._embedder.score(items, advance)

    def reranking_inputs(self, query: str, documents: Iterable[str], *, truncate: bool = False) -> list[Item]:
        """What `rerank` would read for each document, checked."""
        if self.description.pooling != "rank":
            raise UnsupportedError(f"{self.name} is not a reranker: it has no classification head")
        embedder = self._embedder
        return _each("documents", documents, lambda document: embedder.pair(query, document, truncate))

    def context(
        self,
        size: int | None = None,
        micro_batch: int | None = None,
        kv_type: str | None = None,
        sequences: int = 256,
        slots: int | None = None,
    ) -> Context:
        """Memory of your own, to `decode` batches in. `size` counts rows over all sequences. Defaults are `load`'s."""
        given: dict[str, Any] = {"context_size": size, "micro_batch": micro_batch, "kv_type": kv_type}
        setup = replace(self._setup, **{name: value for name, value in given.items() if value is not None})
        return self._new_context(setup, sequences, slots)

    def _new_context(self, setup: Setup, sequences: int, slots: int | None, share: float = 1.0) -> Context:
        with self._lock:
            if self._closed:
                raise PlaitError("the model is closed")
            context = Context(
                self.description,
                self.backend,
                size=setup.context_size,
                micro_batch=setup.micro_batch,
                kv_type=setup.kv_type,
                sequences=sequences,
                slots=slots,
                share=share,
                notify=None if setup.quiet else notice,
            )
            self._contexts.add(context)
        return context

    def load_adapter(self, source: str | os.PathLike[str], *, layers: Iterable[int] | None = None) -> Adapter:
        """A LoRA or a control vector, from a GGUF file, a PEFT folder or a hub name. Its `close` unloads it.

        `layers` keeps only a control vector's directions for those layers.
        """
        from plait.models.adapter_files.loading import load_adapter

        adapter = load_adapter(source, self.description, self._config, layers)
        with self._lock:
            if self._closed:
                raise PlaitError("the model is closed")
            self._adapters.add(adapter)
        return adapter

    def close(self) -> None:
        """Fail the requests that are still running, and free the weights, the adapters and every context's memory."""
        with self._lock:
            self._closed = True
        self.engine.close()
        for context in list(self._contexts):
            context.close()
        for adapter in list(self._adapters):
            adapter.close()
        self.backend.close()
        self._eyes.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Model {self.name} ({self.description.architecture}), context {self.context_size}>"

    @cached_property
    def _embedder(self) -> Embedder:
        # A decoder stores what it embeds, which must not disturb the engine's sequences.
        context = self.context(self._context.size) if self.description.causal else self._context
        limit = min(longest_sequence(context), self._setup.context_size or self.description.max_length)
        return Embedder(context, self.tokenizer, limit)

    @cached_property
    def _grammars(self) -> "Compiler":
        from plait.engine.grammar.matcher import Compiler

        return Compiler(self.tokenizer, self.description.vocab_size)

    @cached_property
    def _prompter(self) -> "Prompter":
        from plait.engine.chat import Prompter

        return Prompter(self.template, self._eyes, count_settled=self._context.snapshots > 0)

    def _check_generates(self) -> None:
        if not self.description.generates:
            raise UnsupportedError(f"{self.name} cannot generate text: it is a model for embedding or reranking")

    def _scales(self, adapters: Scales | None) -> Scales:
        """Checked, and copied, so that the caller may change the dict."""
        if adapters is None:
            return {}
        if self._closed:
            raise PlaitError("the model is closed")
        Mix(adapters)
        if foreign := [adapter for adapter in adapters if adapter not in self._adapters]:
            raise InputError(f"the adapter {foreign[0].name!r} belongs to another model; load it with this one")
        return dict(adapters)

    def _requests(self, adapters: Scales | None = None, **options: Any) -> Callable[[PromptLike], Request]:
        sampling, scales = self.options(options), self._scales(adapters)
        return lambda prompt: self.request(prompt, sampling, adapters=scales or None)

    def _chat_requests(self, adapters: Scales | None = None, **options: Any) -> Callable[[Messages], Request]:
        self._check_generates()
        chat = {name: options.pop(name) for name in CHAT_OPTIONS if name in options}
        sampling, scales = self.options(options), self._scales(adapters)
        return lambda messages: self.chat_request(messages, sampling, adapters=scales or None, **chat)

    def _run(self, request: Request, stream: bool) -> Reply | Stream:
        return Stream(self.engine, request) if stream else complete(self.engine, [request], 1, lambda count: None)[0]

    def _run_many(self, requests: Sequence[Request]) -> list[Reply]:
        with progress_bar("Generating", len(requests), shown=not self._setup.quiet) as advance:
            return complete(self.engine, requests, self._setup.max_sequences, advance)


def _each(name: str, values: Iterable[T], make: Callable[[T], R]) -> list[R]:
    """`make` of each value. An error says which one it is about."""
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"{name} must be a list, not {type(values).__name__}")
    made = []
    for index, value in enumerate(values):
        try:
            made.append(make(value))
        except (InputError, FileError) as error:
            raise type(error)(f"{name}[{index}]: {error}") from None
    return made
