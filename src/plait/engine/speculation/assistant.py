"""Drafting with a head that has no keys of its own, and so makes all its guesses in the one row."""

from collections.abc import Generator, Sequence
from contextlib import suppress

from plait.batch import Batch
from plait.engine.speculation.drafter import Draft, Drafter
from plait.errors import NoRoomError
from plait.runtime.context import Context


class AssistantDrafter(Drafter):
    def __init__(self, context: Context) -> None:
        self._context = context

    def draft(self, drafts: Sequence[Draft]) -> Generator[None, None, None]:
        if not (drafts := [draft for draft in drafts if draft.open]):
            return
        batch, tokens = Batch(), [draft.token for draft in drafts]
        for draft in drafts:
            batch.add([draft.token], seq=draft.seq)
        with suppress(NoRoomError), self._context.ahead() as ahead:
            result = ahead.decode(batch, shortlist=True)
            while True:
                assert result.logits is not None
                for row, draft in enumerate(drafts):
                    # A closed draft's row stays in the step, and is not read.
                    if draft.open:
                        listed = None if result.tokens is None else result.tokens[row]
                        tokens[row] = draft.choose(result.logits[row], listed)
                yield
                result = ahead.again(tokens, 1, shortlist=True)
