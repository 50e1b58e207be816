"""GGUF files with a scale beside each matrix. Dividing a matrix by its scale must change nothing."""

import re
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from plait.convert import convert
from plait.errors import PlaitError
from plait.formats import open_checkpoint
from plait.formats.gguf_writer import write_gguf
from plait.models import describe
from plait.quant.tensor import Tensor
from tests.adapters import random_adapter
from tests.models.running import TOLERANCE, batch, every_row, reference, running, tokens
from tests.tiny import nmse

IDS = tokens(20)
SCALED = r"(output|blk\.\d+\.(attn_(q|k|v|qkv|output)|ffn_(gate|up|down)(_exps)?))\.weight"


def with_scales(path):
    checkpoint, rng = open_checkpoint(path), np.random.default_rng(0)
    tensors = dict(checkpoint.tensors)
    for name in filter(re.compile(SCALED).fullmatch, checkpoint.tensors):
        values, module = tensors[name].floats(), name.removesuffix(".weight")
        scales = rng.uniform(0.001, 0.01, len(values) if values.ndim == 3 else 1)
        added = {name: values / scales.reshape(-1, *[1] * (values.ndim - 1)), f"{module}.scale": scales}
        added[f"{module}.input_scale"] = np.ones_like(scales)
        if module.endswith(("attn_k", "attn_v")):
            added[f"{module}.{module[-1]}_scale"] = np.ones(1)
        tensors |= {key: Tensor.of(key, value) for key, value in added.items()}
    return replace(checkpoint, tensors=tensors)


@pytest.mark.parametrize("name", ["llama-biases", "phi", "gpt-oss"])
def test_scaled_matrices_match_transformers(tiny, name):
    found = every_row(describe(with_scales(tiny(name).gguf)), IDS)
    assert nmse(found, reference(tiny(name).model, input_ids=IDS).logits[0]) <= TOLERANCE


def test_an_adapters_term_is_not_scaled(tiny):
    plain = tiny("gpt-oss").description
    adapters, results = {random_adapter(plain, 0): 1}, []
    for description in (plain, describe(with_scales(tiny("gpt-oss").gguf))):
        with running(description) as context:
            results.append(context.decode(batch({"tokens": IDS, "adapters": adapters})).logits)
    assert nmse(*results) <= TOLERANCE < nmse(results[0], every_row(plain, IDS))


def written(checkpoint, path):
    write_gguf(path, checkpoint.metadata, checkpoint.tensors)
    return path


def test_converting_keeps_the_scales(tiny, tmp_path):
    source = with_scales(tiny("mixtral").gguf)
    convert(written(source, tmp_path / "a.gguf"), tmp_path / "b.gguf", "F16")
    converted = open_checkpoint(tmp_path / "b.gguf")
    assert converted.tensors.keys() == source.tensors.keys()
    assert nmse(every_row(describe(converted), IDS), every_row(tiny("mixtral").description, IDS)) <= TOLERANCE


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("blk.0.attn_q.scale", [np.nan]),
        ("blk.0.attn_q.scale", [1, 2]),
        ("token_embd.scale", [2]),
        ("blk.0.attn_norm.scale", [2]),
    ],
)
def test_scales_that_cannot_be_applied_are_refused(tiny, name, values):
    checkpoint = open_checkpoint(tiny("llama").gguf)
    with pytest.raises(PlaitError, match=name):
        describe(replace(checkpoint, tensors={**checkpoint.tensors, name: Tensor.of(name, np.array(values))}))


@pytest.mark.peer
@pytest.mark.parametrize("name", ["llama-biases", "mixtral"])
def test_llama_cpp_reads_them_alike(tiny, tmp_path, name):
    from benchmarks.peer import Peer

    checkpoint = with_scales(tiny(name).gguf)
    with closing(Peer(written(checkpoint, tmp_path / "m.gguf"), threads=1, size=256)) as llama:
        assert nmse(llama.decode({0: IDS}, "all"), every_row(describe(checkpoint), IDS)) <= TOLERANCE
