import re

from tests.cli.test_run import GREEDY


def test_llama_cpps_draft_flags_and_the_summary(command, llama):
    flags = "-md", llama, "-ngld", "99", "--draft-p-min", "0.8", "--draft-max", "4", "--draft-min", "2"
    guessed = command("run", llama, "Hi", *GREEDY, *flags)
    plain = command("run", llama, "Hi", *GREEDY, *flags, "--no-speculate")
    assert guessed.out == plain.out
    assert re.search(r"; [1-9]\d* of \d+ guesses accepted", guessed.err)
    assert "guesses" not in plain.err
