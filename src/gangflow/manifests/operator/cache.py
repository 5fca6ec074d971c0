"""The operator's copy of the jobs and their children, from one watch for each kind of object.

Objects are held as JSON, which takes a fraction of the memory of dicts. No watch has a label selector, since a child is
known by its owner alone; other people's pods and Jobs are dropped as they arrive. A scheduler's PodGroups are
watched from when a job first needs one, since a scheduler may be installed, or removed, at any time.
"""

import asyncio
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import msgspec

from gangflow.core import debug
from gangflow.core.aio import Background
from gangflow.kube.actions import resource_of
from gangflow.kube.api import PODS, Api, ApiError, Resource
from gangflow.kube.informer import Reflector
from gangflow.kube.objects import Object, name_of, uid_of
from gangflow.manifests.kind import Kind
from gangflow.manifests.operator.diagnosis import Diagnosis
from gangflow.manifests.operator.scope import SHARED, Scope, served_as

Place = tuple[str, str, str]  # a namespace, a kind and a name


class Entry(NamedTuple):
    """One object as JSON, with what the cache needs to index it."""

    uid: str
    place: Place
    owner: str | None  # the uid of the job that controls it
    has_status: bool
    packed: bytes

    def unpack(self) -> Object:
        item: Object = msgspec.json.decode(self.packed)
        return item


class _PackingReflector(Reflector[Entry]):
    def __init__(self, api: Api, resource: Resource, on_change: Callable[[Entry, bool], None], scope: Scope) -> None:
        super().__init__(api, resource, on_change)
        self._owners = {(kind.api_version, kind.name) for kind in scope.kinds}
        self._keeps_all = resource in (*map(served_as, scope.kinds), *map(resource_of, SHARED))

    def keep(self, item: Object) -> Entry | None:
        references = item["metadata"].get("ownerReferences", ())
        owner = next((it["uid"] for it in references if (it["apiVersion"], it["kind"]) in self._owners), None)
        if not (owner or self._keeps_all):
            return None
        place = sys.intern(item["metadata"]["namespace"]), sys.intern(item["kind"]), name_of(item)
        packed = bytes(memoryview(msgspec.json.encode(item)))  # a copy, with no spare capacity
        return Entry(uid_of(item), place, owner, "status" in item, packed)


class _PodReflector(_PackingReflector):
    """Shows every pod to the diagnosis, also those of a JobSet's Jobs, which are not held."""

    def __init__(self, api: Api, on_change: Callable[[Entry, bool], None], scope: Scope, diagnosis: Diagnosis) -> None:
        super().__init__(api, PODS, on_change, scope)
        self._diagnosis = diagnosis

    def keep(self, item: Object) -> Entry | None:
        entry = super().keep(item)
        self._diagnosis.see(item, entry.owner if entry else None)
        return entry


class _NoLongerServed(Exception):
    """The CRD of a watched resource has been removed."""


class _OptionalReflector(_PackingReflector):
    async def sync(self) -> None:
        try:
            await super().sync()
        except ApiError as error:
            if error.status == 404:
                raise _NoLongerServed from None
            raise


class Cache:
    """The jobs and their children.

    `wake` gets the uid of each job that a change concerns, and whether that job is new.
    """

    def __init__(self, api: Api, scope: Scope, wake: Callable[[str, bool], None]) -> None:
        self.api = api
        self._scope = scope
        self._wake = wake
        self._adding = asyncio.Lock()
        self._jobs = {kind: _PackingReflector(api, served_as(kind), self._on_job, scope) for kind in scope.kinds}
        children = [_PackingReflector(api, resource_of(kind), self._on_child, scope) for kind in scope.child_kinds]
        self.watches = {watch.resource: watch for watch in (*children, *self._jobs.values())}  # a JobSet can be both
        self.diagnosis = Diagnosis(api, lambda uid: wake(uid, False))
        if scope.runs_pods and scope.may_watch_pods:
            self.watches[PODS] = _PodReflector(api, self._on_child, scope, self.diagnosis)
        self._children: dict[str, dict[str, Entry]] = {}  # by their owner's uid, then their own
        self._owners: dict[str, str] = {}  # by the child's uid
        self._named: dict[Place, Entry] = {}  # of the kinds that can be shared
        self._shared: dict[str, list[Place]] = {}  # by the job's uid
        self._sharers: dict[Place, set[str]] = {}

    def job(self, uid: str) -> tuple[Kind, Object] | None:
        for kind, watch in self._jobs.items():
            if uid in watch.objects:
                return kind, watch.objects[uid].unpack()
        return None

    def observed(self, uid: str) -> list[Object]:
        """Return the job's children, and the shared objects that it uses."""
        shared = [self._named[place] for place in self._shared.get(uid, ()) if place in self._named]
        entries = self._children.get(uid, {}) | {entry.uid: entry for entry in shared}
        return [entry.unpack() for entry in entries.values()]

    def watch_shared(self, uid: str, places: Iterable[Place]) -> None:
        """Make whatever has one of these names concern the job from now on, whoever owns it."""
        for place in self._shared.pop(uid, ()):
            self._sharers[place].remove(uid)
            if not self._sharers[place]:
                del self._sharers[place]
        for place in set(places):
            self._shared.setdefault(uid, []).append(place)
            self._sharers.setdefault(place, set()).add(uid)

    async def watch_also(self, resource: Resource, background: Background) -> bool:
        """Hold the children of this resource too, for as long as the cluster serves it. Return whether it does."""
        async with self._adding:
            if resource not in self.watches:
                watch = _OptionalReflector(self.api, resource, self._on_child, self._scope)
                try:
                    await watch.sync()
                except _NoLongerServed:
                    return False
                self.watches[resource] = watch
                background.start(self._follow_while_served(watch))
        return True

    def has_seen(self, versions: Mapping[Resource, int]) -> bool:
        """Return whether each resource's watch has reached that version."""
        watched = (watch for resource, watch in self.watches.items() if resource in versions)
        return all(int(watch.version or 0) >= versions[watch.resource] for watch in watched)

    async def _follow_while_served(self, watch: _OptionalReflector) -> None:
        try:
            await watch.follow()
        except _NoLongerServed:
            debug.log("%s is no longer served", watch.resource.group)
            del self.watches[watch.resource]
            for child in watch.objects.values():
                self._on_child(child, deleted=True)

    def _on_job(self, job: Entry, deleted: bool) -> None:
        self._wake(job.uid, not job.has_status)
        self._on_child(job, deleted)  # as a TrainJob's JobSet is

    def _on_child(self, child: Entry, deleted: bool) -> None:
        if child.place[1] in SHARED:
            if deleted:
                self._named.pop(child.place, None)
            else:
                self._named[child.place] = child
        former = self._owners.pop(child.uid, None)
        if former:
            del self._children[former][child.uid]
            if not self._children[former]:
                del self._children[former]
        if child.owner and not deleted:
            self._owners[child.uid] = child.owner
            self._children.setdefault(child.owner, {})[child.uid] = child
        for uid in filter(None, (former, child.owner, *self._sharers.get(child.place, ()))):
            self._wake(uid, False)
