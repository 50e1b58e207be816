from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.errors import InputError
from plait.text.tokenizer import Tokenizer
from tests.text.sources import byte_metadata, fixture_metadata, needs_fixtures, random_texts


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.from_gguf(byte_metadata(["<s>", "</s>", "<s>!"], ["<think>", "é"], add_bos_token=True))


@pytest.fixture(scope="module")
def llama():
    return Tokenizer.from_gguf(fixture_metadata("llama-spm"))


def byte_ids(tokenizer):
    return {tokenizer.token_bytes(token)[0]: token for token in range(256)}


def test_markers_are_parsed_only_on_request(tokenizer):
    assert tokenizer.encode("</s><s>!<think>", add_special=False) == [257, 258, 259]
    plain = tokenizer.encode("</s><think>", add_special=False, parse_special=False)
    assert [tokenizer.token_bytes(token) for token in plain] == [b"<", b"/", b"s", b">", b"<think>"]


def test_exactly_one_bos(tokenizer):
    assert tokenizer.encode("<s>a") == tokenizer.encode("a") == [256, byte_ids(tokenizer)[97]]
    assert tokenizer.encode("") == [256]


@settings(derandomize=True, deadline=None)
@given(st.text())
def test_decoding_undoes_encoding(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text, parse_special=False)) == text


def test_surrogates_and_nuls(tokenizer):
    assert tokenizer.decode(tokenizer.encode("a\0\ud800b\udc80\ud83d\ude42")) == "a\0\ufffdb\ufffd🙂"


@settings(derandomize=True, deadline=None)
@given(st.lists(st.binary(max_size=2) | st.text(max_size=2).map(str.encode)).map(b"".join))
def test_a_stream_is_the_bytes_decoded_whole(tokenizer, data):
    ids, decoder = byte_ids(tokenizer), tokenizer.decoder()
    assert "".join(decoder.push(ids[byte]) for byte in data) + decoder.flush() == data.decode(errors="replace")


def test_a_character_comes_with_its_last_byte(tokenizer):
    ids, decoder = byte_ids(tokenizer), tokenizer.decoder()
    assert [decoder.push(ids[byte]) for byte in "🙂".encode() + b"\xffa"] == ["", "", "", "🙂", "\ufffd", "a"]


def test_streams_hide_control_tokens_and_padding(tokenizer):
    assert [tokenizer.decoder().push(token) for token in (257, 259, 260, 261, 999)] == ["", "<think>", "é", "", ""]
    assert tokenizer.decoder(special=True).push(257) == "</s>"


@needs_fixtures
def test_the_leading_space_is_kept_only_when_continuing(llama):
    _, world = llama.encode("Hello world", add_special=False)
    assert llama.decoder().push(world) == " world"
    assert llama.decoder(continuing=False).push(world) == "world"
    assert llama.decode(llama.encode("  two 🙂\n")) == "  two 🙂\n"


@pytest.mark.parametrize("ids", [[-1], [261], [2**64], [1.0], ["a"], [None]])
def test_bad_ids(tokenizer, ids):
    with pytest.raises(InputError, match="0 to 260"):
        tokenizer.decode(ids)


def test_decoding_in_bulk_takes_any_integers_and_may_hide_markers(tokenizer):
    ids = tokenizer.encode("é</s><think>🙂")
    assert tokenizer.decode(np.array(ids)) == tokenizer.decode(iter(ids)) == "é</s><think>🙂"
    assert tokenizer.decode(ids[:-1], special=False) == "é<think>\ufffd"
    assert tokenizer.decode([]) == ""


def test_bad_text(tokenizer):
    with pytest.raises(InputError, match="bytes"):
        tokenizer.encode(b"a")


@needs_fixtures
def test_threads_get_the_same_ids(llama):
    jobs = [(text + "</s>", bool(number % 2)) for number, text in enumerate(random_texts(40))]
    fresh = Tokenizer.from_gguf(fixture_metadata("llama-spm"))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda job: fresh.encode(job[0], parse_special=job[1]), jobs))
    assert found == [llama.encode(text, parse_special=parse) for text, parse in jobs]
