"""Serves the chat page, whose files are in static/."""

from importlib.resources import files

from fastapi import APIRouter, HTTPException, Response

# Not `mimetypes`: on Windows it reads the registry, where .js is often text/plain, and browsers refuse such a module.
MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}

POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With no policy allowed, the browser refuses every call that would parse a string as HTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
HEADERS = (
    ("Content-Security-Policy", "; ".join(POLICY)),
    ("X-Content-Type-Options", "nosniff"),
    ("Referrer-Policy", "same-origin"),
    ("Cache-Control", "no-cache"),
)

router = APIRouter()


@router.get("/")
def index() -> Response:
    return page_file("index.html")


@router.get("/page/{name}")
def page_file(name: str) -> Response:
    # The name is compared with the folder's listing, and never becomes part of a path.
    for file in (files(__name__) / "static").iterdir():
        if file.name == name and (media_type := MEDIA_TYPES.get(name.rpartition(".")[2])):
            return Response(file.read_bytes(), media_type=media_type, headers=dict(HEADERS))
    raise HTTPException(404, "the chat page has no such file")
