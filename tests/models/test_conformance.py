"""What every family must do. A family is covered by being registered and having a recipe in tests/recipes/."""

import copy

import numpy as np
import pytest
import torch

import plait
from plait.formats import open_checkpoint
from plait.models import describe
from plait.models.families import FAMILIES
from tests.models.running import TOLERANCE, batch, every_row, reference, running, tokens
from tests.tiny import DECODERS, HIDDEN_BEFORE_NORM, LAYERS, MASKED, RECIPES, STAND_INS, VARIANTS, WIDTH, nmse

# Longer than any recipe's window, and than two pages.
ROWS = 75
decoders = pytest.mark.parametrize("name", DECODERS)
recipes = pytest.mark.parametrize("name", RECIPES)


def test_every_registered_kind_of_checkpoint_has_a_recipe(tiny):
    registered = {(name, source.model_type) for name, family in FAMILIES.items() for source in family.sources}
    covered = {(tiny(name).description.architecture, tiny(name).model.config.model_type) for name in RECIPES | VARIANTS}
    assert covered == registered


@decoders
def test_a_prompt_and_then_steps_match_transformers(tiny, name):
    ids = tokens(ROWS)
    with running(tiny(name).description) as context:
        pieces = [ids[:60], *([token] for token in ids[60:])]
        found = np.concatenate([context.decode(batch({"tokens": piece})).logits for piece in pieces])
    expected = reference(tiny(name).model, input_ids=ids).logits[0]
    assert nmse(found[:60], expected[:60]) <= TOLERANCE
    assert nmse(found[60:], expected[60:]) <= TOLERANCE


def test_f16_weights_match_transformers(tiny):
    model, ids = tiny("llama-biases", dtype="float16"), tokens(ROWS)
    assert nmse(every_row(model.description, ids), reference(model.model, input_ids=ids).logits[0]) <= TOLERANCE


@pytest.mark.parametrize("name", ["llama-biases", "qwen3"])
def test_bf16_weights_are_as_close_as_transformers_is_in_bf16(tiny, name):
    model, ids = tiny(name, dtype="bfloat16"), tokens(ROWS)
    exact = reference(model.model, input_ids=ids).logits[0]
    rounded = reference(copy.deepcopy(model.model).bfloat16(), input_ids=ids).logits[0].float()
    assert nmse(every_row(model.description, ids), exact) <= nmse(rounded, exact)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("llama-biases", {"rope.scaling.factor": 2.5}),
        ("qwen2", {"rope.scaling.original_context_length": 512}),
        ("qwen3", {"rope.scaling.attn_factor": 1.0}),
        ("mistral", {"attention.sliding_window": 25}),
        ("modern-bert", {"attention.sliding_window": 14}),
        ("granitemoe", {"expert_used_count": 4}),
        ("granite", {"residual_scale": 0.55}),
        ("glm4moe", {"expert_group_used_count": 4}),
        ("qwen3moe", {"expert_weights_norm": False}),
        ("smollm3", {"attention.rope_pattern": 1}),
        ("llama", {"attention.layer_norm_rms_epsilon": 0.0}),
    ],
)
def test_the_tolerance_is_tight_enough_to_show_a_wrong_setting(tiny, name, overrides):
    wrong, ids = describe(open_checkpoint(tiny(name).folder), overrides=overrides), tokens(ROWS)
    assert nmse(every_row(wrong, ids), every_row(tiny(name).description, ids)) > 2 * TOLERANCE


@recipes
def test_the_converted_file_gives_the_same_results(tiny, name):
    converted, ids = describe(open_checkpoint(tiny(name).gguf)), tokens(ROWS)
    # A file holds settings as float32, and config.json as decimals.
    assert nmse(every_row(converted, ids), every_row(tiny(name).description, ids)) <= 1e-7
    for fact in ("pooling", "causal", "generates", "context_length", "states", "tag_count", "labels"):
        assert getattr(converted, fact) == getattr(tiny(name).description, fact)


@decoders
def test_bits_do_not_depend_on_cutting_company_or_threads(tiny, name):
    description, ids = tiny(name).description, tokens(ROWS)
    expected = every_row(description, ids)
    for threads, micro_batch, cuts in [(1, 512, [1, 2, 33, 64]), (3, 7, [40, 41])]:
        with running(description, threads, micro_batch=micro_batch) as context:
            found = []
            for piece in np.split(ids, cuts):
                before, after = {"tokens": tokens(5, 1), "seq": 1}, {"tokens": tokens(1, 2), "seq": 2}
                found.append(context.decode(batch(before, {"tokens": piece}, after)).logits[5:-1])
        assert np.array_equal(np.concatenate(found), expected)


