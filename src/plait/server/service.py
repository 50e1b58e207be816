"""The model as the routes see it: nothing here blocks the event loop."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import numpy as np
from fastapi import Depends
from fastapi import Request as HttpRequest

from plait.api import Model
from plait.engine.adapting import Scales
from plait.engine.embedding import Floats, packs
from plait.engine.options import SamplingOptions
from plait.engine.request import Request
from plait.errors import ContextLengthError, InputError
from plait.media.parts import with_images
from plait.media.picture import Picture
from plait.runtime.checks import whole
from plait.server.adapters import Adapters
from plait.server.generation import Bell, Generation
from plait.server.job import Chat, Job, opened
from plait.server.settings import (
    CHARACTERS_ALWAYS_READ,
    CHARACTERS_PER_TOKEN,
    MAX_ANSWERS,
    MAX_IMAGES,
    MAX_INPUTS,
    MAX_LOGPROBS,
    Settings,
)

if TYPE_CHECKING:
    from plait.engine.deciding import Inquiry

T = TypeVar("T")

# Enough that one slow template or long prompt holds up nobody else.
WORKERS = 4
# Between such shares of an embedding request, others get a turn and a client that has left is dropped.
EMBEDDING_ROWS = 1024
# A request's own replaces the server's, whichever kinds they are.
_CONSTRAINTS = ("json_mode", "json_schema", "regex", "grammar")


class Service:
    def __init__(self, model: Model, settings: Settings, adapters: Adapters) -> None:
        self.model = model
        self.adapters = adapters
        self.settings = settings
        self.name = settings.alias or model.name
        self.started = int(time.time())
        self.bell = Bell()
        self._workers = ThreadPoolExecutor(WORKERS, "plait-worker")
        self._embedding = ThreadPoolExecutor(1, "plait-embedding")

    async def work(self, function: Callable[[], T]) -> T:
        """Run something slow, such as tokenizing, on a worker thread."""
        return await asyncio.get_running_loop().run_in_executor(self._workers, function)

    async def prepare(self, job: Job) -> list[Request]:
        """The engine's requests, rendered, tokenized and checked, but not started."""
        return await self.work(lambda: self._requests(job))

    async def start(self, job: Job) -> Generation:
        """Whatever is wrong with the job is raised here, before a response begins."""
        return Generation(self.model.engine, await self.prepare(job), self.bell)

    async def embed(self, inputs: Sequence[str | list[int]], *, truncate: bool = False) -> tuple[Floats, int]:
        """The vectors of texts or lists of token ids, not normalised, and how many tokens they had."""
        whole("the number of inputs", len(inputs), 1, MAX_INPUTS)
        items = await self.work(lambda: self.model.embedding_inputs(inputs, truncate=truncate))
        lengths = [len(item.tokens) for item in items]
        vectors = np.empty((len(items), self.model.description.hidden_width), np.float32)
        embed = partial(
            self.model.embed, pooling=self.settings.pooling, normalize=False, adapters=self.adapters.scales()
        )
        for share in packs(lengths, EMBEDDING_ROWS, MAX_INPUTS):
            tokens = [items[index].tokens for index in share]
            vectors[share] = await asyncio.get_running_loop().run_in_executor(self._embedding, embed, tokens)
        return vectors, sum(lengths)

    async def count(self, chat: Chat) -> int:
        """The tokens of a conversation's prompt, even if they would not fit the context."""
        keywords = self.chat_keywords(chat)
        return await self.work(lambda: len(self.model.chat_prompt(opened(chat).messages, **keywords).tokens))

    async def rerank(self, query: str, documents: Sequence[str], *, truncate: bool = False) -> tuple[Floats, int]:
        """Each document's raw score, under the first label if there are several, and how many tokens were read."""
        whole("the number of documents", len(documents), 1, MAX_INPUTS)
        items = await self.work(lambda: self.model.reranking_inputs(query, documents, truncate=truncate))
        lengths = [len(item.tokens) for item in items]
        scores = np.empty(len(items), np.float32)
        rerank = partial(self.model.rerank, query, truncate=truncate, adapters=self.adapters.scales())
        for share in packs(lengths, EMBEDDING_ROWS, MAX_INPUTS):
            score = partial(rerank, [documents[index] for index in share])
            found = await asyncio.get_running_loop().run_in_executor(self._embedding, score)
            scores[share] = found.reshape(len(share), -1)[:, 0]
        return scores, sum(lengths)

    async def decide(
        self, state: object, questions: Mapping[str, Any], pictures: Sequence[Picture]
    ) -> tuple[dict[str, Any], int]:
        """The answers by their questions' names, and how many tokens the prompts had."""

        def check() -> "Inquiry":
            self._check_size(len(repr(state)) + max(map(len, map(repr, questions.values())), default=0))
            self.model.check_room(pictures)
            return self.model.inquiry(state, questions, images=pictures, adapters=self.adapters.scales())

        inquiry, answers = await self.work(check), {}
        for step in inquiry.steps:
            answers.update(
                await asyncio.get_running_loop().run_in_executor(self._embedding, self.model.decider.run, step)
            )
        return {name: answers[name] for name in inquiry.names}, inquiry.tokens

    def chat_keywords(self, chat: Chat) -> dict[str, Any]:
        """What `Model.chat_request` and `Model.chat_prompt` take besides the messages."""
        return _given(
            {
                "tools": chat.tools,
                "tool_choice": chat.tool_choice,
                "parallel_tool_calls": chat.parallel_tool_calls,
                "prefill": chat.prefill,
                "chat_template_kwargs": {**self.settings.template_kwargs, **chat.template_kwargs},
            }
        )

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)
        self._embedding.shutdown(cancel_futures=True)

    def _requests(self, job: Job) -> list[Request]:
        options, defaults = _given(job.options), self.settings.options
        adapters = self.adapters.scales(options.pop("lora", None))
        if not options.keys().isdisjoint(_CONSTRAINTS):
            defaults = {name: value for name, value in defaults.items() if name not in _CONSTRAINTS}
        options = {**defaults, **options}
        if not job.prompts:
            raise InputError("there is no prompt")
        answers = len(job.prompts) * whole("n", options.get("n", 1), 1, MAX_ANSWERS)
        if answers > MAX_ANSWERS:
            raise InputError(f"the request asks for {answers} answers (prompts times n); the limit is {MAX_ANSWERS}")
        if options.get("logprobs") is not None:
            whole("the number of log-probabilities", options["logprobs"], 0, MAX_LOGPROBS)
        prompts = [opened(prompt) if isinstance(prompt, Chat) else prompt for prompt in job.prompts]
        pictures = [_pictures(prompt) for prompt in prompts]
        whole("the number of images", sum(map(len, pictures)), 0, MAX_IMAGES)
        self._check_size(max(map(_size, prompts)))
        checked = self.model.options(options)
        for together in pictures:
            self.model.check_room(together)
        requests = [
            self._chat_request(prompt, checked, adapters)
            if isinstance(prompt, Chat)
            else self.model.request(prompt, checked, adapters=adapters)
            for prompt in prompts
        ]
        for request in requests:
            request.special = request.special or job.special
        return requests

    def _check_size(self, size: int) -> None:
        context = self.model.context_size
        if size > max(context * CHARACTERS_PER_TOKEN, CHARACTERS_ALWAYS_READ):
            raise ContextLengthError(f"the prompt has {size} characters or ids, but the context holds {context} tokens")

    def _chat_request(self, chat: Chat, options: SamplingOptions, adapters: Scales) -> Request:
        budget = self.settings.reasoning_budget if chat.reasoning_budget is None else chat.reasoning_budget
        keywords = self.chat_keywords(chat)
        request = self.model.chat_request(
            chat.messages, options, adapters=adapters, reasoning_budget=budget, **keywords
        )
        if chat.unparsed and request.reader:
            if chat.tools or budget is not None:
                raise InputError('reasoning_format "none" cannot be used with tools or a reasoning budget')
            request.reader, request.special = None, True
        return request


def _pictures(prompt: object) -> list[Picture]:
    """Those of an opened chat, or of a list of parts."""
    parts = list(prompt) if isinstance(prompt, list) else []
    if isinstance(prompt, Chat):
        with_images(prompt.messages, lambda picture, _: parts.append(picture))
    return [part for part in parts if isinstance(part, Picture)]


def _size(prompt: object) -> int:
    """Roughly, a prompt's characters and token ids. An opened picture's bytes do not count."""
    if isinstance(prompt, Chat):
        return len(repr(prompt))
    if isinstance(prompt, list):
        return len(prompt) + sum(len(part) for part in prompt if isinstance(part, str))
    return len(prompt) if isinstance(prompt, str) else 0


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


async def _service(request: HttpRequest) -> Service:
    service: Service = request.app.state.service
    return service


Served = Annotated[Service, Depends(_service)]
