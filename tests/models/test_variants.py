"""Other spellings and settings of families that the conformance tests cover, and files as others write them."""

from dataclasses import replace

import pytest

from plait.errors import PlaitError
from plait.formats import open_checkpoint
from plait.models import describe
from plait.models.adapter_files.loading import load_adapter
from tests.adapter_files import save_peft
from tests.models.running import TOLERANCE, batch, every_row, reference, running, tokens
from tests.models.test_peer import peer
from tests.recipes import popular
from tests.tiny import VARIANTS, nmse

IDS = tokens(40)


def reconfigured(model, config):
    return describe(replace(open_checkpoint(model.folder), metadata=config))


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_and_its_converted_file_match_transformers(tiny, name):
    expected = reference(tiny(name).model, input_ids=IDS).logits[0]
    for description in (tiny(name).description, describe(open_checkpoint(tiny(name).gguf))):
        assert nmse(every_row(description, IDS), expected) <= TOLERANCE


@pytest.mark.parametrize("name", popular.DECODERS | popular.VARIANTS)
def test_a_publishers_config_means_what_transformers_makes_of_it(tiny, name):
    model, config = tiny(name), (popular.DECODERS | popular.VARIANTS)[name][1]
    found = reconfigured(model, {"model_type": model.model.config.model_type, **config})
    assert nmse(every_row(found, IDS), every_row(model.description, IDS)) <= 1e-9


# What llama.cpp's converter writes for each, where that differs from ours. None is a key that it leaves out.
THEIRS = {
    "ministral3": {"rope.scaling.attn_factor": None, "rope.scaling.yarn_log_multiplier": 1.0},
    "llama4-text": dict.fromkeys(
        [
            *(f"attention.{key}" for key in ("sliding_window", "sliding_window_pattern", "rope_pattern")),
            *("attention.temperature_length", "attention.temperature_scale", "plait.qk_norm"),
        ]
    ),
    "lfm2": {"attention.key_length": None, "attention.value_length": None, "rope.dimension_count": None},
    "granitehybrid-dense": {"expert_count": 0, "expert_used_count": 0, "expert_shared_feed_forward_length": 96},
    "hy-v3": {"expert_gating_func": 2, "leading_dense_block_count": None},
    "cohere2moe": {"expert_shared_feed_forward_length": 128, "rope.scaling.type": "none"},
    "mimo2": {"rope.dimension_count_swa": None, "attention.sliding_window_pattern": [0, 1, 1], "expert_gating_func": 2},
    "step35": {
        **dict.fromkeys(("rope.dimension_count", "rope.dimension_count_swa", "attention.scale")),
        "moe_every_n_layers": 1,
        "leading_dense_block_count": 1,
    },
}


def as_theirs(model, name):
    file = open_checkpoint(model.gguf)
    changes = {f"{model.description.architecture}.{key}": value for key, value in THEIRS[name].items()}
    return replace(file, metadata={key: x for key, x in (file.metadata | changes).items() if x is not None})


@pytest.mark.parametrize("name", THEIRS)
def test_llama_cpps_keys_give_the_same_model(tiny, name):
    assert nmse(every_row(describe(as_theirs(tiny(name), name)), IDS), every_row(tiny(name).description, IDS)) <= 1e-7


@pytest.mark.peer
@pytest.mark.parametrize("name", THEIRS)
def test_llama_cpp_reads_those_keys_alike(tiny, tmp_path, name):
    from plait.formats.gguf_writer import write_gguf

    file = as_theirs(tiny(name), name)
    write_gguf(tmp_path / "model.gguf", file.metadata, file.tensors)
    with peer(tmp_path / "model.gguf") as llama:
        assert nmse(llama.decode({0: IDS}, "all"), every_row(describe(file), IDS)) <= TOLERANCE


def test_llama4s_built_in_chunks_and_temperature_are_the_published_ones(tiny):
    model = tiny("llama4-text")

    def settings(description):
        fields = ("window", "chunked", "length", "offset", "scale")
        return [[getattr(node, field, None) for field in fields] for node in description.graph().nodes]

    assert settings(describe(as_theirs(model, "llama4-text"))) == settings(model.description)


def test_an_adapter_finds_a_shared_expert_that_is_stored_as_the_plain_ffn(tiny, tmp_path):
    model = tiny("granitehybrid-dense")
    expected = reference(save_peft(model, tmp_path, target_modules=["input_linear", "output_linear"]), input_ids=IDS)
    adapter = load_adapter(tmp_path, model.description, {}, None)
    with running(model.description) as context:
        found = context.decode(batch({"tokens": IDS, "adapters": {adapter: 1}})).logits
    assert nmse(found, expected.logits[0]) <= TOLERANCE < nmse(found, every_row(model.description, IDS))


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, "mistral4"),
        ("lfm2", {"layer_types": ["conv", "sliding_attention", "conv"]}, "layer_types"),
        ("lfm2", {"is_causal": False}, "attention.causal"),
        ("granitehybrid", {"time_step_limit": [0, 5]}, "time_step_limit"),
        ("cohere2moe", {"expert_selection_fn": "tanh"}, "expert_selection_fn"),
        ("step35-text", {"rope_parameters": None, "rope_theta": [1e4, 1e4, 1e5]}, "rope_theta"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tiny, name, changes, words):
    with pytest.raises(PlaitError, match=words):
        reconfigured(tiny(name), open_checkpoint(tiny(name).folder).metadata | changes)
