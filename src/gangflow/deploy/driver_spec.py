"""The driver that takes a launcher's place: its pod, its settings, and the permissions that it needs.

Nobody will be there to mend a run that has no launcher, so all that can be checked is checked beforehand.
"""

import base64
import dataclasses
import importlib.metadata
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from gangflow.core import debug, kube_values
from gangflow.core.gang import Gang, Role, StoreAddress
from gangflow.core.secrets import step_may_hold_secrets
from gangflow.core.settings import DEFAULTS, Settings
from gangflow.deploy import start_deadline
from gangflow.deploy.bundle import Bundle
from gangflow.deploy.render import PRIVATE_KEY, Boot, as_driver, driver_of
from gangflow.exception import GangflowError
from gangflow.flow.options import parse_spec
from gangflow.gang.backends.kubernetes import access
from gangflow.gang.backends.kubernetes.render import Timeouts, pod_of, wants_jobsets
from gangflow.kube import rbac
from gangflow.kube.api import SECRETS, SERVICE_ACCOUNTS, Api, ApiError
from gangflow.kube.objects import OURS, Object, reference_to
from gangflow.runner import plan
from gangflow.runner.flow import FlowRun
from gangflow.runner.gangs import store_as_seen_from
from gangflow.runner.script.run import ScriptRun
from gangflow.store.location import RELAY

Needs = Mapping[str | None, Sequence[rbac.Permission]]  # by service account
Warn = Callable[[str], None]
_ROLE = "gangflow-driver"
_OWN_ACCOUNT = DEFAULTS["DRIVER_SERVICE_ACCOUNT"]
_NO_IMAGE = (
    "The setting GANGFLOW_DRIVER_IMAGE must name an image that has gangflow installed. The operator's will do: "
    "`docker build` in gangflow's repository makes it."
)
_NO_STORE = "Pods must reach the store themselves. Use a bucket (--datastore), or one store_claim for all."


class DriverSpec:
    """The driver of some gangs. Making one raises if they cannot run with no launcher."""

    def __init__(
        self,
        gangs: Sequence[Gang],
        given: Mapping[str, Any],
        settings: Settings,
        store: StoreAddress,
        *,
        is_private: bool,
        is_dry_run: bool,
        warn: Warn,
    ) -> None:
        """`gangs` has one of each step, and `given` the arguments of `--with kubernetes`.

        A private bundle may hold secrets, so it goes into a Secret and not into the store. A dry run needs no image.
        """
        self.gangs = gangs
        self.is_private = is_private
        self.default_queue: str | None = None  # which takes the driver too; known once the cluster has been asked
        self._settings = settings
        pods = [pod_of(role) for gang in gangs for role in gang.roles]
        if len({(pod.context, pod.namespace) for pod in pods}) > 1:
            raise GangflowError("With no launcher, all steps must share one context and namespace. Give all the same.")
        image = settings.get("DRIVER_IMAGE", kube_values.image, "")
        stand_in = f"gangflow:{importlib.metadata.version('gangflow')}"
        otherwise = plan.pod_of("--with", {"kubernetes": dict(given)}, settings, [])
        if "job" in (gangs[0].assignment["framework"] or ()):  # a manifest's volumes and init containers are not for it
            pods = [dataclasses.replace(pod, pod_overlay=otherwise.pod_overlay) for pod in pods]
        self.pod = driver_of(pods, otherwise, image or stand_in)
        self.pod = dataclasses.replace(self.pod, service_account=_account_of(settings))
        self._store = store_as_seen_from(Role("main", 1, self.pod), store)

        lacks = []
        if any(store_as_seen_from(Role("main", 1, pod), store) == RELAY for pod in (*pods, self.pod)):
            lacks.append(_NO_STORE)
        if not image and is_dry_run:
            warn(f"{_NO_IMAGE} Here it is {stand_in}.")
        elif not image:
            lacks.append(_NO_IMAGE)
        if lacks:
            raise GangflowError("\n".join(["A run with no launcher needs more than there is.", *lacks]))

    @classmethod
    def of_flow(cls, flow_run: FlowRun, is_dry_run: bool, warn: Warn, is_private: bool = False) -> "DriverSpec":
        """Return a flow's driver. Its bundle is also private if a step's options may hold a secret."""
        flow = flow_run.flow
        given = next(use.arguments for use in map(parse_spec, flow_run.specs) if use.name == "kubernetes")
        source = Path(flow.path).read_text("utf-8", errors="replace")
        for step in flow_run.plan.steps.values():
            if step_may_hold_secrets(step.options, step.pod and step.pod.pod_overlay, source):
                is_private = True
        gangs = flow_run.gangs().samples()
        return cls(gangs, given, flow.settings, flow.store, is_private=is_private, is_dry_run=is_dry_run, warn=warn)

    @classmethod
    def of_script(cls, script_run: ScriptRun, is_dry_run: bool, warn: Warn) -> "DriverSpec":
        """Return a script's driver. Its bundle is always private, since any argument may be a credential."""
        gangs = [script_run.gang]
        given = script_run.script.kubernetes or {}
        settings = script_run.settings
        return cls(gangs, given, settings, script_run.address, is_private=True, is_dry_run=is_dry_run, warn=warn)

    @property
    def gang(self) -> Gang:
        """The driver as a gang of one, from which its pod is rendered."""
        return as_driver(self.pod, self.gangs[0])

    @property
    def has_gangs(self) -> bool:
        """Whether any step has ranks that must find each other."""
        return any(gang.assignment["framework"] for gang in self.gangs)

    def variables(self) -> dict[str, str]:
        """Return this machine's values of the settings that a launcher itself goes by."""
        timeouts = Timeouts.of(self._settings)
        jobsets = wants_jobsets(self._settings)
        return {
            "GANGFLOW_HEARTBEAT_TIMEOUT": f"{timeouts.heartbeat:f}",
            "GANGFLOW_RELAY_TIMEOUT": f"{timeouts.relay:f}",
            "GANGFLOW_KUBERNETES_JOBSET": "auto" if jobsets is None else str(jobsets),
            debug.VARIABLE: str(debug.is_enabled()),
        }

    def boot(self, key: str) -> Boot:
        """Return how pods get the bundle whose record has that key. A private bundle gets a new Secret's name."""
        secret = f"gf-private-{os.urandom(5).hex()}" if self.is_private else None
        return Boot(str(self.pod.image), self._store, key, secret)

    def needs(self) -> Needs:
        """Return what the driver must be allowed, to run the gangs. The steps' accounts need only exist."""
        of_steps: Needs = {pod_of(role).service_account: () for gang in self.gangs for role in gang.roles}
        return {**of_steps, self.pod.service_account: access.needed(self.has_gangs)}

    def role_command(self, namespace: str) -> str:
        """Return the command that prints a Role for `needs`."""
        return f"gangflow driver-role -n {namespace} --service-account {self.pod.service_account}"


