"""`Affinity`, as Ray Serve's request router. It runs in the process that takes the requests."""

from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from plait.cluster.affinity import Affinity


class Router(RequestRouter):
    """A request's `marks` keyword says which conversation it continues."""

    def initialize_state(self, **options: Any) -> None:
        self._affinity: Affinity[ReplicaID] = Affinity(options["slack"])
        # Serve's own counts lag, and would send a burst of requests to one replica.
        self._given: dict[str, tuple[ReplicaID, Any]] = {}

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request is None or not candidate_replicas:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        request, replicas = pending_request.metadata.internal_request_id, {r.replica_id: r for r in candidate_replicas}
        loads = dict.fromkeys(replicas, 0)
        for other, (replica, routed) in list(self._given.items()):
            if other == request or replica not in loads or routed.cancelled():
                del self._given[other]
            else:
                loads[replica] += 1
        chosen = self._affinity.choose(pending_request.kwargs.get("marks", ()), loads)
        self._given[request] = chosen, pending_request.future
        return [[replicas.pop(chosen)], list(replicas.values())]

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._given.pop(internal_request_id, None)
