"""`plait serve`'s flags for more than one machine. Ray is imported only if one of them is given."""

import os
import socket
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from plait.cli.parser import UsageError
from plait.runtime.checks import whole
from plait.server.settings import Settings

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from plait.api.devices import Spread
    from plait.server.service import Service

_MOST = 1024


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("more than one machine", "These need plait[cluster].").add_argument
    add("--stages", type=int, metavar="N", help="cut the model's layers among N processes, on as many machines")
    add("--replicas", type=int, metavar="N", help="run N copies of the server behind this address")
    add("--ray", metavar="ADDRESS", help="a Ray cluster's HOST:PORT, or auto (default: a private one on this machine)")


def check(args: Namespace) -> None:
    counts = {flag: n for flag, n in (("--stages", args.stages), ("--replicas", args.replicas)) if n is not None}
    if len(counts) > 1:
        raise UsageError("--stages and --replicas cannot be given together")
    if args.ray is not None and not counts:
        raise UsageError("--ray needs --stages or --replicas")
    for flag, count in counts.items():
        whole(flag, count, 1, _MOST)
    cached = args.expert_cache not in (None, "off")
    if args.stages and (_gpus(args) or args.override_tensor or cached):
        raise UsageError("--stages runs on CPUs, and cannot be given with --device, -ot or --expert-cache")


@contextmanager
def stages(args: Namespace) -> Iterator["Spread | None"]:
    if not args.stages:
        yield None
        return
    with _connected(args, args.stages):
        from plait.cluster.pipeline import Stages

        with Stages(args.stages) as spread:
            yield spread


@contextmanager
def replicas(
    args: Namespace,
    opener: Callable[[Settings, int], AbstractContextManager["Service"]],
    settings: Settings,
    listener: socket.socket,
) -> Iterator["ASGIApp"]:
    if args.model and os.path.exists(args.model):
        args.model = os.path.abspath(args.model)
    threads = None if args.threads in (None, 0, -1) else whole("threads", args.threads, 1)
    own = replace(settings, keys=(), loopback=False, allowed_origins=(), logs_requests=False)
    # A server that was killed leaves its replicas on the cluster. Under this name, its successor takes them over.
    name = f"plait-{socket.gethostname()}-{listener.getsockname()[1]}"
    with _connected(args, args.replicas):
        from plait.cluster.replicas import deployed

        with deployed(name, partial(opener, own), args.replicas, settings, threads, _gpus(args)) as app:
            yield app


def _connected(args: Namespace, workers: int) -> AbstractContextManager[None]:
    from plait.cluster.session import connected
    from plait.formats import open_checkpoint
    from plait.models import recognise

    if args.stages or args.ray is None:
        # A mistyped name should not wait for Ray, nor replicas on one machine race to download.
        open_checkpoint(args.model, screen=recognise)
    return connected(args.ray, workers)


def _gpus(args: Namespace) -> int:
    return sum(name.strip().lower() not in ("cpu", "none") for name in args.device.split(","))
