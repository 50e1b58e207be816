from itertools import product

import gguf
import numpy as np
import pytest

from plait.backends.cpu import isa
from plait.backends.cpu.decode import decoded
from plait.backends.cpu.encode import encoded
from plait.backends.cpu.kernels.encode import ROUNDED
from plait.backends.cpu.kernels.panels import format_of
from plait.errors import UnsupportedError
from plait.graph import ops
from plait.quant.layouts import BF16, FLOATS, LAYOUTS, Q4_K, Q8_0, Layout
from plait.quant.tensor import Tensor
from tests.backends.ops import check_padded_lookup, random_weights, rows_in, runner, tensor_of


def on_every_set(layouts):
    """Each type on each instruction set, but only once where two sets would be given the same kernels."""
    cases = {}
    for layout, choice in product(layouts, isa.available()):
        code = (layout, choice.lanes, choice.fused, type(format_of(layout, choice)), layout in FLOATS or choice.dot)
        cases.setdefault(code, (choice.name, layout))
    return pytest.mark.parametrize(("cpu", "layout"), cases.values(), indirect=["cpu"], ids=str)


def width_for(layout):
    """More than one chunk, and as ragged as the type allows."""
    return {1: 301, 32: 352, 64: 320, 256: 512}[layout.block]


def as_int8(x):
    blocks = x.reshape(len(x), -1, 32)
    scale = np.abs(blocks).max(-1, keepdims=True) / np.float32(127)
    return (gguf.quants.np_roundf(blocks * (1 / scale)) * scale).reshape(x.shape)


@on_every_set(LAYOUTS)
def test_products_match_gguf_and_ignore_company(cpu, layout):
    rng, width = np.random.default_rng(layout.ggml_type), width_for(layout)
    weight, values = random_weights(layout, 77, width, rng)
    run = runner(cpu, ops.Linear(rows_in(width), weight))
    x = rng.standard_normal((270, width), np.float32)
    together = run(x)
    if layout == BF16 and cpu.isa.name == "avx512-bf16":
        x = gguf.quants.BF16.dequantize(gguf.quants.BF16.quantize(x))
    exact = (x if layout in FLOATS else as_int8(x)).astype(np.float64) @ values.T
    np.testing.assert_allclose(together, exact, rtol=0, atol=1e-5 * np.abs(exact).max())
    for count in range(1, 18):
        np.testing.assert_array_equal(run(x[100 : 100 + count]), together[100 : 100 + count])


@pytest.mark.parametrize("fill", [0x00, 0x7F, 0x80, 0xFF])
@on_every_set(layout for layout in LAYOUTS if layout not in FLOATS)
def test_extreme_codes_do_not_saturate(cpu, layout, fill):
    width = width_for(layout)
    weight, values = random_weights(layout, 5, width, np.random.default_rng(0), fill)
    x = np.float32([[1], [-1], [0]]) * np.ones(width, np.float32)
    exact = x.astype(np.float64) @ values.T
    run = runner(cpu, ops.Linear(rows_in(width), weight))
    np.testing.assert_allclose(run(x), exact, rtol=1e-5, atol=1e-3)
    np.testing.assert_allclose(run(x[:1]), exact[:1], rtol=1e-5, atol=1e-3)


@on_every_set(LAYOUTS)
def test_lookup_matches_gguf_and_leaves_embedding_rows_unscaled(cpu, layout):
    rng, width = np.random.default_rng(1), width_for(layout)
    table, values = random_weights(layout, 41, width, rng)
    x = rng.standard_normal((42, width), np.float32)
    tokens = rng.permutation(41)
    found = runner(cpu, ops.Lookup(table, scale=2))(x, tokens=[*tokens, -4])
    np.testing.assert_array_equal(found[:41], 2 * values[tokens])
    np.testing.assert_array_equal(found[41], x[3])


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_decoding_gives_ggufs_values(layout):
    tensor, values = random_weights(layout, 9, width_for(layout), np.random.default_rng(3))
    np.testing.assert_array_equal(decoded(tensor).floats(), values)


@pytest.mark.parametrize("width", [45, 64])
def test_lookup_pads_token_rows_to_the_width_of_embedding_rows(cpu, width):
    check_padded_lookup(cpu, width)


@pytest.mark.parametrize("after", ROUNDED, ids=str)
@pytest.mark.parametrize("before", FLOATS, ids=str)
def test_encoding_gives_ggufs_bytes(cpu, monkeypatch, before, after):
    monkeypatch.setenv("PLAIT_ISA", cpu.isa.name)
    rng, width = np.random.default_rng(2), 45 if after.block == 1 else 96
    values = (rng.standard_normal((200, width)) * 10 ** rng.uniform(-8, 3, (200, 1))).astype(np.float32)
    values[0], values[1, :2], values[2, :2] = 0, (9e3, -9e3), (-9e3, 9e3)
    source, target = (gguf.GGMLQuantizationType(layout.ggml_type) for layout in (before, after))
    raw = gguf.quants.quantize(values, source)
    wanted = gguf.quants.quantize(gguf.quants.dequantize(raw, source), target).view(np.uint8)
    np.testing.assert_array_equal(encoded(tensor_of(before, raw, width), after).read(0, 200), wanted)


def test_what_cannot_run_or_be_converted_is_refused_by_name(cpu):
    with pytest.raises(UnsupportedError, match="IQ9"):
        runner(cpu, ops.Lookup(tensor_of(Layout("IQ9", 99, 32, 8), np.zeros((2, 8), np.uint8), 32)))
    with pytest.raises(UnsupportedError, match="33 wide"):
        encoded(Tensor.of("w", np.zeros((2, 33))), Q8_0)
    with pytest.raises(UnsupportedError, match="Q4_K"):
        encoded(random_weights(Q4_K, 2, 256, np.random.default_rng(0))[0], Q8_0)
