"""What `gangflow operator manifests` prints besides the CRDs: the roles, the Deployment and the built-in runtimes."""

import importlib.metadata
from collections.abc import Iterator

from gangflow.kube import rbac
from gangflow.kube.objects import Object
from gangflow.kube.rbac import Permission
from gangflow.manifests import catalog
from gangflow.manifests.kinds.trainjob import runtimes
from gangflow.manifests.operator.scope import HOME, LABELS, NAME, Scope, full_name, served_as

_PORT = 8080
_READ = ("get", "list", "watch")
_WRITE = ("create", "update", "patch", "delete", "deletecollection")
_VERSION_MAP = "kubeflow-trainer-public"
_EVERYONE = {"apiGroup": rbac.GROUP, "kind": "Group", "name": "system:authenticated"}
_LEASE = {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"]}
_LEASE_RULES = [_LEASE | {"verbs": ["create"]}, _LEASE | {"verbs": ["get", "update"], "resourceNames": [NAME]}]


def objects(scope: Scope, image: str, user: int | None) -> Iterator[Object]:
    """Yield the objects that install the operator.

    An operator for one namespace lives there, and beyond it may only read cluster runtimes. With no `user`, the image
    or the cluster chooses the uid: OpenShift refuses one that is not of the namespace's own range.
    """
    home = scope.namespace or HOME
    if not scope.namespace:
        yield _new("v1", "Namespace", HOME)
    yield _new("v1", "ServiceAccount", NAME, home)
    # Some clusters ask this of whoever sets `blockOwnerDeletion`.
    as_owner = [Permission(served_as(kind), ("update",), "finalizers") for kind in scope.kinds]
    granted = [*scope.permissions(), *scope.optional_permissions(), *as_owner]
    yield from _grant(NAME, scope.namespace, home, rbac.rules(granted))
    yield from _grant(f"{NAME}-lease", home, home, _LEASE_RULES)
    if scope.cluster_permissions():
        yield from _grant(f"{NAME}-runtimes-{home}", "", home, rbac.rules(scope.cluster_permissions()))
    yield from _users_roles(scope)
    yield _deployment(scope, home, image, user)
    if scope.templates:
        yield from _for_the_sdk(home)
        yield from runtimes.built_in().values()


def _for_the_sdk(home: str) -> Iterator[Object]:
    """Yield what Kubeflow's SDK reads outside its user's namespace, which everyone may read, as in Kubeflow.

    The SDK looks for the version in `kubeflow-system`, and only warns without it. That namespace is not among these
    objects, since uninstalling would delete it with all else in it.
    """
    version = f"gangflow-{importlib.metadata.version('gangflow')}"
    yield _new("v1", "ConfigMap", _VERSION_MAP, home, data={"kubeflow_trainer_version": version})
    of_version = {"apiGroups": [""], "resources": ["configmaps"], "resourceNames": [_VERSION_MAP], "verbs": ["get"]}
    of_runtimes = rbac.rules([Permission(runtimes.CLUSTER.resource, _READ)])
    for role in (
        rbac.role("Role", _metadata(f"{NAME}-view-version", home), [of_version]),
        rbac.role("ClusterRole", _metadata(f"{NAME}-view-runtimes"), of_runtimes),
    ):
        yield role
        yield rbac.binding(role, [], None) | {"subjects": [_EVERYONE]}


def _grant(name: str, namespace: str, home: str, rules: list[Object]) -> Iterator[Object]:
    role = rbac.role("Role" if namespace else "ClusterRole", _metadata(name, namespace), rules)
    yield role
    yield rbac.binding(role, [NAME], home)


def _users_roles(scope: Scope) -> Iterator[Object]:
    """Yield the roles for users. Kubernetes adds `view` to `edit`, and `edit` to `admin`."""
    view = [Permission(served_as(kind), _READ, part) for kind in scope.kinds for part in ("", "status")]
    edit = [Permission(served_as(kind), _WRITE) for kind in scope.kinds]
    view += [Permission(served_as(it), _READ) for it in scope.templates if it.is_namespaced]
    edit += [Permission(served_as(it), _WRITE) for it in scope.templates if it.is_namespaced]
    scalable = [kind for kind in scope.kinds if "scale" in kind.subresources()]
    edit += [Permission(served_as(kind), ("get", "update", "patch"), "scale") for kind in scalable]
    for name, permissions in (("view", view), ("edit", edit)):
        role = rbac.role("ClusterRole", _metadata(f"{NAME}-{name}"), rbac.rules(permissions))
        role["metadata"]["labels"] = LABELS | {f"{rbac.GROUP}/aggregate-to-{name}": "true"}
        yield role


def _deployment(scope: Scope, home: str, image: str, user: int | None) -> Object:
    arguments = ["run", f"--listen=:{_PORT}"]
    if scope.namespace:
        arguments.append(f"--namespace={scope.namespace}")
    if scope.kinds != catalog.KINDS:
        arguments.append(f"--kinds={','.join(map(full_name, scope.kinds))}")
    container = {
        "name": "operator",
        "image": image,
        "command": ["python3", "-m", "gangflow.cli.operator"],
        "args": arguments,
        "ports": [{"name": "metrics", "containerPort": _PORT}],
        "livenessProbe": {"httpGet": {"path": "/healthz", "port": _PORT}, "timeoutSeconds": 10, "failureThreshold": 6},
        "readinessProbe": {"httpGet": {"path": "/readyz", "port": _PORT}, "timeoutSeconds": 10, "periodSeconds": 5},
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    security = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    if user:
        security["runAsUser"] = user
    pod = {"serviceAccountName": NAME, "securityContext": security, "containers": [container]}
    template = {"metadata": {"labels": LABELS}, "spec": pod}
    spec = {"replicas": 1, "selector": {"matchLabels": LABELS}, "template": template}
    return _new("apps/v1", "Deployment", NAME, home, spec=spec)


def _new(api_version: str, kind: str, name: str, namespace: str = "", **fields: object) -> Object:
    return {"apiVersion": api_version, "kind": kind, "metadata": _metadata(name, namespace), **fields}


def _metadata(name: str, namespace: str = "") -> Object:
    where = {"namespace": namespace} if namespace else {}
    return {"name": name, **where, "labels": LABELS}
