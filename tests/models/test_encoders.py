import json
import shutil

import numpy as np
import pytest

from plait.errors import UnsupportedError
from plait.formats import open_checkpoint
from plait.models import describe
from tests.models.running import TOLERANCE, batch, every_row, reference, running, tokens
from tests.tiny import EMBEDDERS, RERANKERS, nmse

LENGTHS = (70, 1, 33, 12)


def texts(description):
    """Sequences of unequal length, with token types where the model has two."""
    for seq, length in enumerate(LENGTHS):
        types = {"tags": (np.arange(length) > length // 2).astype(int)} if description.tag_count > 1 else {}
        yield {"tokens": tokens(length, seq), "seq": seq, **types}


def inputs(span):
    return {"input_ids": span["tokens"]} | ({"token_type_ids": span["tags"]} if "tags" in span else {})


@pytest.mark.parametrize("name", EMBEDDERS)
def test_hidden_states_match_transformers_in_any_company(tiny, name):
    description = tiny(name).description
    spans = list(texts(description))
    with running(description) as context:
        together = context.decode(batch(*spans), hidden="all")
    with running(description, threads=1, micro_batch=16) as context:
        alone = [context.decode(batch(span), hidden="all").hidden for span in spans]
    assert together.logits is None and not description.generates
    assert np.array_equal(together.hidden, np.concatenate(alone))
    for found, span in zip(alone, spans, strict=True):
        assert nmse(found, reference(tiny(name).model.base_model, **inputs(span)).last_hidden_state[0]) <= TOLERANCE


@pytest.mark.parametrize("name", RERANKERS)
def test_scores_match_transformers(tiny, name):
    description = tiny(name).description
    spans = list(texts(description))
    with running(description) as context:
        found = context.decode(batch(*(span | {"outputs": "first"} for span in spans))).logits
    assert (description.pooling, description.labels) == ("rank", tiny(name).model.config.num_labels)
    assert nmse(found, [reference(tiny(name).model, **inputs(span)).logits[0] for span in spans]) <= TOLERANCE


def test_layers_share_their_pages_where_windows_agree(tiny):
    assert len(tiny("bert").description.states) == 1
    assert sorted(state.window or 0 for state in tiny("modern-bert").description.states) == [0, 9]


def test_roberta_loses_the_positions_before_its_first(tiny):
    model = tiny("xlm-roberta")
    assert model.description.context_length == model.description.max_position == 510
    expected = reference(model.model, input_ids=tokens(510)).last_hidden_state[0]
    assert nmse(every_row(model.description, tokens(510)), expected) <= TOLERANCE


def sentence_transformer(source, folder, kinds, pooling, **files):
    shutil.copytree(source, folder)
    places = ["", *(f"{i}_{kind}" for i, kind in enumerate(kinds, 1))]
    modules = zip(["Transformer", *kinds], places, strict=True)
    files["modules"] = [{"type": f"sentence_transformers.models.{kind}", "path": place} for kind, place in modules]
    (folder / "1_Pooling").mkdir()
    for name, value in {"1_Pooling/config": pooling, **files}.items():
        (folder / f"{name}.json").write_text(json.dumps(value))
    return describe(open_checkpoint(folder))


@pytest.mark.parametrize(
    ("name", "kinds", "config", "pooling"),
    [
        ("bert", ["Pooling"], {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "cls"),
        ("bert", ["Pooling", "Normalize"], {"pooling_mode": "mean"}, "mean"),
        ("llama3", ["Pooling", "Normalize"], {"pooling_mode_lasttoken": True}, "last"),
    ],
)
def test_sentence_transformers_settings_are_followed(tiny, tmp_path, name, kinds, config, pooling):
    length = {"max_seq_length": 100}
    found = sentence_transformer(tiny(name).folder, tmp_path / "m", kinds, config, sentence_bert_config=length)
    assert (found.pooling, found.normalize, found.max_length) == (pooling, "Normalize" in kinds, 100)
    assert found.context_length == 512 and not found.generates


@pytest.mark.parametrize(
    ("kinds", "config", "files", "cause"),
    [
        (["Pooling", "Dense"], {"pooling_mode": "mean"}, {}, "Dense"),
        (["Pooling"], {"pooling_mode_max_tokens": True}, {}, "max_tokens"),
        (["Pooling"], {"pooling_mode": ["cls", "mean"]}, {}, "pooling_mode"),
        (["Pooling"], {"pooling_mode": "cls"}, {"sentence_bert_config": {"do_lower_case": True}}, "do_lower_case"),
        (
            ["Pooling"],
            {"pooling_mode": "cls"},
            {"config_sentence_transformers": {"prompts": {"q": "query: "}, "default_prompt_name": "q"}},
            "default_prompt_name",
        ),
    ],
)
def test_other_sentence_transformers_settings_are_refused(tiny, tmp_path, kinds, config, files, cause):
    with pytest.raises(UnsupportedError, match=cause):
        sentence_transformer(tiny("llama").folder, tmp_path / "m", kinds, config, **files)
