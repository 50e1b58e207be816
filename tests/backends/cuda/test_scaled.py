"""Scales beside matrices, and gathering an importance matrix, on the CUDA backend."""

from contextlib import closing

import pytest

from plait.backends.cpu.backend import CpuBackend
from plait.measure.probe import Probe
from plait.models import describe
from plait.runtime.context import Context
from tests.models.running import TOLERANCE, batch, tokens
from tests.models.test_scaled import with_scales
from tests.tiny import nmse

pytestmark = pytest.mark.gpu


def test_scaled_experts_give_the_same_logits_and_inputs_as_on_the_cpu(gpu, tiny):
    description = describe(with_scales(tiny("mixtral", num_hidden_layers=1).gguf))

    def run(backend):
        probe = Probe(description.tensors, ())
        with closing(Context(description, probe.watching(backend), size=64, sequences=1)) as context:
            return context.decode(batch({"tokens": tokens(5)})).logits, probe.sums

    with closing(CpuBackend(2)) as cpu:
        (logits, sums), (expected_logits, expected) = run(gpu), run(cpu)
    assert nmse(logits, expected_logits) <= TOLERANCE and sums.keys() == expected.keys()
    assert all(nmse(sums[name].squares, expected[name].squares) <= TOLERANCE for name in expected)
