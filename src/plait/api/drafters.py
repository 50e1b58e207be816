"""From `load`'s arguments about speculation to drafters. A file's architecture decides its kind."""

import os
from typing import Literal

from plait.api.devices import Devices
from plait.api.loaded import notice, read_tokenizer
from plait.backends.base import Backend
from plait.engine.speculation.drafter import Drafter
from plait.engine.speculation.lookup import Lookup
from plait.engine.speculation.loop import Speculation
from plait.errors import FileError, InputError, UnsupportedError
from plait.formats import Checkpoint, open_checkpoint
from plait.graph.state import KV_TYPES, Paged
from plait.models import Description, describe
from plait.models.drafters import drafter_architecture
from plait.models.head import Head
from plait.models.weights import Recode
from plait.runtime.capacity import row_bytes
from plait.runtime.checks import whole
from plait.runtime.context import Context
from plait.text.tokenizer import Tokenizer

Speculate = bool | Literal["draft"] | None

USUAL_GUESSES = 16
MOST_GUESSES = 64
# Relatives often differ by a few added tokens.
MOST_EXTRA_TOKENS = 128


class Drafters:
    """Building one checks the arguments and opens the draft's file, so that a mistake shows before any weight loads."""

    def __init__(
        self, draft: str | os.PathLike[str] | None, speculate: Speculate, draft_max: int | None, draft_min: int
    ) -> None:
        if not (speculate is None or isinstance(speculate, bool) or speculate == "draft"):
            raise InputError(f'speculate must be True, False, "draft" or None, not {speculate!r}')
        self._least = whole("draft_min", draft_min, 0, MOST_GUESSES)
        most = max(USUAL_GUESSES, self._least) if draft_max is None else draft_max
        self._most = whole("draft_max", most, self._least, MOST_GUESSES)
        self._on = speculate is not False and self._most > 0
        self._looks_up = speculate != "draft"
        self._repeatable = speculate is not None or draft is not None or self._least > 0
        self._file = open_checkpoint(draft) if self._on and draft is not None else None
        self._small: Description | None = None
        self._backend: Backend | None = None
        self.share = 1.0  # of free memory, for the engine's context; a small model's context takes the rest

    def describe(
        self, checkpoint: Checkpoint, description: Description, recode: Recode | None, quiet: bool
    ) -> Description:
        """Check that the draft fits the model, and give the model as it is to be loaded."""
        if (file := self._file) is None:
            return _with_own_head(description, recode, quiet) if self._on and description.skipped else description
        if not description.generates:
            raise UnsupportedError(f"{checkpoint.name} cannot generate text, so it takes no draft")
        if head := _head_in(file, description, recode):
            return description.with_head(head)
        self._small = small = describe(file)
        if not small.generates:
            raise UnsupportedError(f"{file.name} cannot generate text, so it cannot draft")
        if problem := _misfit(read_tokenizer(file), read_tokenizer(checkpoint)):
            raise InputError(f"{file.name} cannot draft for {checkpoint.name}, as their vocabularies differ: {problem}")
        self.share = max(_row_bytes(description) / (_row_bytes(description) + _row_bytes(small)), 0.5)
        return description

    def load(self, devices: Devices) -> None:
        """A small model goes whole on one device, and shares its threads."""
        # On a GPU a row's last bits depend on the size of its step, which would then depend on the clock.
        self._repeatable |= not devices.uses_gpu
        if self._small:
            graph = self._small.graph()
            self._backend = devices.for_encoder(graph.matrices)
            self._backend.load(graph)

    def start(self, context: Context) -> Speculation:
        """`context` is the engine's."""
        if not (self._on and context.description.generates):
            return Speculation()
        drafters: list[Drafter] = [Lookup()] if self._looks_up else []
        if head := context.description.head:
            drafters.append(head_drafter(context, head))
        if self._small and self._backend:
            from plait.engine.speculation.small_model import SmallModel

            own = Context(
                self._small,
                self._backend,
                size=min(context.size, self._small.usual_size * context.sequences),
                micro_batch=context.micro_batch,
                sequences=context.sequences,
            )
            drafters.append(SmallModel(own, context.description.vocab_size))
        return Speculation(drafters, self._most, self._least, self._repeatable)

    def close(self) -> None:
        """A small model may be on a backend that the model itself does not use."""
        if self._backend:
            self._backend.close()


def _with_own_head(description: Description, recode: Recode | None, quiet: bool) -> Description:
    from plait.models.mtp import own_mtp

    try:
        head = own_mtp(description, recode)
        return description.with_head(head) if head else description
    except (FileError, UnsupportedError) as error:
        # Nobody asked for it, and the output is the same without it.
        if not quiet:
            notice(f"the model's MTP head is not used: {error}")
        return description


def _head_in(file: Checkpoint, target: Description, recode: Recode | None) -> Head | None:
    """None if the file is a model that runs by itself."""
    if drafter_architecture(file):
        from plait.models.drafters.description import trained_head

        return trained_head(file, target, recode)
    from plait.models.mtp import mtp_from

    return mtp_from(file, target, recode)


def head_drafter(context: Context, head: Head) -> Drafter:
    from plait.engine.speculation.assistant import AssistantDrafter
    from plait.engine.speculation.block import BlockDrafter
    from plait.engine.speculation.mtp import MtpDrafter

    if head.block:
        return BlockDrafter(context, head)
    return AssistantDrafter(context) if head.blind else MtpDrafter(context)


def _misfit(draft: Tokenizer, target: Tokenizer) -> str | None:
    """Control tokens may differ, as between a base model and its tuned one, and so may those that only pad."""
    controls = {marker.id for tokenizer in (draft, target) for marker in tokenizer.vocabulary.markers.values()}
    extra = 0
    for token in range(max(draft.size, target.size)):
        own, wanted = (one.vocabulary.piece(token) if token < one.size else None for one in (draft, target))
        if own == wanted or token in controls:
            continue
        if own is not None and wanted is not None:
            return f"token {token} is {own!r} in one and {wanted!r} in the other"
        extra += 1
    return f"{extra} tokens are in only one of them" if extra > MOST_EXTRA_TOKENS else None


def _row_bytes(description: Description) -> int:
    return 1 + sum(row_bytes(state, KV_TYPES[0]) for state in description.states if isinstance(state, Paged))
