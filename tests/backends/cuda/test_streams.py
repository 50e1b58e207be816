"""Hyper-connections, compressed keys and listed experts, against the CPU tests' NumPy references."""

import pytest

from tests.backends.test_streams import check_compress, check_row_op, groupings, row_ops

pytestmark = pytest.mark.gpu


@row_ops
def test_row_ops(gpu, case):
    check_row_op(gpu, case)


@groupings
def test_groups_are_pooled_across_steps_and_from_snapshots(gpu, ratio, overlap, width):
    check_compress(gpu, ratio, overlap, width)
