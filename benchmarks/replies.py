"""The time to parse a reply, at two lengths, for each format: `python benchmarks/replies.py`.

The time for a piece should not grow with the length, whether the reply is a call or only looks like many.
"""

from time import perf_counter

from plait.text.turns.formats import CALL_FORMATS, Calls, Shape, layout_of
from plait.text.turns.parser import ReplyParser

PIECE = 4
LENGTHS = (8_000, 128_000)


def replies(calls: Calls, length: int) -> dict[str, str]:
    words = ("some <b> words " * length)[:length]
    head = calls.openings[0].replace("NAME", "f").replace("ID", "0")
    if tags := calls.tags:
        arguments = tags.open.replace("KEY", "a") + words + tags.padding + tags.close
    else:
        key = '"a"' if calls.is_json else "a"
        arguments = f"{{{key}:{calls.quote}{words}{calls.quote}}}"
    return {
        "reasoning": f"<think>{words}</think>",
        "call": head + arguments + calls.tail + calls.close,
        "broken calls": (head * length)[:length],
    }


def microseconds(calls: Calls, text: str) -> float:
    parser = ReplyParser(Shape(layout_of("<think>"), "turn", calls, {"f": {}}))
    started = perf_counter()
    for start in range(0, len(text), PIECE):
        parser.push(text[start : start + PIECE])
    parser.push("", last=True)
    return (perf_counter() - started) * 1e6 * PIECE / len(text)


def main() -> None:
    print(f"microseconds for {PIECE} characters, in replies of {LENGTHS[0]} / {LENGTHS[1]}")
    for calls in CALL_FORMATS:
        short, long = (replies(calls, length) for length in LENGTHS)
        times = [
            f"{kind} {microseconds(calls, short[kind]):.1f} / {microseconds(calls, long[kind]):.1f}" for kind in short
        ]
        print(", ".join(times), repr(calls.head), sep="  ")


if __name__ == "__main__":
    main()
