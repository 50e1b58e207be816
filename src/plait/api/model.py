"""`Model`: a loaded model, as a Python user sees it. Generating is here, and the rest in its base classes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, overload

from plait.api.loaded import each
from plait.api.scoring import Scoring
from plait.engine.adapting import Scales
from plait.engine.options import SamplingOptions
from plait.engine.progress import progress_bar
from plait.engine.prompt import Prompt, PromptLike, prompt_parts, with_tiles
from plait.engine.request import Request
from plait.engine.results import Reply
from plait.engine.waiting import Stream, complete
from plait.errors import FileError, PlaitError, UnsupportedError
from plait.runtime.checks import whole

if TYPE_CHECKING:
    from plait.engine.chat import ChatPrompt, Prompter
    from plait.engine.grammar.matcher import Compiler
    from plait.text.chat import ChatTemplate

Messages = Sequence[Mapping[str, Any]]
CHAT_OPTIONS = ("tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs", "prefill", "reasoning_budget")


class Model(Scoring):
    """A loaded model; `load` makes one. Any number of threads may call it, and their requests are batched together.

    `options` are those of `SamplingOptions`, and `adapters`; see docs/sampling.md and docs/adapters.md.
    """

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
        return self._run_many(each("prompts", prompts, self._requests(**options)))

    def chat_many(self, conversations: Iterable[Messages], **options: Any) -> list[Reply]:
        """`chat` for each conversation, batched, in order. All are checked before any is run."""
        return self._run_many(each("conversations", conversations, self._chat_requests(**options)))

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
            use = "decisions" if self.description.decision else "embedding or reranking"
            raise UnsupportedError(f"{self.name} cannot generate text: it is a model for {use}")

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
