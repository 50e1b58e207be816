"""The recurrent ops, against the CPU tests' NumPy references."""

import numpy as np
import pytest

from plait.graph.recurrent import DeltaRule, Mamba2
from tests.backends.cuda.conftest import REAL
from tests.backends.test_recurrent import Stepper, convolution, scan

pytestmark = pytest.mark.gpu
CASES = {
    "convolution": lambda rng: convolution(150, 4, rng),
    "convolution-short": lambda rng: convolution(40, 2, rng),
    "delta-tiled-odd": lambda rng: scan(DeltaRule, 4, 4, 2, 19, True, rng),
    "delta-by-key": lambda rng: scan(DeltaRule, 2, 4, 2, 19, False, rng, by_key=True),
    "mamba2": lambda rng: scan(Mamba2, 4, 32 if REAL else 16, 2, 16, False, rng),
}
if REAL:
    CASES["delta-wide"] = lambda rng: scan(DeltaRule, 16, 128, 8, 128, False, rng)
    CASES["mamba2-deep"] = lambda rng: scan(Mamba2, 16, 80, 2, 256, False, rng)


@pytest.mark.parametrize("case", CASES)
def test_results_states_and_snapshots_match_numpy(gpu, case):
    node, x, expected, state = CASES[case](np.random.default_rng(0))
    stepper = Stepper(gpu, node)
    # Slots 2 and 3 are left as snapshots, after 1 and 6 rows.
    found = [
        stepper.run((x[:8], 0, [2, 3, 3, 3, 3, 3, 4, 4])),
        stepper.run((x[8:], 4, 4), (x[1:3], 2, 5), (x[6:7], 3, 3)),
    ]
    np.testing.assert_allclose(np.vstack(found), np.vstack([expected, expected[[1, 2, 6]]]), atol=1e-5)
    np.testing.assert_allclose(stepper.slot(4), state.ravel(), atol=1e-5)
    assert not stepper.slot(0).any()
