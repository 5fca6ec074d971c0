"""A job's root: the object that owns all of it, so that deleting it removes all. It is the job, or a ConfigMap.

A ConfigMap's children do not set `blockOwnerDeletion`. Some clusters, such as OpenShift, allow that only with a right
on `configmaps/finalizers`, which `edit` lacks. The ConfigMap can therefore go before them, so they carry a label by
which their end is awaited.
"""

import asyncio
import hashlib
from collections.abc import Iterator

from gangflow.exception import GangflowError
from gangflow.kube import actions
from gangflow.kube.api import Api, ApiError
from gangflow.kube.objects import OURS, Object, annotations_of, is_terminating, mark, name_of, reference_to, uid_of
from gangflow.manifests.kind import Kind
from gangflow.manifests.run.choice import Manifest
from gangflow.manifests.schema import Problem, join

# annotations
RUN = "gangflow/run"
USER = "gangflow/user"
OUTCOME = "gangflow/outcome"
_ROOT_LABEL = "gangflow/root"
_CHILD_KINDS = ("Service", "PersistentVolumeClaim", "Job", "Pod")  # an owner comes before what it owns


def stand_in(kind: Kind, job: Object) -> Object:
    """Return the ConfigMap that is the root on a cluster that does not serve the kind."""
    where = {"namespace": job["metadata"]["namespace"]} if "namespace" in job["metadata"] else {}
    name = f"{name_of(job)}.{kind.plural}.{kind.api_version.partition('/')[0]}"
    root = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, **where}}
    mark(root, OURS)
    return root


def adopt(root: Object, child: Object) -> None:
    """Make the root the child's owner."""
    if "ownerReferences" not in child["metadata"]:  # a retained claim has none
        return
    child["metadata"]["ownerReferences"] = [reference_to(root) | {"controller": True}]
    mark(child, {_ROOT_LABEL: _digest(root)})
    if child["kind"] == "Job":
        mark(child["spec"]["template"], {_ROOT_LABEL: _digest(root)})


def needs_an_operator(manifest: Manifest, is_served: bool = False) -> Iterator[Problem]:
    """Yield the job's fields that a launcher cannot honour. `is_served` means that only its runtime is lacking."""
    job = manifest.job()
    yield from manifest.kind.unsupported(job)
    for *parents, key in manifest.kind.operator_paths(job):
        message = (
            f"this needs an operator, and the cluster has none for {manifest.kind.name}. Remove it, or install one."
        )
        if is_served:
            message = f"this needs the operator, which lacks {manifest.runtime}. Apply that runtime, or remove this."
        yield Problem(join(".".join(parents), key), message)


def check_replaceable(root: Object, manifest: Manifest, user: str, replace: bool) -> None:
    """Raise unless this user's new run may delete an earlier root of the same name."""
    marks = annotations_of(root)
    what = f"The {root['kind']} {name_of(root)} in '{root['metadata']['namespace']}'"
    if RUN not in marks or marks.get(USER) != user:
        whose = f"was made by {marks.get(USER)}" if RUN in marks else "was not made by gangflow"
        raise GangflowError(f"{what} {whose}, so it is not replaced. Give the job another name.")
    if not (replace or OUTCOME in marks or manifest.kind.outcome(root) or is_terminating(root)):
        raise GangflowError(
            f"{manifest.title} is still running, as run {marks[RUN]}. Add --replace to end it, or use another name."
        )


async def read(api: Api, root: Object) -> Object | None:
    """Return the stored root of that name. A job of a kind that we may not read counts as absent."""
    try:
        return await actions.read(api, root)
    except ApiError as error:
        if error.status != 403 or root["kind"] == "ConfigMap":
            raise
        return None


async def remove(api: Api, root: Object) -> None:
    """Delete the root, and wait until it and its children are gone."""
    await actions.delete(api, root)
    await until_gone(api, root)


async def until_gone(api: Api, root: Object) -> None:
    """Wait until nothing is left of a deleted root, or another has taken its name."""
    while True:
        found = await actions.read(api, root)
        if found and uid_of(found) != root["metadata"].get("uid"):
            return
        if not found and not await has_children(api, root):
            return
        await asyncio.sleep(0.25)


async def has_children(api: Api, root: Object) -> bool:
    """Return whether a ConfigMap of the root's name has children. Those that a user has orphaned do not count."""
    orphans: set[str] = set()
    params = {"labelSelector": f"{_ROOT_LABEL}={_digest(root)}"}
    for kind in _CHILD_KINDS:
        listed = await api.unless(403, "GET", actions.resource_of(kind).path(api.namespace), params=params)
        for item in listed["items"] if listed else ():
            if is_terminating(item) or actions.owners_of(item) - orphans:
                return True
            orphans.add(uid_of(item))
    return False


async def of_run(api: Api, root: Object, run: str) -> Object | None:
    """Return the stored root of that name, unless it is another run's by now."""
    found = await actions.read(api, root)
    return found if found and annotations_of(found).get(RUN) == run else None


def _digest(root: Object) -> str:
    """Return a label value for the root's name, which may itself be too long for one."""
    return hashlib.sha256(name_of(root).encode()).hexdigest()[:32]
