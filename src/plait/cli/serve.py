"""`plait serve`: an HTTP server that speaks OpenAI's, Anthropic's and llama-server's APIs."""

import os
import re
import secrets
from argparse import SUPPRESS, Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from plait.cli import adapters, cluster, loading, sampling
from plait.cli.parser import Parser, UsageError, refuse_words
from plait.cli.run import json_object
from plait.cli.terminal import note, read_input
from plait.runtime.checks import whole
from plait.server.settings import IMAGE_BODY_MIB, Settings

if TYPE_CHECKING:
    from plait.api.devices import Spread
    from plait.server.service import Service

# llama-server's switches for what is always on here.
_ALWAYS_ON = (
    *("--metrics", "--reranking", "--rerank", "--webui", "--cache-prompt", "--no-context-shift"),
    *("-cb", "--cont-batching", "-kvu", "--kv-unified"),
)
_KEY_VARIABLES = ("PLAIT_API_KEY", "LLAMA_API_KEY")


def configure(parser: Parser) -> None:
    parser.takes("")
    defaults = Settings()
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (%(default)s); any but loopback needs a key")
    add("--port", type=int, default=8080, metavar="N", help="0 picks a free one (%(default)s)")
    add("-a", "--alias", metavar="NAME", help="the model's name in responses")
    add("--chat-template-file", metavar="FILE", help="a Jinja template to use instead of the model's")
    add("--chat-template-kwargs", type=json_object, default={}, metavar="JSON", help="variables for the template")
    add("--reasoning-budget", type=int, default=-1, metavar="N", help="the most tokens of reasoning; -1 is no limit")
    add("--pooling", choices=("mean", "cls", "last", "rank"), help="for embeddings (default: the model's own)")
    add("--lora-init-without-apply", action="store_true", help="start every --lora at scale 0, for clients to choose")
    add(*_ALWAYS_ON, action="store_true", dest="ignored", help=SUPPRESS)
    add("--reasoning-format", choices=("auto", "deepseek"), dest="ignored", help=SUPPRESS)
    add("--cache-reuse", "--threads-http", "-tb", "--threads-batch", type=int, dest="ignored", help=SUPPRESS)
    add = parser.add_argument_group("access and limits").add_argument
    add("--api-key", action="append", metavar="KEY[,KEY]", help="require one of these (default: $PLAIT_API_KEY)")
    add("--api-key-file", metavar="FILE", help="the same, from a file with one key a line")
    add("--no-api-key", action="store_true", help="let anyone who can reach the address use the server")
    add("--allow-host", action="append", default=[], metavar="NAME", help="on loopback, accept this Host too, or *")
    add("--allow-origin", action="append", default=[], metavar="URL", help="let pages from this origin call, or *")
    add("--max-queue", type=int, default=defaults.max_queue, metavar="N", help="requests that may wait (%(default)s)")
    sizes = f"{defaults.max_body >> 20}, or {IMAGE_BODY_MIB} for a model that reads images"
    add("--max-body-mib", type=int, metavar="N", help=f"a body's size ({sizes})")
    add("-to", "--timeout", type=int, default=defaults.timeout, metavar="N", help="seconds that a client may stall")
    cluster.add_flags(parser)
    loading.add_flags(parser)
    adapters.add_flags(parser)
    sampling.add_flags(parser)
    parser.set_defaults(parallel=defaults.parallel)


def execute(args: Namespace) -> None:
    from plait.server.access import host_name, is_loopback
    from plait.server.app import create_app
    from plait.server.run import listen, serve

    refuse_words(args.words)
    cluster.check(args)
    if args.parallel == -1:
        args.parallel = Settings().parallel
    template = None if args.chat_template_file is None else read_input(args.chat_template_file)
    keys = _keys(args)
    body_mib = None if args.max_body_mib is None else whole("--max-body-mib", args.max_body_mib, 1)
    with listen(args.host, whole("--port", args.port, 0, 65535)) as listener:
        loopback = is_loopback(listener.getsockname()[0])
        if not (loopback or keys or args.no_api_key):
            keys = (secrets.token_urlsafe(24),)
            note(f"This address is open to other machines, so requests need this key: {keys[0]}")
        settings = Settings(
            alias=args.alias,
            keys=keys,
            loopback=loopback,
            allowed_hosts=tuple(map(host_name, [args.host, *args.allow_host])),
            allowed_origins=tuple(map(_origin, args.allow_origin)),
            parallel=args.parallel,
            max_queue=whole("--max-queue", args.max_queue),
            timeout=whole("--timeout", args.timeout, 1),
            options=sampling.options(args),
            template_kwargs=args.chat_template_kwargs,
            reasoning_budget=None
            if args.reasoning_budget == -1
            else whole("--reasoning-budget", args.reasoning_budget),
            pooling=None if args.pooling == "rank" else args.pooling,  # a reranker needs no telling
            log=(lambda line: None) if args.quiet else note,
        )
        opener = partial(_service, args, template, body_mib)
        if args.replicas:
            with cluster.replicas(args, opener, settings, listener) as app:
                serve(app, settings, listener)
        else:
            with cluster.stages(args) as stages, opener(settings, args.threads, stages) as service:
                serve(create_app(service), settings, listener)


@contextmanager
def _service(
    args: Namespace,
    template: str | None,
    body_mib: int | None,
    settings: Settings,
    threads: int | None,
    stages: "Spread | None" = None,
) -> Iterator["Service"]:
    """Each replica calls this too, in its own process."""
    from plait.server.adapters import Adapters
    from plait.server.service import Service

    args.threads = threads
    with loading.load(args, template, stages) as model:
        # A broken tokenizer, default or template is reported now, not to each client.
        _ = model.tokenizer, model.options(settings.options), template is None or model.template
        _ = model.description.decision and model.decider
        if body_mib or model.reads_images:
            settings = replace(settings, max_body=(body_mib or IMAGE_BODY_MIB) << 20)
        loras = adapters.loras(model, args)
        if args.lora_init_without_apply:
            loras = dict.fromkeys(loras, 0.0)
        with closing(Service(model, settings, Adapters(loras, adapters.control_vectors(model, args)))) as service:
            yield service


def _keys(args: Namespace) -> tuple[str, ...]:
    sources = list(args.api_key or ())
    if args.api_key_file is not None:
        sources.append(read_input(args.api_key_file))
    if args.no_api_key:
        if sources:
            raise UsageError("--no-api-key cannot be given with a key")
        return ()
    sources = sources or [os.environ[name] for name in _KEY_VARIABLES if os.environ.get(name)]
    keys = tuple(key.strip() for source in sources for key in re.split("[,\n]", source) if key.strip())
    if sources and not keys:
        raise UsageError("the API key is empty; leave the flag out, or give --no-api-key, to run without one")
    return keys


def _origin(text: str) -> str:
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s]+", origin):
        raise UsageError(f"--allow-origin takes an origin such as http://localhost:3000, or *, not {text!r}")
    return origin
