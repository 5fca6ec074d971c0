"""Keeps pods off certain nodes, by their node affinity. That takes no right over the nodes."""

import asyncio
import math
from collections.abc import Collection

from gangflow.core.aio import now
from gangflow.core.debug import ignoring
from gangflow.exception import StoreError
from gangflow.gang.backends.kubernetes.render import jobs_of
from gangflow.kube.objects import Object
from gangflow.store import left_nodes
from gangflow.store.base import Store

_STRONGEST = 100
_MOST_NODES = 100  # the newest
_FRESH_SECONDS = 30.0


class LeftLately:
    """The nodes that recent runs have left, which new gangs prefer to keep off."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._nodes: list[str] = []
        self._read_at = -math.inf
        self._reading = asyncio.Lock()

    async def avoid_in(self, objects: list[Object]) -> None:
        """Add the preference to a gang's rendered objects."""
        async with self._reading:
            if now() - self._read_at > _FRESH_SECONDS:
                with ignoring(StoreError):  # it is only a preference
                    recent = await asyncio.to_thread(left_nodes.recent, self._store)
                    self._nodes = list(dict.fromkeys(left["node"] for left in recent))[:_MOST_NODES]
                self._read_at = now()
        for job in jobs_of(objects):
            prefer_others(job["spec"]["template"]["spec"], self._nodes)


def prefer_others(pod_spec: Object, nodes: Collection[str]) -> None:
    """Have the pod run on one of these nodes only if no other has room."""
    if nodes:
        terms = _node_affinity(pod_spec).setdefault("preferredDuringSchedulingIgnoredDuringExecution", [])
        terms.append({"weight": _STRONGEST, "preference": {"matchFields": _none_of(nodes)}})


def exclude(pod_spec: Object, nodes: Collection[str]) -> None:
    """Have the pod never run on these nodes. Any one of its terms admits a node, so each gets the rule."""
    if nodes:
        required = _node_affinity(pod_spec).setdefault("requiredDuringSchedulingIgnoredDuringExecution", {})
        for term in required.setdefault("nodeSelectorTerms", [{}]):
            term.setdefault("matchFields", []).extend(_none_of(nodes))


def _node_affinity(pod_spec: Object) -> Object:
    affinity: Object = pod_spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
    return affinity


def _none_of(nodes: Collection[str]) -> list[Object]:
    """Return a rule for each node, since a rule on a field may have only one value."""
    return [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in sorted(nodes)]
