import re

import pytest


@pytest.mark.parametrize(
    ("flag", "text"), [("-j", '{"enum": [12, 34]}'), ("--grammar", 'root ::= "12" | "34"'), ("--regex", "12|34")]
)
def test_a_constraint_as_a_flag(command, llama, flag, text):
    assert re.fullmatch("(12|34)\n", command("run", llama, "Hi", flag, text).out)


@pytest.mark.parametrize(
    ("flag", "text"), [("--json-schema-file", '{\n"const": 12\n}\n'), ("--grammar-file", '# é\nroot ::=\n "12"\n')]
)
def test_a_constraint_in_a_file_saved_on_windows(command, llama, tmp_path, flag, text):
    path = tmp_path / "my rules.txt"
    path.write_text(text, "utf-8-sig", newline="\r\n")
    assert command("run", llama, "Hi", flag, path).out == "12\n"


def test_bad_constraints_are_refused_in_a_line(command, llama):
    assert command("run", llama, "Hi", "-j", "{").refused("not JSON")
    assert command("run", llama, "Hi", "-q", "--grammar", "root ::= x").refused("x is not defined")
    assert command("run", llama, "Hi", "--grammar", "a", "--grammar-file", "b").refused("not both")
    assert command("run", llama, "Hi", "--grammar-file", "absent.gbnf").refused("cannot read absent.gbnf")
