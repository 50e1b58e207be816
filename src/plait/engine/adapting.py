"""Which adapters each row of a sequence takes."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from plait.adapter import Adapter, Mix
from plait.memory.prefix import Keys, token_keys

Scales = Mapping[Adapter, float]


class Adaptation:
    """An activated LoRA starts at its last invocation in the prompt, or never. Any other adapter starts at row 0.

    It keeps the adapters' weights alive, so unloading one cannot harm the work that holds this.
    """

    def __init__(self, scales: Scales, tokens: Sequence[int | None]) -> None:
        found = ((adapter, _activation(adapter.invocation, tokens)) for adapter, scale in scales.items() if scale)
        starts = {adapter: row for adapter, row in found if row is not None}
        self.changes = sorted(set(starts.values()) - {0})  # the rows at which more adapters start
        self._mixes = [
            Mix({adapter: scales[adapter] for adapter, start in starts.items() if start <= row})
            for row in (0, *self.changes)
        ]
        self.last = self._mixes[-1]  # what generated rows take

    def runs(self, start: int, stop: int) -> Iterator[tuple[int, int, Mix]]:
        """Rows `start` to `stop`, cut wherever the adapters change."""
        for first, end, mix in zip((0, *self.changes), (*self.changes, stop), self._mixes, strict=True):
            if (low := max(first, start)) < (high := min(end, stop)):
                yield low, high, mix

    def keyed(self, keys: Keys) -> Keys:
        """The prompt's keys in the prefix cache. Rows that take no adapter keep the base model's."""
        adapted = [token_keys(keys[low:high], mix.key) for low, high, mix in self.runs(0, len(keys))]
        # A negative key marks the inside of a bidirectional span, whose first key stands for all of it.
        return np.where(keys < 0, keys, np.concatenate(adapted))


def _activation(invocation: Sequence[int], tokens: Sequence[int | None]) -> int | None:
    if not invocation:
        return 0
    # As text, since `rfind` is linear whatever repeats. Commas keep a match to whole tokens.
    wanted, whole = (f",{','.join(map(str, run))}," for run in (invocation, tokens))
    return None if (at := whole.rfind(wanted)) < 0 else whole.count(",", 0, at)
