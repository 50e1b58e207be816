"""What a loaded model owns: its weights, tokenizer, contexts, adapters and engine."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self, TypeVar
from weakref import WeakSet

from plait.adapter import Adapter, Mix
from plait.backends.base import Backend
from plait.engine.adapting import Scales
from plait.engine.engine import Engine, longest_sequence
from plait.engine.images import Eyes
from plait.errors import ContextLengthError, FileError, InputError, PlaitError
from plait.formats import Checkpoint
from plait.media.picture import Picture
from plait.models import Description
from plait.runtime.checks import whole
from plait.runtime.context import Context
from plait.text.decoding import id_array
from plait.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from plait.api.drafters import Drafters
    from plait.engine.deciding import Decider

T = TypeVar("T")
R = TypeVar("R")

# Finished sequences that the prefix cache has ids for, even while `max_sequences` others run.
CACHED_SEQUENCES = 64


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


class Loaded:
    """The part of `Model` that all its uses share."""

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
        self._drafters = drafters
        self._setup = setup
        self._contexts: WeakSet[Context] = WeakSet()
        self._adapters: WeakSet[Adapter] = WeakSet()
        self._lock = threading.Lock()  # keeps a new context or adapter from slipping past `close`
        self._closed = False
        self._decider: Decider | None = None
        self._making_decider = threading.Lock()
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
        each("images", images, lambda image: self._eyes.look(Picture.of(image)))

    def check_room(self, pictures: Iterable[Picture]) -> None:
        """Raise if their headers show that one prompt cannot hold these pictures, which saves decoding them."""
        if (rows := sum(map(self._eyes.fewest_rows, pictures))) > self.context_size:
            raise ContextLengthError(
                f"the prompt's images take {rows} tokens, but the context holds {self.context_size}"
            )

    def tokenize(self, text: str, *, add_special: bool = True, parse_special: bool = True) -> list[int]:
        """`add_special` adds the model's BOS or the like; `parse_special` reads control markers as their tokens."""
        return self.tokenizer.encode(text, add_special=add_special, parse_special=parse_special)

    def detokenize(self, ids: Iterable[int], *, special: bool = True) -> str:
        """The reverse of `tokenize`. `special=False` leaves control markers out."""
        tokenizer, last = self.tokenizer, max(self.description.vocab_size, self.tokenizer.size) - 1
        if isinstance(ids, list) and id_array(ids, tokenizer.size) is not None:
            return tokenizer.decode(ids, special=special)
        checked = each("ids", ids, lambda token: whole("a token", token, 0, last))
        return tokenizer.decode([token for token in checked if token < tokenizer.size], special=special)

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
        self._drafters.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Model {self.name} ({self.description.architecture}), context {self.context_size}>"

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


def each(name: str, values: Iterable[T], make: Callable[[T], R]) -> list[R]:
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
