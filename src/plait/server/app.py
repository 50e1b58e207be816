"""The application: every dialect's routes, behind one guard."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from plait.server import anthropic, page, responses, status
from plait.server.failures import Failure
from plait.server.guard import Dialect, Guard
from plait.server.llama import completion, lora, props, systemone, text, vectors
from plait.server.openai import chat, completions, embeddings, models
from plait.server.service import Service
from plait.server.settings import Settings

DIALECTS = (
    Dialect(status.health_router, public=True),
    Dialect(status.metrics_router),
    Dialect(chat.router),
    Dialect(completions.router),
    Dialect(embeddings.router),
    Dialect(models.router),
    *(Dialect(module.router) for module in (completion, lora, props, systemone, text, vectors)),
    Dialect(responses.router),
    Dialect(anthropic.router, anthropic.error_shape),
    Dialect(page.router, public=True),
)


def create_app(service: Service) -> FastAPI:
    # No API pages: they load scripts from elsewhere.
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _no_route})
    app.state.service = service
    for dialect in DIALECTS:
        app.include_router(dialect.router)
    app.add_middleware(guarded, service.settings)
    return app


def guarded(app: ASGIApp, /, settings: Settings) -> ASGIApp:
    app = Guard(app, settings, DIALECTS)
    if origins := settings.allowed_origins:
        return CORSMiddleware(app, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    return app


async def _no_route(request: Request, error: HTTPException) -> Response:
    raise Failure(error.status_code, f"{error.detail}: {request.method} {request.scope['path'][:200]}")
