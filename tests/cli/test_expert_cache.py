import re


def test_the_answer_is_the_same_and_the_summary_gives_the_hit_rate(command, tiny):
    arguments = ("run", tiny("granitemoe").gguf, "the thin", "-n", 8, "--temp", 0)
    plain, cached = command(*arguments), command(*arguments, "--expert-cache", "1g")
    assert (cached.status, cached.out) == (0, plain.out)
    assert re.search(r"expert cache on cpu: \d+ MiB, [1-9]\d% hits", cached.err)
    assert "expert cache" not in plain.err


def test_a_size_that_is_not_one_is_refused(command, tiny):
    assert command("run", tiny("granitemoe").gguf, "hi", "--expert-cache", "lots").refused("a size such as 200M")
