"""Decision heads on the CUDA backend."""

import pytest

from plait.formats import open_checkpoint
from plait.models import describe
from plait.runtime.context import Context
from tests.backends.cuda.conftest import REAL
from tests.models.running import TOLERANCE, batch, tokens
from tests.tiny import nmse

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["d3", "jev", "decision2"] if REAL else ["decision2"])
def test_heads_match_the_cpu(gpu, cpu, decider, name):
    description = describe(open_checkpoint(decider(name).folder))
    rows = [
        {"tokens": tokens(count), "seq": seq, "outputs": "last", "tags": (seq + 1) * (name == "decision2")}
        for seq, count in enumerate((75, 40) if REAL else (2, 1))
    ]
    found, expected = (Context(description, one, size=256, sequences=2).decode(batch(*rows)) for one in (gpu, cpu))
    assert nmse(found.logits, expected.logits) <= TOLERANCE / 10
