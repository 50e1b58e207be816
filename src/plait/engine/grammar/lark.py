"""Every kind of constraint, written in one language: llguidance's Lark."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from plait.engine.grammar.gbnf import gbnf_to_lark
from plait.engine.options import SamplingOptions
from plait.errors import InputError
from plait.text.tokenizer import Tokenizer

# Unbounded white space lets a model that has nothing to say go on for ever.
_WHITE_SPACE = r" |\n{1,2}[ \t]{0,40}"


def json_rule(schema: Mapping[str, Any] | bool, *, lenient: bool = False) -> str:
    """The body of a rule that matches the schema. `lenient` skips keywords that cannot be enforced."""
    if schema is False:
        raise InputError("json_schema is false, which nothing matches")
    settings = {"whitespace_pattern": _WHITE_SPACE, "lenient": lenient, "coerce_one_of": lenient}
    return "%json " + json.dumps({**({} if schema is True else schema), "x-guidance": settings})


def constraint_rule(options: SamplingOptions, tokenizer: Tokenizer) -> str | None:
    """The body of a rule that matches what the options ask for, to build a larger grammar around."""
    if options.grammar is None:
        return _simple_rule(options)
    return f"%lark {{\n{lark_source(options, tokenizer)}\n}}"


def with_lark(options: SamplingOptions, source: str) -> SamplingOptions:
    """The options, with this grammar in place of any constraint that they had."""
    return replace(options, json_mode=False, json_schema=None, regex=None).updated({"grammar": source})


def lark_source(options: SamplingOptions, tokenizer: Tokenizer) -> str:
    """The whole grammar of options that have a constraint."""
    if options.grammar is None:
        return f"start: {_simple_rule(options)}"
    if re.search(r"^[ \t]*(%llguidance\b|[?!]?start[ \t]*:(?!:=))", options.grammar, re.MULTILINE):
        return options.grammar
    return gbnf_to_lark(options.grammar, tokenizer)


def _simple_rule(options: SamplingOptions) -> str | None:
    if options.json_schema is not None:
        return json_rule(options.json_schema)
    if options.regex is not None:
        from llguidance import regex_to_lark

        # It would be dropped without a word.
        if (len(options.regex) - len(options.regex.rstrip("\\"))) % 2:
            raise InputError("regex ends with a lone backslash")
        return f"/{regex_to_lark(options.regex, 'dw')}/"
    return json_rule({"type": "object"}) if options.json_mode else None
