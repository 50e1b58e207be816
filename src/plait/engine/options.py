"""The options of a request, each with its default and its check."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from reprlib import repr as short
from typing import Any

from plait.batch import MAX_INT
from plait.errors import InputError, UnsupportedError
from plait.runtime.checks import whole

MAX_CHOICES = 128
MAX_STRINGS = 256
MAX_PROMPT_ALTERNATIVES = 128
MAX_CONSTRAINT_LENGTH = 2**18
MAX_SCHEMA_DEPTH = 100
MAX_STRING_LENGTH = 1024
# Far past any useful setting, and small enough that no sum or product of settings overflows a float32 logit.
LARGE = 1e6
PENALTIES = ("penalties", "dry")
SAMPLERS = (*PENALTIES, "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature")
MAX_INFILL_CANDIDATES = 128  # it compares every pair

# Takes the name and what the caller gave, and returns the value to keep.
Check = Callable[[str, Any], Any]


def _whole(low: int, high: int = MAX_INT) -> Check:
    return lambda name, value: whole(name, value, low, high)


def _number(low: float, high: float = LARGE) -> Check:
    def check(name: str, value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, Real) or value < low or not value <= high:
            raise InputError(f"{name} must be a number from {low:g} to {high:g}, not {short(value)}")
        return float(value)

    return check


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {short(value)}")
    return value


def _strings(name: str, value: object) -> tuple[str, ...]:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, Sequence) or not all(isinstance(item, str) and item for item in items):
        raise InputError(f"{name} must be a non-empty string or a list of them, not {short(value)}")
    if len(items) > MAX_STRINGS or any(len(item) > MAX_STRING_LENGTH for item in items):
        raise InputError(f"{name} takes at most {MAX_STRINGS} strings of {MAX_STRING_LENGTH} characters")
    return tuple(_unicode(name, item) for item in items)


def _unicode(name: str, text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{name} holds text that is not valid Unicode") from None
    return text


def _source(name: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise InputError(f"{name} must be a non-empty string, not {short(value)}")
    if len(value) > MAX_CONSTRAINT_LENGTH:
        raise InputError(f"{name} has {len(value)} characters; the limit is {MAX_CONSTRAINT_LENGTH}")
    return _unicode(name, value)


def _schema(name: str, value: Any) -> Any:
    """A private copy of a schema that was given as a dict, as JSON text or as a Pydantic model."""
    if hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    try:
        text = _source(name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        schema = json.loads(text)
    except InputError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name} is not JSON: {error}") from None
    if not isinstance(schema, dict | bool):
        raise InputError(f"{name} must be a JSON object, not {short(schema)}")
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        nests = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if not (level := [item for nest in nests for item in nest]):
            return schema
    raise InputError(f"{name} is nested more than {MAX_SCHEMA_DEPTH} deep")


def _mirostat(name: str, value: object) -> int:
    version = whole(name, value, 0, 2)
    if version == 1:
        raise UnsupportedError("mirostat 1 is not supported; use mirostat=2")
    return version


def _samplers(name: str, value: object) -> tuple[str, ...]:
    steps, known = _strings(name, value), (*SAMPLERS, "infill")
    for step in steps:
        if step not in known or steps.count(step) > 1:
            raise InputError(f"{name} takes each of {', '.join(known)} once at most, not {short(step)}")
    return steps


def _biases(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must map token ids to numbers, not {short(value)}")

    def check(label: str, bias: object) -> Any:
        return bias if isinstance(bias, Real) and bias == -math.inf else _number(-LARGE)(label, bias)

    return {whole(f"a token id in {name}", token, 0): check(f"{name}[{token}]", bias) for token, bias in value.items()}


def _checked(check: Check) -> dict[str, Check]:
    return {"check": check}


@dataclass(frozen=True)
class SamplingOptions:
    """See docs/sampling.md. The defaults are llama.cpp's. `updated` is the way to a checked instance."""

    max_tokens: int | None = field(default=None, metadata=_checked(_whole(0)))
    n: int = field(default=1, metadata=_checked(_whole(1, MAX_CHOICES)))
    seed: int | None = field(default=None, metadata=_checked(_whole(0, 2**64 - 1)))
    stop: tuple[str, ...] = field(default=(), metadata=_checked(_strings))
    ignore_eos: bool = field(default=False, metadata=_checked(_flag))
    n_indent: int = field(default=0, metadata=_checked(_whole(0)))
    t_max_predict_ms: float = field(default=0.0, metadata=_checked(_number(-1, MAX_INT)))
    logprobs: int | None = field(default=None, metadata=_checked(_whole(0)))
    logit_bias: Mapping[int, float] = field(default_factory=dict, metadata=_checked(_biases))
    prompt_logprobs: int | None = field(default=None, metadata=_checked(_whole(0, MAX_PROMPT_ALTERNATIVES)))

    json_mode: bool = field(default=False, metadata=_checked(_flag))
    json_schema: Mapping[str, Any] | bool | None = field(default=None, metadata=_checked(_schema))
    regex: str | None = field(default=None, metadata=_checked(_source))
    grammar: str | None = field(default=None, metadata=_checked(_source))

    samplers: tuple[str, ...] = field(default=SAMPLERS, metadata=_checked(_samplers))
    temperature: float = field(default=0.8, metadata=_checked(_number(0)))
    top_k: int = field(default=40, metadata=_checked(_whole(-1)))
    top_p: float = field(default=0.95, metadata=_checked(_number(0, 1)))
    min_p: float = field(default=0.05, metadata=_checked(_number(0, 1)))
    typical_p: float = field(default=1.0, metadata=_checked(_number(0, 1)))
    top_n_sigma: float = field(default=0.0, metadata=_checked(_number(-1)))
    xtc_probability: float = field(default=0.0, metadata=_checked(_number(0, 1)))
    xtc_threshold: float = field(default=0.1, metadata=_checked(_number(0, 1)))
    mirostat: int = field(default=0, metadata=_checked(_mirostat))
    mirostat_tau: float = field(default=5.0, metadata=_checked(_number(0)))
    mirostat_eta: float = field(default=0.1, metadata=_checked(_number(0)))

    repeat_penalty: float = field(default=1.0, metadata=_checked(_number(1 / LARGE)))
    presence_penalty: float = field(default=0.0, metadata=_checked(_number(-LARGE)))
    frequency_penalty: float = field(default=0.0, metadata=_checked(_number(-LARGE)))
    repeat_last_n: int = field(default=64, metadata=_checked(_whole(-1)))
    dry_multiplier: float = field(default=0.0, metadata=_checked(_number(0)))
    dry_base: float = field(default=1.75, metadata=_checked(_number(1, 1000)))
    dry_allowed_length: int = field(default=2, metadata=_checked(_whole(1, 1024)))
    dry_penalty_last_n: int = field(default=64, metadata=_checked(_whole(-1)))
    dry_sequence_breakers: tuple[str, ...] = field(default=("\n", ":", '"', "*"), metadata=_checked(_strings))

    @property
    def constraints(self) -> list[str]:
        """The names of the options that constrain the answer: one at most, once checked."""
        given = [name for name in ("json_schema", "regex", "grammar") if getattr(self, name) is not None]
        return [*given, "json_mode"] if self.json_mode and self.json_schema is None else given

    @property
    def steps(self) -> list[str]:
        """Those of `samplers` that are switched on, in order."""
        penalised = self.repeat_penalty != 1 or self.presence_penalty or self.frequency_penalty
        on = {
            "penalties": self.repeat_last_n and penalised,
            "dry": self.dry_multiplier and self.dry_penalty_last_n,
            "top_n_sigma": self.top_n_sigma > 0,
            "top_k": self.top_k > 0,
            "typ_p": self.typical_p < 1,
            "top_p": self.top_p < 1,
            "min_p": self.min_p > 0,
            "xtc": self.xtc_probability,
            "temperature": self.temperature != 1,
            "infill": True,
        }
        return [step for step in self.samplers if on[step]]

    def updated(self, given: Mapping[str, object]) -> "SamplingOptions":
        """These options with the given ones checked and put in their place. None leaves an option as it is."""
        checks = {option.name: option.metadata["check"] for option in fields(self)}
        for name in given:
            if name not in checks:
                raise InputError(f"unknown option {name!r}; the options are {', '.join(checks)}")
        new = replace(self, **{name: checks[name](name, value) for name, value in given.items() if value is not None})
        if len(new.constraints) > 1:
            raise InputError(f"{' and '.join(new.constraints)} cannot be used together")
        new._check_order()
        return new

    def _check_order(self) -> None:
        steps = self.steps
        if steps != sorted(steps, key=lambda step: step not in PENALTIES):
            raise UnsupportedError("in samplers, penalties and dry must come before the other steps")
        if "infill" in steps and ("top_k" not in steps[: steps.index("infill")] or self.top_k > MAX_INFILL_CANDIDATES):
            raise UnsupportedError(f"in samplers, infill must follow a top_k of 1 to {MAX_INFILL_CANDIDATES}")
