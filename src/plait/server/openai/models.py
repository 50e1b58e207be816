"""/v1/models."""

from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Response

from plait.server.service import Served, Service
from plait.server.wire import json_response

router = APIRouter()


@router.get("/v1/models")
@router.get("/models")
async def models(service: Served) -> Response:
    paging = {"has_more": False, "first_id": service.name, "last_id": service.name}
    return json_response({"object": "list", "data": [_entry(service)], **paging})


@router.get("/v1/models/{name:path}")
async def model(service: Served) -> Response:
    """Any name reaches the one model."""
    return json_response(_entry(service))


def _entry(service: Service) -> dict[str, Any]:
    """Anthropic's clients ask at the same path, so this has their fields too."""
    description = service.model.description
    return {
        "id": service.name,
        "object": "model",
        "created": service.started,
        "owned_by": "plait",
        "type": "model",
        "display_name": service.name,
        "created_at": datetime.fromtimestamp(service.started, UTC).isoformat(),
        "meta": {
            "n_vocab": description.vocab_size,
            "n_embd": description.width,
            "n_ctx": service.model.context_size,
            "n_ctx_train": description.context_length,
        },
    }