@recipes
def test_hidden_modes_and_taps_change_no_bits(tiny, name):
    description, spans = tiny(name).description, [{"tokens": tokens(n, n), "seq": n % 8} for n in (20, 35)]
    with running(description) as context:

        def decode(outputs, **options):
            result = context.decode(batch(*(span | {"outputs": outputs} for span in spans)), **options)
            for span in spans:
                context.remove(span["seq"])
            return result

        whole, last = decode("all", hidden="all"), [19, 54]
        for hidden, rows in [("none", None), ("outputs", last), ("all", slice(None))]:
            result = decode("last", hidden=hidden, taps=[LAYERS - 1] if hidden == "outputs" else [])
            assert whole.logits is None or np.array_equal(result.logits, whole.logits[last])
            assert result.hidden is None if rows is None else np.array_equal(result.hidden, whole.hidden[rows])


@decoders
def test_hidden_states_and_taps_match_transformers(tiny, name):
    ids, description, model = tokens(ROWS), tiny(name).description, tiny(name).model
    with running(description) as context:
        result = context.decode(batch({"tokens": ids, "outputs": "last"}), hidden="all", taps=range(description.layers))
    expected = list(model(torch.tensor([ids]), output_hidden_states=True).hidden_states)
    if name in HIDDEN_BEFORE_NORM:
        with model.get_decoder().layers[-1].register_forward_hook(lambda _, __, rows: expected.__setitem__(-1, rows)):
            model(torch.tensor([ids]))
    # Where the residual has several streams, a tap is their mean, and a hidden state may be all of them.
    for found, states in zip(result.taps.values(), expected[:-1], strict=True):
        assert nmse(found, states.reshape(ROWS, -1, found.shape[1]).mean(1)) <= TOLERANCE
    assert nmse(result.hidden, expected[-1].reshape(ROWS, -1)) <= TOLERANCE


def widened(rows, description):
    """With nothing for deepstack to add."""
    return np.pad(rows, ((0, 0), (0, description.input_width - WIDTH)))


def mixed_logits(name, model, before, rows, after, **inputs):
    """transformers, with embedding rows between tokens."""

    def insert(module, _, result):
        result[0, len(before) : -len(after)] = torch.tensor(rows)

    # The rows go in where `inputs_embeds` would: after Gemma's scale, before Granite's. Other tables see a stand-in.
    with model.get_input_embeddings().register_forward_hook(insert):
        return model(torch.tensor([before + [STAND_INS.get(name, 0)] * len(rows) + after]), **inputs).logits[0]


@decoders
def test_a_mixed_batch_matches_transformers_and_its_own_chunks(tiny, name):
    model, soft = tiny(name).model, np.random.default_rng(1).normal(size=(30, WIDTH)).astype(np.float32)
    spans = [{"tokens": tokens(9)}, {"embeddings": widened(soft, tiny(name).description)}, {"tokens": tokens(12, 1)}]
    with running(tiny(name).description) as context:
        together = context.decode(batch(*spans)).logits
        chunks = [context.decode(batch(span | {"seq": 1})).logits for span in spans]
    assert np.array_equal(together, np.concatenate(chunks))
    assert nmse(together, mixed_logits(name, model, tokens(9), soft, tokens(12, 1))) <= TOLERANCE


def masked_logits(model, ids, first, end):
    """transformers, with rows `first` to `end` seeing each other."""
    row, column = np.indices((len(ids), len(ids)))
    seen = (column <= row) | ((row >= first) & (column < end) & (row < end))
    config = model.config.get_text_config()
    far, near = seen, seen
    if config.model_type.startswith("gemma4"):
        # Only its sliding layers look ahead, and only in the larger models.
        far = column <= row
        near = seen if config.use_bidirectional_attention == "vision" else far
    near = near & (row - column < (getattr(config, "sliding_window", None) or len(ids)))
    full, sliding = (torch.tensor(np.where(mask, 0, -1e30), dtype=torch.float32)[None, None] for mask in (far, near))
    kinds = set(getattr(config, "layer_types", None) or ())
    # Recurrent layers take no mask: they stay causal.
    mask = dict.fromkeys(kinds) | {"full_attention": full, "sliding_attention": sliding} if len(kinds) > 1 else sliding
    return model(torch.tensor([ids]), attention_mask=mask, position_ids=torch.arange(len(ids))[None]).logits[0]


