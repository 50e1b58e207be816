"""/props, and sampling options under llama-server's names."""

import math
from dataclasses import fields
from importlib.metadata import version

from fastapi import APIRouter, Response

from plait.engine.options import SamplingOptions
from plait.errors import TemplateError
from plait.server.openai.choices import Json
from plait.server.service import Served, Service
from plait.server.settings import MAX_IMAGES
from plait.server.wire import json_response

router = APIRouter()

RANDOM_SEED = 2**32 - 1
MEDIA_MARKER = "<__media__>"


@router.get("/props")
async def props(service: Served) -> Response:
    return json_response(await service.work(lambda: _props(service)))


def _props(service: Service) -> Json:
    model, tokenizer = service.model, service.model.tokenizer
    try:
        template = model.template.source
    except TemplateError:
        template = ""
    named = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
    return {
        "default_generation_settings": {
            "n_ctx": model.context_size,
            "params": generation_settings(model.options(service.settings.options))
            | {"lora": service.adapters.listed()},
        },
        "total_slots": service.settings.parallel,
        "model_alias": service.name,
        "model_path": model.name,  # where the file is on this machine is no client's business
        "chat_template": template,
        **{name: "" if token is None else tokenizer.vocabulary.piece(token) for name, token in named.items()},
        "modalities": {"vision": model.reads_images, "audio": False},
        "media_marker": MEDIA_MARKER,
        "max_images": MAX_IMAGES if model.reads_images else 0,
        "endpoint_slots": False,
        "endpoint_props": False,
        "endpoint_metrics": True,
        "build_info": f"plait {version('plait')}",
        "is_sleeping": False,
    }


def generation_settings(options: SamplingOptions) -> Json:
    """In a form that /completion takes back."""
    found = {field.name: getattr(options, field.name) for field in fields(options)}
    limit = -1 if options.max_tokens is None else options.max_tokens
    found |= {
        "n_predict": limit,
        "max_tokens": limit,
        "n_probs": found.pop("logprobs") or 0,
        "seed": RANDOM_SEED if options.seed is None else options.seed,
        "grammar": options.grammar or "",
        "logit_bias": [[token, False if bias == -math.inf else bias] for token, bias in options.logit_bias.items()],
    }
    return {name: value for name, value in found.items() if value is not None}
