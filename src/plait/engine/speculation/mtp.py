"""Drafting with a head that takes one row for each guess, and feeds its own state back."""

from collections.abc import Generator, Sequence
from contextlib import suppress
from itertools import count

from plait.batch import Batch
from plait.engine.speculation.drafter import Draft, Drafter
from plait.errors import NoRoomError
from plait.runtime.context import Context


class MtpDrafter(Drafter):
    """The head's memory is in the model's own pages, so there is nothing to follow, copy or remove."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def draft(self, drafts: Sequence[Draft]) -> Generator[None]:
        with suppress(NoRoomError), self._context.ahead() as ahead:
            for number in count():
                if not (drafts := [draft for draft in drafts if draft.open]):
                    return
                batch = Batch()
                for draft in drafts:
                    batch.add(draft.tokens[-1:] or [draft.token], seq=draft.seq)
                result = ahead.decode(batch, number, shortlist=True)
                assert result.logits is not None
                for row, draft in enumerate(drafts):
                    draft.choose(result.logits[row], None if result.tokens is None else result.tokens[row])
                yield
