"""Carries out a controller's `Decision`, and reads and writes whole objects of any kind."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import NamedTuple

from gangflow.core.aio import all_of
from gangflow.kube.api import Api, ApiError, Resource
from gangflow.kube.decision import Decision
from gangflow.kube.objects import API_VERSIONS, Object, name_of, uid_of

_AT_ONCE = 16


class Refusal(NamedTuple):
    """A write that the API server has refused."""

    item: Object
    error: ApiError


def resource_of(kind: str, api_version: str = "") -> Resource:
    group, _, version = (api_version or API_VERSIONS.get(kind, "v1")).rpartition("/")
    return Resource(group, version, kind.lower() + "s")


async def carry_out(api: Api, decision: Decision, shared: Collection[tuple[str, str]] = ()) -> list[Refusal]:
    """Do all of a decision but the job's own status and events, and return what was refused.

    `shared` holds the kinds and names of children that may exist under another owner. A write that a newer change
    overtook is left to the next pass.
    """

    async def make(item: Object) -> None:
        if not await create(api, item) and (item["kind"], name_of(item)) not in shared:
            holder = await read(api, item)
            if not holder or owners_of(holder) != owners_of(item):
                raise ApiError(409, f"the name of the {item['kind']} {name_of(item)} is taken")

    refusals = await for_each(decision.delete, lambda item: delete(api, item))
    refusals += await for_each(decision.update_status, lambda item: replace(api, item, "/status"))
    refusals += await for_each(decision.update, lambda item: replace(api, item))
    for runs_pods in (False, True):  # a pod must find its Service, its claims and its group there
        batch = [item for item in decision.create if (item["kind"] in ("Pod", "Job", "JobSet")) == runs_pods]
        refusals = refusals or await for_each(batch, make)
    return refusals


async def for_each(items: Iterable[Object], act: Callable[[Object], Awaitable[object]]) -> list[Refusal]:
    """Act on the items, several at once, and return what was refused."""
    limit = asyncio.Semaphore(_AT_ONCE)

    async def attempt(item: Object) -> Refusal | None:
        async with limit:
            try:
                await act(item)
            except ApiError as error:
                return Refusal(item, error)
        return None

    return [refusal for refusal in await all_of(map(attempt, items)) if refusal]


async def read(api: Api, item: Object) -> Object | None:
    return await api.unless(404, "GET", _path(item))


async def create(api: Api, item: Object, dry_run: bool = False) -> Object | None:
    """Create an object, or return None if the name is taken. Unknown fields are no error, since users wrote them."""
    path = _path(item).rpartition("/")[0]
    return await api.unless(409, "POST", path, json=item, params={"dryRun": "All"} if dry_run else {})


async def replace(api: Api, item: Object, subresource: str = "") -> Object | None:
    """Replace an object, or return None if it has changed or gone since it was read."""
    return await _unless_stale(api, "PUT", _path(item) + subresource, item)


async def delete(api: Api, item: Object) -> None:
    """Delete an object in the foreground, and never a successor of the same name."""
    options = {"propagationPolicy": "Foreground", "preconditions": {"uid": uid_of(item)}}
    await _unless_stale(api, "DELETE", _path(item), options)


def owners_of(item: Object) -> set[str]:
    return {owner["uid"] for owner in item["metadata"].get("ownerReferences", ())}


async def _unless_stale(api: Api, method: str, path: str, body: Object) -> Object | None:
    try:
        return await api.unless(409, method, path, json=body)
    except ApiError as error:
        if error.status != 404:
            raise
        return None


def _path(item: Object) -> str:
    return resource_of(item["kind"], item["apiVersion"]).path(item["metadata"].get("namespace"), name_of(item))
