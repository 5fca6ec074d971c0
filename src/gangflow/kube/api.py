"""Requests to the API server, on plain dicts so that no field is lost, and tried again through an outage."""

import asyncio
import math
import shlex
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec

from gangflow.core import debug
from gangflow.core.debug import ignoring
from gangflow.exception import GangflowError
from gangflow.kube.client import Declined, Reply
from gangflow.kube.config import ClusterAccess, connect
from gangflow.kube.login.credentials import LoginFailed
from gangflow.kube.objects import Object


class Resource(NamedTuple):
    """A kind of object, as the API's paths name it."""

    group: str
    version: str
    plural: str

    def path(self, namespace: str | None, name: str = "") -> str:
        parts = ["/apis", self.group] if self.group else ["/api"]
        parts.append(self.version)
        if namespace:
            parts += ["namespaces", namespace]
        parts += [self.plural, name]
        return "/".join(filter(None, parts))


JOBS = Resource("batch", "v1", "jobs")
CRONJOBS = Resource("batch", "v1", "cronjobs")
WORKFLOWS = Resource("argoproj.io", "v1alpha1", "workflows")
WORKFLOW_TEMPLATES = Resource("argoproj.io", "v1alpha1", "workflowtemplates")
CRON_WORKFLOWS = Resource("argoproj.io", "v1alpha1", "cronworkflows")
JOBSETS = Resource("jobset.x-k8s.io", "v1alpha2", "jobsets")
PODS = Resource("", "v1", "pods")
EVENTS = Resource("", "v1", "events")
NODES = Resource("", "v1", "nodes")
SERVICES = Resource("", "v1", "services")
SECRETS = Resource("", "v1", "secrets")
CONFIGMAPS = Resource("", "v1", "configmaps")
SERVICE_ACCOUNTS = Resource("", "v1", "serviceaccounts")
_REVIEWS = Resource("authorization.k8s.io", "v1", "selfsubjectaccessreviews")
_RULES = Resource("authorization.k8s.io", "v1", "selfsubjectrulesreviews")


class ApiError(GangflowError):
    """A request that the API server has refused. The text is the server's, and may quote the request."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def kubectl(context: str | None, namespace: str | None, *words: str) -> str:
    """Return a command of kubectl's, quoted for a shell."""
    return shlex.join(["kubectl", *place_options(context, namespace), *words])


def place_options(context: str | None, namespace: str | None) -> list[str]:
    """Return the options with which kubectl and argo choose a cluster and a namespace."""
    return [*(["--context", context] if context else []), *(["-n", namespace] if namespace else [])]