@decoders
def test_bidirectional_spans_of_unequal_length_match_a_masked_run(tiny, name):
    # Rows in all, and the bidirectional ones: a whole sequence, a span longer than the micro-batch, and none.
    shapes = [(13, 0, 13), (ROWS, 10, 55), (20, 0, 0), (6, 0, 6)]
    spans = [
        {"tokens": piece, "seq": seq, "causal": index != 1}
        for seq, (rows, first, end) in enumerate(shapes)
        for index, piece in enumerate(np.split(tokens(rows, seq), [first, end]))
        if len(piece)
    ]
    with running(tiny(name).description, micro_batch=32) as context:
        found = np.split(context.decode(batch(*spans)).logits, np.cumsum([rows for rows, _, _ in shapes]))
    for seq, (rows, first, end) in enumerate(shapes):
        expected = MASKED.get(name, masked_logits)(tiny(name).model, tokens(rows, seq), first, end)
        assert nmse(found[seq], expected) <= TOLERANCE


@pytest.mark.parametrize("name", [name for name, recipe in DECODERS.items() if "mrope_section" in str(recipe[1])])
def test_four_axis_positions_match_transformers(tiny, name):
    model, image = tiny(name).model, np.random.default_rng(2).normal(size=(5 * 9, WIDTH)).astype(np.float32)
    grid = [(7, 7 + 3 * row, 7 + 4 * column, 0) for row in range(5) for column in range(9)]
    spans = [
        {"tokens": tokens(7)},
        {"embeddings": widened(image, tiny(name).description), "positions": grid},
        {"tokens": tokens(6, 1), "positions": range(50, 56)},
    ]
    with running(tiny(name).description) as context:
        found = context.decode(batch(*spans)).logits
    positions = [*((p, p, p) for p in range(7)), *(cell[:3] for cell in grid), *((p, p, p) for p in range(50, 56))]
    # Without a mask, transformers takes a jump in the positions for the start of another sequence.
    inputs = {"position_ids": torch.tensor(positions).T[:, None], "attention_mask": torch.ones(1, len(positions))}
    assert nmse(found, mixed_logits(name, model, tokens(7), image, tokens(6, 1), **inputs)) <= TOLERANCE


@decoders
def test_rollback_copy_and_save_equal_a_cold_run(tiny, name, tmp_path):
    description, ids = tiny(name).description, tokens(ROWS)
    expected = every_row(description, ids)
    with running(description) as context:
        context.decode(batch({"tokens": ids[:47], "snapshots": [10]}))
        # Of seven drafted rows, three were right.
        context.decode(batch({"tokens": ids[47:50] + tokens(4, 9), "snapshots": "all"}))
        context.remove(0, start=50)
        context.copy(0, 1)
        context.save(tmp_path / "saved", seq=0)
        context.load(tmp_path / "saved", seq=2)
        found = context.decode(batch(*({"tokens": ids[50:], "seq": seq} for seq in range(3)))).logits
        assert np.array_equal(found, np.tile(expected[50:], (3, 1)))
        # A snapshot outlasts the window and the steps that follow it.
        context.remove(0, start=10)
        assert np.array_equal(context.decode(batch({"tokens": ids[10:]})).logits, expected[10:])


@decoders
def test_prefix_reuse_equals_a_cold_run(tiny, name):
    first, options = tokens(60), {"max_tokens": 5, "temperature": 0, "ignore_eos": True, "logprobs": 2}
    with plait.load(tiny(name).folder, threads=1, context_size=1024, max_sequences=4) as model:
        following, branching = first + model.generate(first, **options).tokens + tokens(6, 1), first[:45] + tokens(6, 2)
        warm = [model.generate(prompt, **options) for prompt in (following, branching)]
    assert warm[0].usage.cached_tokens >= len(first)
    for prompt, reply in zip((following, branching), warm, strict=True):
        with plait.load(tiny(name).folder, threads=1, context_size=1024, max_sequences=4) as model:
            assert reply.choices == model.generate(prompt, **options).choices
