"""Who may call: the Host, Origin and key checks."""

import hmac
import ipaddress
import re

from starlette.datastructures import Headers

from plait.server.failures import Failure
from plait.server.settings import Settings


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def host_name(authority: str) -> str:
    """A Host header without its port or an IPv6 address's brackets."""
    return re.sub(r":\d*$", "", authority.lower()).removeprefix("[").removesuffix("]")


def check_source(headers: Headers, settings: Settings) -> None:
    """A web page that the user visits can reach loopback too, directly or by rebinding its own name to it."""
    authority = headers.get("host", "").lower()
    host = host_name(authority)
    if settings.loopback and not is_loopback(host) and not {host, "*"} & set(settings.allowed_hosts):
        raise Failure(403, "this Host is not allowed; start the server with --allow-host to allow it")
    origin = headers.get("origin", "").lower()
    own = ("", f"http://{authority}", f"https://{authority}")
    if origin not in own and not {origin, "*"} & set(settings.allowed_origins):
        raise Failure(403, "this Origin is not allowed; start the server with --allow-origin to allow it")


def check_key(headers: Headers, settings: Settings) -> None:
    if not settings.keys:
        return
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    if not any(
        hmac.compare_digest(given.encode("latin-1"), key.encode()) for given in offered for key in settings.keys
    ):
        raise Failure(401, "the API key is missing or wrong", "invalid_api_key")
