"""The flags that steer sampling, by llama.cpp's names."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

from plait.cli.parser import UsageError
from plait.cli.terminal import read_input
from plait.engine.options import SamplingOptions

# The option, its type, its flags beyond --the-option, and its help.
_NUMBERS = (
    ("max_tokens", int, ("-n", "--n-predict", "--predict"), "the most tokens to generate; -1 is no limit"),
    ("n_indent", int, (), "stop at a line that is indented less than this"),
    ("t_max_predict_ms", float, (), "stop at the first line break after this many milliseconds"),
    ("seed", int, ("-s",), "makes an answer repeatable; -1 is random"),
    ("temperature", float, ("--temp",), "0 takes the likeliest token"),
    ("top_k", int, (), "keep this many tokens; 0 is off"),
    ("top_p", float, (), "keep tokens up to this total probability; 1 is off"),
    ("min_p", float, (), "keep tokens with this share of the best one's probability; 0 is off"),
    ("typical_p", float, ("--typical",), "locally typical sampling; 1 is off"),
    ("top_n_sigma", float, ("--top-nsigma",), "keep logits this many deviations from the best; 0 is off"),
    ("repeat_penalty", float, (), "1 is off"),
    ("presence_penalty", float, (), "0 is off"),
    ("frequency_penalty", float, (), "0 is off"),
    ("repeat_last_n", int, (), "how many tokens the penalties look back; -1 is all"),
    ("dry_multiplier", float, (), "the strength of the DRY penalty on repeated runs; 0 is off"),
    ("dry_base", float, (), "how fast it grows with a run's length"),
    ("dry_allowed_length", int, (), "the shortest run that it penalizes"),
    ("dry_penalty_last_n", int, (), "how many tokens it looks back; -1 is all"),
    ("xtc_probability", float, (), "how often XTC drops the likeliest tokens; 0 is off"),
    ("xtc_threshold", float, (), "the probability from which it drops them"),
    ("mirostat", int, (), "0 or 2"),
    ("mirostat_tau", float, ("--mirostat-ent",), "mirostat's target surprise"),
    ("mirostat_eta", float, ("--mirostat-lr",), "mirostat's learning rate"),
)


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("sampling (defaults: the model's own, else llama.cpp's)").add_argument
    for name, kind, flags, text in _NUMBERS:
        add(*flags, "--" + name.replace("_", "-"), dest=name, type=kind, metavar="N" if kind is int else "X", help=text)
    add("-r", "--stop", "--reverse-prompt", action="append", metavar="TEXT", help="end the answer before this text")
    add("--ignore-eos", action="store_true", help="never end the answer with an end token")
    add("-l", "--logit-bias", action="append", type=_bias, metavar="ID+X", help="such as 15043+1 or 15043-inf")
    add("--samplers", metavar="A;B", help="the steps to apply, in order, such as top_k;temperature")
    add("--dry-sequence-breaker", action="append", metavar="TEXT", help="text that ends a run; `none` for no such text")
    add = parser.add_argument_group("structured output").add_argument
    add("-j", "--json-schema", metavar="JSON", help="answer in JSON that matches this schema; {} is any JSON")
    add("-jf", "--json-schema-file", metavar="FILE", help="read the schema from a file")
    add("--grammar", metavar="TEXT", help="answer in this grammar, written in GBNF or Lark")
    add("--grammar-file", metavar="FILE", help="read the grammar from a file")
    add("--regex", metavar="PATTERN", help="answer with text that this regular expression matches whole")


def options(args: Namespace) -> dict[str, Any]:
    """The options for `chat` or `generate`, checked before the model is loaded. None is the model's default."""
    found = {name: getattr(args, name) for name, *_ in _NUMBERS}
    if args.max_tokens in (-1, -2):
        found["max_tokens"] = None
    if args.seed == -1:
        found["seed"] = None
    found |= {
        "json_schema": _text_or_file("--json-schema", args.json_schema, args.json_schema_file),
        "grammar": _text_or_file("--grammar", args.grammar, args.grammar_file),
        "regex": args.regex,
        "stop": args.stop,
        "samplers": None if args.samplers is None else args.samplers.split(";"),
        "ignore_eos": args.ignore_eos,
        "logit_bias": dict(args.logit_bias or ()),
        "dry_sequence_breakers": () if args.dry_sequence_breaker == ["none"] else args.dry_sequence_breaker,
    }
    SamplingOptions().updated(found)
    return found


def _text_or_file(flag: str, text: str | None, path: str | None) -> str | None:
    if text is not None and path is not None:
        raise UsageError(f"give {flag} or {flag}-file, not both")
    return text if path is None else read_input(path)


def _bias(text: str) -> tuple[int, float]:
    if match := re.fullmatch(r"(\d{1,9})([-+](?:inf|\d+\.?\d*|\.\d+))", text):
        return int(match[1]), float(match[2])
    raise ArgumentTypeError(f"{text!r} is not a token id, a sign and a number, such as 15043+1")