class Api:
    """The requests to one namespace of one cluster."""

    def __init__(self, connection: ClusterAccess, namespace: str | None, on_outage: Callable[[str], None]) -> None:
        self.client = connection.client
        self.context = connection.context
        self.namespace = namespace or connection.namespace
        self.patience = 3.0  # seconds; a wrong address must not be waited out like an outage
        self.tell_user = on_outage

    def kubectl(self, *words: str) -> str:
        """Return a command of kubectl's for this cluster and namespace, quoted for a shell."""
        return kubectl(self.context, self.namespace, *words)

    def outlast_outages(self) -> None:
        """Retry for ever from now on. Call it once the server is known to be the right one."""
        self.patience = math.inf

    async def get(self, resource: Resource, name: str) -> Object | None:
        return await self.unless(404, "GET", resource.path(None if resource is NODES else self.namespace, name))

    async def has(self, resource: Resource, name: str) -> bool:
        headers = {"Accept": "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"}
        return bool(await self.unless(404, "GET", resource.path(self.namespace, name), headers=headers))

    async def list(self, resource: Resource, **params: str) -> Object:
        return await self.request("GET", resource.path(self.namespace), params=params)

    async def create(self, resource: Resource, body: Object, dry_run: bool = False) -> Object | None:
        """Create an object. Return None if it exists, which after a lost reply is our own doing."""
        params = {"fieldValidation": "Strict", **({"dryRun": "All"} if dry_run else {})}
        return await self.unless(409, "POST", resource.path(self.namespace), json=body, params=params)

    async def replace(self, resource: Resource, body: Object) -> Object:
        path = resource.path(self.namespace, body["metadata"]["name"])
        return await self.request("PUT", path, json=body, params={"fieldValidation": "Strict"})

    async def patch(self, resource: Resource, name: str, changes: Object) -> Object:
        headers = {"Content-Type": "application/merge-patch+json"}
        return await self.request("PATCH", resource.path(self.namespace, name), json=changes, headers=headers)

    async def delete(self, resource: Resource, name: str, **options: object) -> None:
        body = {"propagationPolicy": "Background", **options}
        await self.unless(404, "DELETE", resource.path(self.namespace, name), json=body)

    async def serves(self, resource: Resource) -> bool:
        """Return whether the cluster has this resource."""
        listed = await self.unless(404, "GET", f"/apis/{resource.group}/{resource.version}") or {}
        return any(each["name"] == resource.plural for each in listed.get("resources", ()))

    async def may(self, verb: str, resource: Resource, subresource: str = "", account: str = "") -> bool:
        """Return whether the user, or else the service account, may do this. The role `edit` may ask for both."""
        what = {"group": resource.group, "resource": resource.plural, "subresource": subresource}
        body = {"spec": {"resourceAttributes": {"namespace": self.namespace, "verb": verb, **what}}}
        return bool((await self._review(_REVIEWS, body, account))["allowed"])

    async def rules(self, account: str = "") -> Sequence[Object]:
        """Return what the user may do here. Not every way of granting can be listed, so there may be more."""
        with ignoring(ApiError):
            status = await self._review(_RULES, {"spec": {"namespace": self.namespace}}, account)
            return status.get("resourceRules") or ()
        return ()

    async def request(self, method: str, path: str, **options: Any) -> Object:
        """Send a request, and retry it through an outage for up to `patience` seconds."""
        now = asyncio.get_running_loop().time
        began = now()
        pause = 0.1
        while True:
            try:
                reply = await self.client.send(method, path, **options)
                if reply.status < 300:
                    return dict(msgspec.json.decode(reply.body))
                if reply.status != 429 and reply.status < 500:
                    raise _refusal(reply)
                trouble = str(_refusal(reply))
                with ignoring(ValueError):
                    pause = max(pause, min(float(reply.headers.get("Retry-After", 0)), 30))
            except Declined as error:
                trouble = f"The API server {self.client.server.url} refuses the kubeconfig's credentials. Log in again."
                if self.patience != math.inf:
                    raise ApiError(error.status, trouble) from None
                self._read_login_again()
            except LoginFailed as error:
                trouble = str(error)
                if self.patience != math.inf:
                    raise GangflowError(trouble) from None
                self._read_login_again()
            except (ConnectionError, ValueError, msgspec.DecodeError) as error:
                trouble = str(error)
            if now() - began + pause > self.patience:
                raise GangflowError(
                    f"The Kubernetes API server {self.client.server.url} cannot be reached: {trouble}. "
                    f"Check the context, your network and your login with `{kubectl(self.context, None, 'version')}`."
                )
            if now() - began > 10:
                self.tell_user(f"Requests to the Kubernetes API server fail ({trouble}). Trying until they work.")
            debug.log("API %s %s: trying again in %.1f s", method, path, pause)
            await asyncio.sleep(pause)
            pause = min(pause * 2, 3)

    async def unless(self, status: int, method: str, path: str, **options: Any) -> Object | None:
        """Send a request, and return None if it is refused with `status`."""
        try:
            return await self.request(method, path, **options)
        except ApiError as error:
            # Under a ResourceQuota a create can meet a conflict that is not about its own name.
            if error.status == 409 and "resourcequotas" in str(error):
                return await self.unless(status, method, path, **options)
            if error.status != status:
                raise
            return None

    def _read_login_again(self) -> None:
        """Take up a changed kubeconfig. A login that expires during a run must not cost the pods."""
        with ignoring(GangflowError):
            self.client.login = connect(self.context).client.login

    async def _review(self, resource: Resource, body: Object, account: str) -> Object:
        headers = {"Impersonate-User": f"system:serviceaccount:{self.namespace}:{account}"} if account else {}
        return dict((await self.request("POST", resource.path(None), json=body, headers=headers))["status"])


def _refusal(reply: Reply) -> ApiError:
    try:
        return ApiError(reply.status, str(msgspec.json.decode(reply.body)["message"]))
    except (msgspec.DecodeError, ValueError, KeyError, TypeError):
        return ApiError(reply.status, f"{reply.status} {reply.reason}")
