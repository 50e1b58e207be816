"""Deploying the replicas on Ray Serve."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ray import serve
from ray.serve.config import RequestRouterConfig
from starlette.types import ASGIApp

from plait.cluster.front import Front
from plait.cluster.machines import machines
from plait.cluster.replica import Opener, Replica
from plait.errors import InputError, PlaitError
from plait.server.app import guarded
from plait.server.settings import Settings

_QUIET = {"log_level": "CRITICAL", "enable_access_log": False}
# Serve's controller warns of its own use of Ray, and by default looks at the replicas ten times a second.
_CONTROLLER = {"PYTHONWARNINGS": "ignore::DeprecationWarning", "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5"}
# Serve puts an actor that asks for no CPU on any machine, even one that offers none.
_TOKEN_CPU = 0.01


@contextmanager
def deployed(
    name: str, opener: Opener, count: int, settings: Settings, threads: int | None, gpus: int
) -> Iterator[ASGIApp]:
    """The application that reaches `count` replicas, each with `gpus` GPUs. `settings` has one replica's limits."""
    room = [machine.gpus // gpus if gpus else count for machine in machines()]
    if sum(room) < count:
        raise InputError(f"the cluster's GPUs are enough for {sum(room)} replicas, not {count}")
    # The fewest to a machine with which they all fit.
    sharers = next(most for most in range(1, count + 1) if sum(min(most, own) for own in room) >= count)
    settings = replace(settings, parallel=settings.parallel * count, max_queue=settings.max_queue * count)
    deployment = serve.deployment(Replica).options(
        num_replicas=count,
        max_replicas_per_node=min(sharers, 100),
        # Each replica has its own queue, and refuses what that cannot hold.
        max_ongoing_requests=2 * (settings.parallel + settings.max_queue) + 1024,
        ray_actor_options={"num_cpus": _TOKEN_CPU, "num_gpus": gpus},
        request_router_config=RequestRouterConfig(
            request_router_class="plait.cluster.router.Router",  # type: ignore[arg-type]
            request_router_kwargs={"slack": max(settings.parallel // count // 4, 1)},
        ),
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.1,
        max_constructor_retry_count=2,
        logging_config=_QUIET,
    )
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    # Serve's own proxy would be a way in with no key.
    serve.start(
        proxy_location="Disabled", logging_config=_QUIET, controller_options={"runtime_env": {"env_vars": _CONTROLLER}}
    )
    try:
        try:
            handle = serve.run(deployment.bind(opener, threads, sharers), name=name, route_prefix=None)
        except RuntimeError:
            told = "\n".join(one.message for one in serve.status().applications[name].deployments.values())
            # Serve passes on only the text of a replica's traceback.
            ours = re.findall(r"^plait\.[\w.]+Error: (.*)$", told, re.MULTILINE)
            raise PlaitError(ours[-1] if ours else f"the replicas did not start: {told}") from None
        settings = replace(settings, max_body=handle.max_body.remote().result())
        yield guarded(Front(handle), settings)
    finally:
        serve.delete(name)
