"""llama.cpp runs the files that we write, which shows that we read its files as it means them."""

from contextlib import closing

import pytest

from plait.convert import convert
from tests.models.running import TOLERANCE, every_row, reference, tokens
from tests.tiny import DECODERS, DIFFERENT_THERE, EMBEDDERS, RERANKERS, VARIANTS, WIDTH, nmse

pytestmark = pytest.mark.peer


def peer(path, size=256, **settings):
    from benchmarks.peer import Peer

    return closing(Peer(path, threads=1, size=size, **settings))


@pytest.mark.parametrize("name", [name for name in DECODERS | VARIANTS if name not in DIFFERENT_THERE])
def test_logits(tiny, name):
    ids = tokens(75)
    with peer(tiny(name).gguf) as llama:
        assert nmse(llama.decode({0: ids}, "all"), every_row(tiny(name).description, ids)) <= TOLERANCE


@pytest.mark.parametrize(("kind", "bound"), [("F16", TOLERANCE), ("BF16", 1e-3), ("Q8_0", 5e-3)])
def test_weight_types(tiny, tmp_path, kind, bound):
    model, ids = tiny("llama-biases"), tokens(40)
    convert(model.folder, tmp_path / "model.gguf", kind)
    with peer(tmp_path / "model.gguf") as llama:
        assert nmse(llama.decode({0: ids}, "all"), reference(model.model, input_ids=ids).logits[0]) <= bound


@pytest.mark.parametrize("name", EMBEDDERS | RERANKERS)
def test_embeddings_and_scores(tiny, name):
    description, ids = tiny(name).description, tokens(40)
    rows = every_row(description, ids)
    expected = {"mean": rows.mean(axis=0), "last": rows[-1], "rank": rows[0]}[description.pooling]
    with peer(tiny(name).gguf, embeddings=True) as llama:
        llama.run({0: ids}, "all")
        assert nmse(llama.pooled(0, description.labels or WIDTH), expected) <= TOLERANCE
