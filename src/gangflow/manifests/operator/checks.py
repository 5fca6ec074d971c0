"""What the operator checks before it starts: its CRDs and its permissions."""

import logging

from gangflow.exception import GangflowError
from gangflow.kube.api import JOBSETS, PODS, Api, Resource, kubectl
from gangflow.kube.objects import includes, labels_of
from gangflow.manifests.operator.scope import LABELS, Scope, full_name, served_as

_log = logging.getLogger(__name__)
_CRDS = Resource("apiextensions.k8s.io", "v1", "customresourcedefinitions")


async def usable(scope: Scope, api: Api, everywhere: Api) -> Scope:
    """Return what of the scope can be served, or raise with the fix. `everywhere` is an `Api` with no namespace.

    Only `--kinds` makes TrainJob a must. Otherwise it may be Kubeflow Trainer's, and must not stop the other kinds.
    """
    lack = await _lack(scope, api, everywhere)
    if scope.is_default:
        reason = lack or await _foreign_crd(scope, api)
        if reason:
            scope = scope._replace(kinds=tuple(kind for kind in scope.kinds if not kind.templates))
            if not await _lack(scope, api, everywhere):
                _log.warning("TrainJobs are not served. %s", reason)
                lack = None
    if lack:
        raise GangflowError(lack)
    if scope.runs_pods and not (await api.may("list", PODS) and await api.may("watch", PODS)):
        _log.warning("Failed pods are not named, as the operator may not watch pods. Apply its manifests again.")
        scope = scope._replace(may_watch_pods=False)
    return scope


def where(scope: Scope) -> str:
    return f"the namespace '{scope.namespace}'" if scope.namespace else "all namespaces"


async def _lack(scope: Scope, api: Api, everywhere: Api) -> str | None:
    """Return which CRDs or permissions are missing, and the fix."""
    absent = [full_name(kind) for kind in scope.resources if not await api.serves(served_as(kind))]
    if absent:
        install = f"gangflow operator manifests --crds-only | {kubectl(api.context, None, 'apply', '-f', '-')}"
        return f"The cluster has no CRD for {', '.join(absent)}. Install with `{install}`, or choose with --kinds."
    if "JobSet" in scope.child_kinds and not await api.serves(JOBSETS):
        return (
            "A TrainJob runs as a JobSet, and the cluster has no CRD for that. Add JobSet to --kinds, for both "
            "`gangflow operator manifests` and this command, or install upstream's JobSet controller."
        )
    needed = [(verb, permission) for permission in scope.permissions() for verb in permission.verbs]
    denied = [f"{verb} {it.target}" for verb, it in needed if not await api.may(verb, it.resource, it.subresource)]
    needed = [(verb, permission) for permission in scope.cluster_permissions() for verb in permission.verbs]
    denied += [f"{verb} {it.target}" for verb, it in needed if not await everywhere.may(verb, it.resource)]
    if denied:
        return (
            f"In {where(scope)} the operator may not: {', '.join(dict.fromkeys(denied))}. "
            "`gangflow operator manifests` has the role that it needs; --namespace and --kinds make that smaller."
        )
    return None


async def _foreign_crd(scope: Scope, api: Api) -> str | None:
    """Say so if TrainJob's CRD is another controller's. An administrator has every permission, so those cannot tell."""
    for kind in scope.kinds:
        crd = await api.unless(403, "GET", _CRDS.path(None, full_name(kind))) if kind.templates else None
        if crd and not includes(labels_of(crd), LABELS):
            return f"The CRD {full_name(kind)} is not gangflow's. If no other controller serves it, name it in --kinds."
    return None
