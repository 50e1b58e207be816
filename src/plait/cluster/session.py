"""Joining a Ray cluster, or running a private one that stays on loopback."""

import logging
import os
import re
import secrets
import socket
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from plait.cluster.sweeper import Sweeper
from plait.errors import InputError, UnavailableError, UnsupportedError

# Ray reads these as it is imported.
_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_COLOR_PREFIX": "0",
    # Whatever its name says, this makes Ray take loopback for this process's address until it knows its node's.
    # Otherwise it asks for a route to a public DNS server, and a private Ray would listen on every interface.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_PRIVATE = {
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",
    # A model is meant to fill memory, and Ray would kill it for that.
    "RAY_memory_monitor_refresh_ms": "0",
    # A row of logits then comes with its call's reply, and not through the object store.
    "RAY_max_direct_call_object_size": str(1 << 20),
    # Nobody reads these reports, and they would take their time from the model's cores.
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
}
# Only weights and activations in transit are kept there.
_OBJECT_STORE_BYTES = 512 << 20
_CONNECT_SECONDS = 5


@contextmanager
def connected(address: str | None, workers: int) -> Iterator[None]:
    """With no address, a private Ray runs until the block ends, with `workers` processes started ahead of use."""
    if find_spec("ray") is None:
        raise UnsupportedError("--stages and --replicas need Ray: pip install 'plait[cluster]'")
    assert "ray" not in sys.modules, "Ray must be set up before it is imported"
    os.environ.update(_ALWAYS)
    with _private(workers) if address is None else _joined(address):
        yield


@contextmanager
def _running(**options: Any) -> Iterator[None]:
    import ray

    try:
        try:
            ray.init(logging_level=logging.ERROR, **options)
        except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            what = "start Ray" if options["address"] == "local" else f"join Ray at {options['address']}"
            raise UnavailableError(f"cannot {what}: {error}") from None
        yield
    finally:
        ray.shutdown(wait_for_processes=True)


@contextmanager
def _joined(address: str) -> Iterator[None]:
    if address != "auto":
        if not (parts := re.fullmatch(r"\[?([\w.:-]+?)\]?:([0-9]{1,5})", address)) or int(parts[2]) > 65535:
            raise InputError(f"--ray takes the HOST:PORT of a Ray cluster's head, or auto, not {address!r}")
        # Ray itself would try for many minutes.
        try:
            socket.create_connection((parts[1], int(parts[2])), _CONNECT_SECONDS).close()
        except (OSError, UnicodeError) as error:
            raise UnavailableError(f"cannot reach Ray at {address}: {error}") from None
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    with _running(address=address):
        yield


@contextmanager
def _private(workers: int) -> Iterator[None]:
    os.environ.update(_PRIVATE, RAY_AUTH_TOKEN=secrets.token_hex(32))
    with (
        closing(Sweeper()) as sweeper,
        # Even with the dashboard and usage reports off, the process that would serve them asks three clouds'
        # metadata services where it is. Ray has no switch for that, and nothing here needs the process.
        patch("ray._private.services.start_api_server", return_value=(None, None)),
        _running(
            address="local",
            num_cpus=workers,
            resources={"TPU": 0},  # on finding one, Ray would ask a metadata service too
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=sweeper.folder,
        ),
        sweeper.noting(),
    ):
        yield
