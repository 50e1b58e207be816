"""A vision encoder's attention, cut into steps."""

from contextlib import closing

import numpy as np

from plait.backends.cpu.backend import CpuBackend
from plait.graph.ops import Attend, Remember
from plait.graph.state import Paged
from plait.models.vision import stage
from plait.runtime.stages import Runner
from tests.models.running import TOLERANCE
from tests.tiny import nmse


def test_a_span_in_pieces_matches_the_whole_on_the_cpu(gpu, monkeypatch):
    rows, steps = np.random.default_rng(0).standard_normal((40, 80), np.float32), []
    attention = stage.Stage(80, lambda x: Attend(x, Remember(x, x, Paged(0, 1, 80, 80)), 0.03))
    with closing(CpuBackend(threads=1)) as cpu:
        expected = Runner(cpu)(attention, rows)
    monkeypatch.setattr(stage, "STEP_WORK", 300_000)
    found = Runner(gpu, lambda: steps.append(None))(attention, rows)
    assert len(steps) == 4
    assert nmse(found, expected) <= TOLERANCE
