"""Drafting with a head that fills in a whole block of mask tokens in one step."""

from collections.abc import Generator, Sequence

from plait.batch import Batch
from plait.engine.speculation.drafter import Draft, Drafter
from plait.errors import NoRoomError
from plait.models.head import Head
from plait.runtime.context import Context


class BlockDrafter(Drafter):
    """The head's memory is in the model's own pages, so there is nothing to follow, copy or remove."""

    def __init__(self, context: Context, head: Head) -> None:
        self._context, self._head = context, head
        self.longest = head.block - 1

    def draft(self, drafts: Sequence[Draft]) -> Generator[None, None, None]:
        batch, head = Batch(), self._head
        if not (blocks := [(draft, min(draft.most, self.longest)) for draft in drafts if draft.open]):
            return
        for draft, count in blocks:
            batch.add([draft.token, *[head.mask_token] * count], seq=draft.seq, causal=False, outputs="all")
        try:
            with self._context.ahead() as ahead:
                result = ahead.decode(batch, shortlist=True)
        except NoRoomError:
            return
        assert result.logits is not None
        first = 0
        for draft, count in blocks:
            # A row predicts the token in its own place, so the first, which is known, says nothing.
            for row in range(first + 1, first + 1 + count):
                draft.choose(result.logits[row], None if result.tokens is None else result.tokens[row])
            first += 1 + count
        yield