def _account_of(settings: Settings) -> str:
    """Return the driver's service account. It is not the steps', whose code must not get a driver's rights."""
    return settings.get("DRIVER_SERVICE_ACCOUNT", kube_values.name)


def grant(role: str, namespace: str | None, needed: Sequence[rbac.Permission], account: str) -> list[Object]:
    """Render a Role and its RoleBinding, after the service account itself if that is gangflow's own."""
    objects = rbac.grant(role, namespace, needed, [account])
    if account != _OWN_ACCOUNT:
        return objects
    about = {**objects[0]["metadata"], "name": account}
    return [{"apiVersion": "v1", "kind": "ServiceAccount", "metadata": about}, *objects]


def driver_role(settings: Settings, service_account: str | None, namespace: str | None) -> list[Object]:
    """Render the Role and the RoleBinding that let a service account drive any run."""
    given = {"service_account": service_account or _account_of(settings), "namespace": namespace}
    pod = plan.pod_of("driver-role", {"kubernetes": given}, settings, [])
    account = str(pod.service_account)
    return grant(f"{_ROLE}-{account}", pod.namespace, [*access.FOR_DRIVERS, start_deadline.TO_LIFT], account)


async def check_accounts(api: Api, needs: Needs, role_command: str, warn: Warn) -> None:
    """Raise unless each service account exists and has its permissions. One that may not be asked about passes."""
    lacks = []
    for account, needed in needs.items():
        name = account or "default"
        try:
            if not await api.get(SERVICE_ACCOUNTS, name):
                absent = f"The namespace '{api.namespace}' has no service account '{name}'."
                if name != _OWN_ACCOUNT:
                    raise GangflowError(f"{absent} Create it.")
                lacks.append(f"{absent} The driver runs as that, unless GANGFLOW_DRIVER_SERVICE_ACCOUNT names another.")
                continue
            missing = await rbac.missing(api, needed, name) if needed else []
        except ApiError as error:
            if error.status != 403:
                raise
            warn(f"You may not ask what the service account '{name}' may do, so that is not checked.")
            continue
        if missing:
            lacks.append(f"The service account '{name}' in '{api.namespace}' may not: {', '.join(missing)}.")
    if lacks:
        grant_all = f"{role_command} | {api.kubectl('apply', '-f', '-')}"
        raise GangflowError("\n".join([*lacks, f"An admin can grant that with: {grant_all}"]))


async def create_secret(api: Api, boot: Boot, bundle: Bundle, owner: Object) -> None:
    """Put a private bundle into its Secret, and do nothing for another.

    The Secret lasts as long as its owner, since runs of an earlier deployment may still need theirs.
    """
    if boot.secret:
        about = {"name": boot.secret, "labels": OURS, "ownerReferences": [reference_to(owner)]}
        data = {PRIVATE_KEY: base64.b64encode(bundle.packed()).decode()}
        await api.create(SECRETS, {"apiVersion": "v1", "kind": "Secret", "metadata": about, "data": data})
