"""MTP heads: their own logits, their memory and their files. Equal output cannot show that a head is right."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import plait
from plait.convert import convert
from plait.errors import FileError, NoRoomError, UnsupportedError
from plait.formats import open_checkpoint
from plait.formats.gguf_writer import write_gguf
from plait.models import describe
from plait.models.mtp import mtp_from, own_mtp
from plait.quant.tensor import Tensor
from tests.adapters import random_adapter
from tests.models.running import TOLERANCE, batch, embedded, every_row, running, tokens
from tests.models.test_peer import peer
from tests.mtp import FAMILIES, drafted, with_own_head, write_counter
from tests.tiny import LAYERS, VOCAB, WIDTH, nmse

families = pytest.mark.parametrize("name", FAMILIES)
PROMPT, GUESSES = tokens(31), tokens(4, 1)
GREEDY = {"temperature": 0, "max_tokens": 40}


def after_prompt(description, **options):
    with running(description, **options) as context:
        context.decode(batch({"tokens": PROMPT, "outputs": "last"}))
        return drafted(context, GUESSES)


@pytest.fixture(scope="module")
def gguf(headed):
    def converted(name):
        path = headed(name).folder.with_suffix(".gguf")
        return path if path.exists() else convert(headed(name).folder, path, "F32").files[0]

    return converted


def head_alone(source, path, keep=()):
    file = open_checkpoint(source)
    write_gguf(path, file.metadata, {k: x for k, x in file.tensors.items() if k.startswith((f"blk.{LAYERS}.", *keep))})
    return path


@pytest.mark.parametrize(("name", "count"), [*((name, 1) for name in FAMILIES), ("glm4moe", 3), ("step35", 3)])
def test_first_and_fed_back_drafts_match_transformers(headed, name, count):
    model = headed(name, count)
    expected = model.drafts(embedded(model.model, PROMPT + GUESSES), len(PROMPT))
    for found, wanted in zip(after_prompt(model.description, micro_batch=13), expected, strict=True):
        assert nmse(found, wanted) <= TOLERANCE


def test_embedding_rows_on_several_axes_match_transformers(headed):
    model, picture = headed("qwen35"), np.random.default_rng(0).normal(size=(6, WIDTH)).astype(np.float32)
    grid = [(5, 5 + y, 5 + x, 0) for y in range(2) for x in range(3)]
    positions = np.array([*((p, p, p, 0) for p in range(5)), *grid, *((p, p, p, 0) for p in range(8, 14))])
    with running(model.description) as context:
        context.decode(batch({"tokens": PROMPT[:5]}, {"embeddings": picture, "positions": grid}, {"tokens": [7, 8]}))
        found = drafted(context, GUESSES)
    rows = np.vstack([embedded(model.model, PROMPT[:5]), picture, embedded(model.model, [7, 8, *GUESSES])])
    assert nmse(found, model.drafts(rows, 13, positions[:, :3])) <= TOLERANCE


@families
def test_a_head_changes_no_logits_and_survives_convert(headed, gguf, name):
    model, logits = headed(name), []
    for description in (model.description, model.plain.description):
        with running(description) as context:
            logits.append(context.decode(batch({"tokens": PROMPT, "outputs": "last"})).logits)
    assert np.array_equal(*logits)
    converted = with_own_head(open_checkpoint(gguf(name)))
    assert np.array_equal(after_prompt(converted), after_prompt(model.description))
    assert converted.metadata[f"{converted.architecture}.block_count"] == LAYERS + 1


@pytest.mark.peer
@families
def test_llama_cpp_runs_a_converted_model_that_has_a_head(headed, gguf, name):
    with peer(gguf(name)) as llama:
        assert nmse(llama.decode({0: PROMPT}, "all"), every_row(headed(name).description, PROMPT)) <= TOLERANCE


def test_a_heads_own_tables_win_and_its_norm_falls_back(gguf):
    file, name = open_checkpoint(gguf("glm4moe")), f"blk.{LAYERS}.nextn"

    def drafts(changes):
        tensors = {k: x for k, x in (file.tensors | changes).items() if x is not None}
        return after_prompt(with_own_head(replace(file, tensors=tensors)))

    def own(part, values):
        return {f"{name}.{part}.weight": Tensor.of(f"{name}.{part}.weight", values)}

    usual, table = drafts({}), file.tensors["token_embd.weight"].floats()
    assert np.array_equal(drafts(own("shared_head_head", -file.tensors["output.weight"].floats())), -usual)
    assert np.array_equal(drafts(own("embed_tokens", table)), usual)
    flipped = own("embed_tokens", -table) | own("enorm", -file.tensors[f"{name}.enorm.weight"].floats())
    assert np.array_equal(drafts(flipped), usual)
    trunks = drafts(own("shared_head_norm", file.tensors["output_norm.weight"].floats()))
    assert np.array_equal(drafts({f"{name}.shared_head_norm.weight": None}), trunks)


def test_quantized_pages_draft_nearly_the_same(headed):
    description = headed("qwen35").description
    assert 0 < nmse(after_prompt(description, kv_type="Q8_0"), after_prompt(description)) < 1e-2


@pytest.mark.parametrize("name", ["glm4moe", "qwen35"])
@settings(max_examples=10, derandomize=True, deadline=None)
@given(length=st.integers(1, 70), kept=st.integers(0, 4), micro_batch=st.integers(3, 40))
def test_memory_follows_drafts_rejections_and_copies(headed, name, length, kept, micro_batch):
    description, prompt, checked = headed(name).description, tokens(length), tokens(4, 2)
    with running(description, micro_batch=micro_batch) as context:
        context.decode(batch({"tokens": prompt + checked[:kept], "seq": 2}, {"tokens": prompt}))
        context.copy(0, 3)
        drafted(context, tokens(6, 3))
        context.decode(batch({"tokens": checked, "snapshots": "all"}))
        context.copy(0, 1, length + kept)
        context.remove(0, length + kept)
        if kept:
            context.decode(batch({"tokens": checked[:kept], "seq": 3}))
        room = context.room, context.pages_held
        found = [drafted(context, GUESSES, seq).tobytes() for seq in range(4)]
        assert len(set(found)) == 1 and (context.room, context.pages_held) == room


def test_adapters_reach_a_head_through_hidden_states(headed):
    description = headed("glm4moe").description
    adapter = random_adapter(headed("glm4moe").plain.description, 0)
    with running(description) as context:
        context.decode(batch({"tokens": PROMPT}, {"tokens": PROMPT, "seq": 1, "adapters": {adapter: 1.0}}))
        assert np.array_equal(drafted(context, GUESSES), after_prompt(description))
        assert nmse(drafted(context, GUESSES, 1), after_prompt(description)) > TOLERANCE


def test_drafting_gives_back_the_pages_that_it_took(headed):
    with running(headed("glm4moe").description, size=64, sequences=1) as context:
        context.decode(batch({"tokens": PROMPT}))
        for _ in range(4):
            drafted(context, GUESSES)
            assert (context.pages_held, context.room) == (1, 33)


def test_drafting_in_a_full_context_loses_nothing(headed):
    with running(headed("glm4moe").description, size=32) as context:
        context.decode(batch({"tokens": PROMPT}))
        first = drafted(context, GUESSES[:1])
        with pytest.raises(NoRoomError):
            drafted(context, GUESSES)
        assert context.room == 1 and np.array_equal(drafted(context, GUESSES[:1]), first)


@pytest.mark.parametrize("name", ["glm4moe", "qwen35"])
def test_saved_sequences_pass_between_contexts_with_any_head_or_none(headed, tmp_path, name):
    own = headed(name).description
    plain = describe(open_checkpoint(headed(name).folder))
    other = plain.with_head(replace(own_mtp(plain), fingerprint=lambda: "another"))
    for number, writer in enumerate((own, plain)):
        with running(writer) as context:
            context.decode(batch({"tokens": PROMPT}))
            context.save(tmp_path / str(number))
            expected = context.decode(batch({"tokens": [5]})).logits
    assert [(tmp_path / name).read_bytes()[8] for name in "01"] == [1, 1]
    assert (tmp_path / "0").stat().st_size > (tmp_path / "1").stat().st_size
    drafts = []
    for reader, path in ((own, "0"), (own, "1"), (other, "0"), (plain, "0")):
        with running(reader) as context:
            # Pages that were used before must not show through.
            context.decode(batch({"tokens": tokens(40, len(drafts) + 5)}))
            context.remove(0)
            context.load(tmp_path / path)
            drafts.append(reader.head and drafted(context, GUESSES).tobytes())
            assert np.array_equal(context.decode(batch({"tokens": [5]})).logits, expected)
    assert after_prompt(own).tobytes() == drafts[0] != drafts[1] == drafts[2]
    assert np.isfinite(np.frombuffer(drafts[1], np.float32)).all()
    damaged = bytearray((tmp_path / "0").read_bytes())
    damaged[-40] ^= 1
    (tmp_path / "0").write_bytes(damaged)
    with running(plain) as context, pytest.raises(FileError, match="checksum"):
        context.load(tmp_path / "0")


@pytest.mark.parametrize("name", ["deepseek-v3", "qwen35", "nemotron-h-moe"])
def test_a_head_comes_from_another_file_or_folder(headed, gguf, tmp_path, name):
    model, folder = headed(name), tmp_path / "folder"
    folder.mkdir()
    shutil.copy(model.folder / "config.json", folder)
    save_file(model.tensors, folder / "model.safetensors")
    target, expected = model.plain.description, after_prompt(model.description)
    for source in (head_alone(gguf(name), tmp_path / "mtp.gguf", ("token_embd", "output")), folder, model.folder):
        assert np.array_equal(after_prompt(target.with_head(mtp_from(open_checkpoint(source), target))), expected)


def test_a_head_that_does_not_fit_is_refused_by_name(tiny, gguf, tmp_path):
    target, alone = tiny("glm4moe").description, open_checkpoint(head_alone(gguf("glm4moe"), tmp_path / "mtp.gguf"))
    with pytest.raises(FileError, match="for a glm4moe of 3 layers, 128 wide, and the model is a qwen35"):
        mtp_from(alone, tiny("qwen35").description)
    # A whole model that is no twin of the target may still draft by itself.
    assert mtp_from(open_checkpoint(gguf("qwen35")), target) is None
    assert mtp_from(open_checkpoint(tiny("glm4moe").folder), target) is None
    for name, error, words in (
        ("token_embd.weight", FileError, f"for 8 tokens, and the model has {VOCAB}"),
        (f"blk.{LAYERS}.nextn.eh_proj.weight", FileError, r"eh_proj.weight is \[8, 128\]"),
        (f"blk.{LAYERS}.odd.weight", UnsupportedError, "odd.weight is no part of the MTP head"),
    ):
        with pytest.raises(error, match=words):
            mtp_from(replace(alone, tensors={**alone.tensors, name: Tensor.of(name, np.ones((8, WIDTH)))}), target)


@families
def test_a_head_that_is_right_has_every_guess_accepted(gguf, tmp_path, name):
    with plait.load(write_counter(gguf(name), tmp_path / "right.gguf"), speculate="draft", draft_min=4) as model:
        for prompt in ([20, 21, 22], [*range(20, 60), 100]):
            reply = model.generate(prompt, **GREEDY)
            assert list(reply.tokens) == list(range(prompt[-1] + 1, prompt[-1] + 41))
            assert reply.usage.accepted_tokens == reply.usage.drafted_tokens >= 30


def test_a_head_that_is_wrong_changes_no_output(gguf, tmp_path):
    right, wrong = (write_counter(gguf("qwen35"), tmp_path / f"{step}.gguf", step) for step in (1, 2))
    head = head_alone(wrong, tmp_path / "mtp.gguf")
    with plait.load(right, draft=head, speculate="draft", draft_min=4) as model:
        reply = model.generate([20], **GREEDY)
    assert list(reply.tokens) == list(range(21, 61))
    assert reply.usage.accepted_tokens == 0 < reply.usage.drafted_tokens


def test_without_speculation_no_weight_of_the_head_is_loaded(gguf, monkeypatch):
    from plait.backends.cpu.backend import CpuBackend

    names, load = set(), CpuBackend.load

    def watched(backend, graph, progress=None):
        names.update(matrix.name for matrix in graph.matrices)
        load(backend, graph, progress)

    monkeypatch.setattr(CpuBackend, "load", watched)
    for options, loaded in (({"speculate": False}, False), ({}, True)):
        with plait.load(gguf("glm4moe"), **options) as model:
            assert any(name.startswith(f"blk.{LAYERS}.ffn") for name in names) == loaded
            model.generate([5], max_tokens=2)
            assert any(name.startswith(f"blk.{LAYERS}.") for name in names) == loaded


def test_a_model_whose_own_head_is_broken_runs_without_it_and_says_so(gguf, tmp_path, capsys):
    file = open_checkpoint(gguf("glm4moe"))
    write_gguf(tmp_path / "m.gguf", file.metadata, {k: x for k, x in file.tensors.items() if "hnorm" not in k})
    with plait.load(tmp_path / "m.gguf") as model:
        assert len(model.generate([5], max_tokens=2, ignore_eos=True).tokens) == 2
    assert "nextn.hnorm.weight is missing" in capsys.readouterr().err


def test_a_heads_matrices_get_the_same_types_in_a_file_as_at_load(headed, tmp_path):
    folder = headed("glm-dsa").folder
    convert(folder, tmp_path / "m.gguf", "Q8_0")
    with plait.load(tmp_path / "m.gguf") as one, plait.load(folder, quant="Q8_0") as other:
        written, loaded = ({x.name: x.layout for x in model.description.loadable().matrices} for model in (one, other))
    assert written == loaded and f"blk.{LAYERS}.indexer.proj.weight" in written
