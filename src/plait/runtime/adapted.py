"""The programs for batches with adapters. A batch with none never comes here, and runs the model's own."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from plait.adapter import Changes, Mix
from plait.runtime.execute import Program
from plait.runtime.place import Placed
from plait.runtime.split import Piece
from plait.runtime.steps import MicroBatch

# Each adapter's column of `Step.scales`, by its digest.
Columns = Mapping[bytes, int]


class Adapted(NamedTuple):
    program: Program
    columns: Columns


class AdaptedPrograms:
    """A program serves all the living adapters that a context has met, so a change of company lowers nothing anew.

    When one dies, in whatever thread, the programs are dropped with their scratch. A running step holds its own.
    """

    def __init__(self) -> None:
        self._met: dict[bytes, weakref.ref[Changes]] = {}
        self._programs: dict[Hashable, Adapted] = {}

    def get(self, key: Hashable, mixes: Sequence[Mix], build: Callable[[Sequence[Changes]], Program]) -> Adapted:
        programs = self._programs
        wanted = {changes.digest: changes for mix in mixes for changes, _ in mix.parts}
        found = programs.get(key)
        if found and wanted.keys() <= found.columns.keys():
            return found
        living = wanted | {digest: changes for digest, ref in self._met.items() if (changes := ref())}
        # Terms are added in the order of their digests, so a row's bits do not depend on what else is here.
        digests = sorted(living)
        found = Adapted(build([living[digest] for digest in digests]), {digest: i for i, digest in enumerate(digests)})
        self._met = {digest: weakref.ref(changes, lambda _: programs.clear()) for digest, changes in living.items()}
        programs[key] = found
        return found

    def clear(self) -> None:
        self._met.clear()
        self._programs.clear()


def with_scales(
    micro_batch: MicroBatch, placed: Sequence[Placed], pieces: Sequence[Piece], columns: Columns
) -> MicroBatch:
    scales, row = np.zeros((len(micro_batch.step.tokens), len(columns)), np.float32), 0
    for number, start, stop in pieces:
        if mix := placed[number].span.adapters:
            for changes, scale in mix.parts:
                scales[row : row + stop - start, columns[changes.digest]] = scale
        row += stop - start
    return micro_batch._replace(step=replace(micro_batch.step, scales=scales))
