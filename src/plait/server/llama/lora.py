"""/lora-adapters."""

from fastapi import APIRouter, Request, Response

from plait.adapter import Adapter
from plait.server.openai.choices import Json
from plait.server.service import Served, Service
from plait.server.wire import json_response, read_json

router = APIRouter()


@router.get("/lora-adapters")
async def list_adapters(service: Served) -> Response:
    listed = zip(service.adapters.listed(), service.adapters.loras, strict=True)
    return json_response([entry | _described(adapter, service) for entry, adapter in listed])


@router.post("/lora-adapters")
async def set_scales(request: Request, service: Served) -> Response:
    """Requests that have started keep the scales that they had."""
    data = await request.body()
    service.adapters.loras = await service.work(lambda: service.adapters.chosen(read_json(data)))
    return json_response({"success": True})


def _described(adapter: Adapter, service: Service) -> Json:
    # Where the file is on this machine is no client's business.
    found: Json = {"path": adapter.name, "task_name": "", "prompt_prefix": ""}
    if tokens := adapter.invocation:
        found |= {"alora_invocation_string": service.model.detokenize(tokens), "alora_invocation_tokens": tokens}
    return found
