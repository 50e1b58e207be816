"""What `plait serve`'s flags decide, and the limits that no flag moves."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

MAX_NESTING = 64
MAX_FIELDS = 256  # in an object of parameters
MAX_ANSWERS = 128  # prompts times `n`, in one request
MAX_LOGPROBS = 100  # alternatives for each token
MAX_IMAGES = 32  # in one request
MAX_INPUTS = 2048  # texts to embed or rerank, in one request
# A prompt with more characters than both of these allow is refused unread, as tokenizing it would take seconds.
CHARACTERS_PER_TOKEN = 64
CHARACTERS_ALWAYS_READ = 2**18
IMAGE_BODY_MIB = 32  # the default `max_body` of a model that reads images


@dataclass(frozen=True)
class Settings:
    alias: str | None = None
    keys: tuple[str, ...] = field(default=(), repr=False)
    loopback: bool = True
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    parallel: int = 16
    max_queue: int = 256
    max_body: int = 8 << 20
    timeout: int = 60  # seconds for a body to arrive, and for a client to take more of its response
    options: Mapping[str, Any] = field(default_factory=dict)  # defaults for sampling
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    reasoning_budget: int | None = None
    pooling: Any = None
    log: Callable[[str], None] = lambda line: None
    logs_requests: bool = True  # a replica leaves that to its front
