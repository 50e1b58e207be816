from hypothesis import given, settings
from hypothesis import strategies as st

from plait.adapter import Mix
from plait.engine.speculation.drafter import Draft
from plait.engine.speculation.lookup import Lookup, longest_match
from plait.engine.speculation.transcript import BLANK


def guess(lookup, text, most=6):
    lookup.copy(1, 0, 0)
    lookup.follow(0, [None if row == BLANK else ord(row) for row in text[:-1]])
    draft = Draft(0, len(text) - 1, ord(text[-1]), most, Mix({}), None)
    next(lookup.draft([draft]))
    return "".join(map(chr, draft.tokens))


@settings(derandomize=True, max_examples=300)
@given(st.text("abc", min_size=1, max_size=40))
def test_the_match_is_the_longest_and_then_the_latest(text):
    matches = [(n, end) for end in range(len(text)) for n in range(1, end + 1) if text.endswith(text[end - n : end])]
    assert longest_match(text, 0, len(text) - 1)[::-1] == max(matches, default=(0, 0))


def test_it_copies_what_followed():
    assert guess(Lookup(), "the cat sat down; the cat") == " sat d"
    assert guess(Lookup(), "abcdefg") == ""


def test_a_loop_goes_on():
    assert guess(Lookup(), "abababab") == "ababab"


def test_a_picture_is_never_guessed():
    assert guess(Lookup(), f"look at{BLANK * 9} look a") == "t"


def test_copying_resumes_near_an_edit():
    lookup, source = Lookup(), "0123456789=old;first,=new;second|"
    assert guess(lookup, source + "0123456789=") == "old;fi"
    assert guess(lookup, source + "0123456789=X;") == "first,"
    assert guess(Lookup(), source + "0123456789=X;") == "s"
