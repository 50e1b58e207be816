"""The sampling parameters of OpenAI and llama-server, as the engine's options."""

import math
from collections.abc import Mapping
from dataclasses import fields
from reprlib import repr as short
from types import MappingProxyType
from typing import Any

from pydantic import ConfigDict

from plait.engine.options import SAMPLERS, SamplingOptions
from plait.errors import InputError
from plait.server.failures import Failure
from plait.server.wire import Body
from plait.text.tokenizer import Tokenizer

_ALIASES = MappingProxyType(
    {
        "n_predict": "max_tokens",
        "max_completion_tokens": "max_tokens",
        "n_cmpl": "n",
        "typ_p": "typical_p",
        "repetition_penalty": "repeat_penalty",
    }
)
# These steer bookkeeping, caching or speed, never the answer.
_HARMLESS = frozenset(
    "model user metadata store service_tier safety_identifier prompt_cache_key prompt_cache_retention "  # noqa: SIM905
    "prompt_cache_options prediction cache_prompt id_slot slot_id n_keep n_discard n_cache_reuse keep_alive "
    "timings_per_token return_progress backend_sampling dynatemp_exponent adaptive_decay "
    "t_max_prompt_ms sse_ping_interval verbose reasoning_control "
    # Open WebUI passes on its own bookkeeping, and Ollama's settings for loading a model.
    "chat_id session_id stream_response num_ctx num_keep num_batch num_thread num_gpu use_mmap use_mlock".split()
)
# llama-server's short and other names for the steps in `samplers`.
_LETTERS = MappingProxyType(dict(zip("edskypmxtia", (*SAMPLERS, "infill", "adaptive_p"), strict=True)))
_STEP_ALIASES = MappingProxyType({"typical_p": "typ_p", "typ": "typ_p", "nucleus": "top_p", "temp": "temperature"})
# These are not implemented, so each is accepted only at the values that switch it off.
_OFF: Mapping[str, tuple[object, ...]] = MappingProxyType(
    {
        "best_of": (1,),
        "suffix": ("",),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "dynatemp_range": (0,),
        "tfs_z": (1,),
        "min_keep": (0, 1),
        "min_tokens": (0,),
        "n_probs": (0,),
        "adaptive_target": (-1,),
        "post_sampling_probs": (False,),
        "image_data": ([],),
        "grammar_lazy": (False,),
        "grammar_triggers": ([],),
        "preserved_tokens": ([],),
        "tool_servers": ([],),
    }
)


class Sampled(Body):
    """A body whose undeclared fields are sampling parameters."""

    model_config = ConfigDict(extra="allow")

    def options(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """The undeclared fields as `Job.options`. One that is unknown is refused."""
        known = {option.name for option in fields(SamplingOptions)} | {"lora"}
        options: dict[str, Any] = {}
        # An alias comes last, so that it wins over the older `max_tokens`.
        for name, value in sorted((self.model_extra or {}).items(), key=lambda item: item[0] in _ALIASES):
            if (own := _ALIASES.get(name, name)) in known:
                options[own] = value
            elif name in _OFF and value not in _OFF[name]:
                raise Failure(400, f"{name} is supported only as {_OFF[name][0]!r}", param=name)
            elif name not in _OFF and name not in _HARMLESS and not name.startswith("speculative."):
                raise Failure(400, f"{short(name)} is not a supported parameter", param=name[:200])
        if options.get("max_tokens") in (-1, -2):
            del options["max_tokens"]
        if options.get("seed") in (-1, 2**32 - 1):
            del options["seed"]
        if type(options.get("seed")) is int and -(2**63) <= options["seed"] < 0:
            options["seed"] += 2**64
        if "stop" in options:
            stops = options["stop"] if isinstance(options["stop"], list) else [options["stop"]]
            options["stop"] = [stop for stop in stops if stop not in ("", None)]
        if options.get("grammar") == "":
            del options["grammar"]
        if "samplers" in options:
            options["samplers"] = _steps(options["samplers"])
        if "logit_bias" in options:
            options["logit_bias"] = _biases(options["logit_bias"], tokenizer)
        return options


def _steps(given: object) -> object:
    """From a string of letters or a list of names. Two steps are left out, as `_OFF` keeps them switched off."""
    names = [_LETTERS.get(letter, letter) for letter in given] if isinstance(given, str) else given
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        return given
    names = [name.replace("-", "_") for name in names]
    return [_STEP_ALIASES.get(name, name) for name in names if name not in ("adaptive_p", "tfs_z")]


def _biases(given: object, tokenizer: Tokenizer) -> dict[int, Any]:
    """OpenAI's {"id": bias}, or llama-server's [[id or text, bias]], where false bans the token."""
    pairs = [list(pair) for pair in given.items()] if isinstance(given, dict) else given
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise InputError("logit_bias must map token ids to numbers, or be a list of [token, number] pairs")
    biases: dict[int, Any] = {}
    for key, bias in pairs:
        if isinstance(given, dict) and key.isascii() and key.removeprefix("-").isdigit() and len(key) < 20:
            tokens = [int(key)]
        elif isinstance(key, str) and len(key) <= 1024:
            tokens = tokenizer.encode(key, add_special=False)
        elif type(key) is int:
            tokens = [key]
        else:
            raise InputError(f"logit_bias takes token ids or short texts, not {short(key)}")
        biases |= dict.fromkeys(tokens, -math.inf if bias is False else bias)
    return biases
