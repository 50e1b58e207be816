import math

import numpy as np
import pytest

from plait.engine.options import SamplingOptions
from plait.errors import InputError, UnsupportedError


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", -1),
        ("max_tokens", 1.5),
        ("max_tokens", True),
        ("n", 0),
        ("n", 129),
        ("seed", "7"),
        ("seed", 2**64),
        ("temperature", -0.1),
        ("temperature", math.nan),
        ("temperature", math.inf),
        ("temperature", 10**400),
        ("temperature", "hot"),
        ("top_p", 1.01),
        ("min_p", -1),
        ("repeat_penalty", 0),
        ("dry_base", 0.5),
        ("ignore_eos", "no"),
        ("stop", ""),
        ("stop", ["a", 1]),
        ("stop", b"a"),
        ("stop", ["a"] * 257),
        ("stop", "a" * 1025),
        ("dry_sequence_breakers", ["\ud800"]),
        ("logprobs", True),
        ("logit_bias", [1]),
        ("logit_bias", {-1: 1}),
        ("logit_bias", {"a": 1}),
        ("logit_bias", {1: math.inf}),
        ("logit_bias", {1: math.nan}),
        ("logit_bias", {1: np.zeros(2)}),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(InputError, match=name) as caught:
        SamplingOptions().updated({name: value})
    assert len(str(caught.value)) < 200


def test_unknown_and_unsupported_options_are_refused():
    with pytest.raises(InputError, match="unknown option 'max_new_tokens'"):
        SamplingOptions().updated({"max_new_tokens": None})
    with pytest.raises(UnsupportedError, match="mirostat 1"):
        SamplingOptions().updated({"mirostat": 1})


def test_none_keeps_the_default_and_values_are_made_plain():
    defaults = SamplingOptions().updated({"temperature": 0.3})
    options = defaults.updated({"temperature": None, "top_k": np.int64(3), "stop": "x", "logit_bias": {2: -math.inf}})
    assert options == SamplingOptions(temperature=0.3, top_k=3, stop=("x",), logit_bias={2: -math.inf})
