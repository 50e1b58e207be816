import re

from hypothesis import given, settings
from hypothesis import strategies as st

from plait.engine.stops import IndentScanner, StopScanner


def test_a_stop_spread_over_pieces_emits_none_of_itself():
    scanner = StopScanner(["d e f"])
    assert [scanner.push(piece) for piece in ["c", " d", " e", " f g", " h"]] == ["c", " ", "", "", ""]
    assert (scanner.found, scanner.flush()) == ("d e f", "")


def test_held_text_is_released_once():
    scanner = StopScanner(["Ann:"])
    assert [scanner.push(piece) for piece in [" Ann", "!", " An"]] == [" ", "Ann!", " "]
    assert (scanner.flush(), scanner.flush(), scanner.found) == ("An", "", None)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_it_agrees_with_searching_the_whole_text_after_each_piece(pieces, stops):
    scanner, text, emitted = StopScanner(stops), "", ""
    for piece in pieces:
        text += piece
        emitted += scanner.push(piece)
        if starts := [text.index(stop) for stop in stops if stop in text]:
            assert scanner.found
            assert emitted == text[: min(starts)]
            return
        assert emitted == text or any(stop.startswith(text[len(emitted) :]) for stop in stops)
    assert emitted + scanner.flush() == text


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.text("a \t\n", max_size=4)), st.integers(1, 3))
def test_an_indented_block_ends_in_the_same_place_however_it_is_cut(pieces, least):
    scanner, text = IndentScanner(least), "".join(pieces)
    shallow = re.search(rf"\n[ \t]{{0,{least - 1}}}(?=[^ \t])", text)
    assert "".join(map(scanner.push, pieces)) == (text[: shallow.end()] if shallow else text)
    assert scanner.ended == bool(shallow)
