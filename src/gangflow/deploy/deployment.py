"""Deploys a flow, so that the cluster starts its runs. This is what a CronJob and a WorkflowTemplate have in common.

A `Deployment` is the flow's side: the template of its runs, its driver, and whose it is. A `Target` is the cluster's
side, and says which objects start those runs. Deploying takes three calls:

    site = await check(target, warn)           # reads the cluster, and changes nothing
    release = store(target, site, listener)    # writes the code and the bundle to the store
    await install(target, site, release)       # creates or replaces the objects

A dry run calls only `store`, with `Site.assumed`.
"""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from gangflow.core import debug
from gangflow.deploy import bundle as bundles
from gangflow.deploy import names
from gangflow.deploy.bundle import Bundle, DeploymentRecords
from gangflow.deploy.driver_spec import DriverSpec, Needs, Warn, check_accounts, create_secret
from gangflow.deploy.names import BUNDLE, FLOW, OWNER, TOKEN, Claim
from gangflow.deploy.queue_checks import check_queues
from gangflow.deploy.render import Boot
from gangflow.deploy.schedule import Schedule
from gangflow.deploy.slack import Slack
from gangflow.exception import GangflowError
from gangflow.flow.constants import computed_constants
from gangflow.kube.api import Api, ApiError, Resource
from gangflow.kube.objects import Object, annotations_of
from gangflow.runner.api import Listener
from gangflow.runner.flow import FlowRun, LoadedFlow, store_values
from gangflow.runner.owner import connected
from gangflow.runner.plan import flow_options
from gangflow.store.location import open_checked

Resources = Mapping[str, Resource]  # by kind; the first is the one that a deployment always has


class FlowParameter(NamedTuple):
    """One of a flow's parameters, as its command line takes it."""

    attribute: str
    option: str  # such as --alpha
    is_required: bool
    kind: str  # text, integer, float, boolean, or anything else for any JSON
    help: str


class DeployOptions(NamedTuple):
    """The options of deploying, beyond those of a run."""

    name: str
    parameters: Sequence[FlowParameter]
    slack: Slack | None = None
    authorize: str | None = None  # the token of another user's deployment
    new_token: str | None = None
    generate_new_token: bool = False
    is_dry_run: bool = False


class Deployment:
    """A flow that is about to be deployed. Making one checks it, and touches neither the store nor the cluster."""

    def __init__(self, flow_run: FlowRun, options: DeployOptions, warn: Warn) -> None:
        """`flow_run` is unattended, and its record becomes the template of every run."""
        flow = flow_run.flow
        self.flow_run = flow_run
        self.options = options
        self.name = options.name
        declared = flow_options(flow.flow, flow.configs)
        self.schedule = Schedule.of(flow.name, declared.get("schedule"))
        self.trigger: Mapping[str, Any] | None = declared.get("trigger_on_finish")
        self.claim = claim_of(flow, options.authorize)
        for step in flow_run.plan.steps.values():
            step.environment.pop("traceparent", None)  # that of this command, and of none of the runs
        self.required = [it for it in options.parameters if it.is_required]
        if self.required and (self.schedule or self.trigger is not None):
            option = self.required[0].option
            raise GangflowError(f"Nobody is there to give {option} to a run that starts by itself. Give it a default.")
        if options.new_token is not None and not re.fullmatch(r"[\w.-]{1,100}", options.new_token):
            raise GangflowError("--new-token takes up to 100 letters, digits, '_', '.' and '-'.")
        self.driver = DriverSpec.of_flow(flow_run, options.is_dry_run, warn, is_private=options.slack is not None)

    def token(self, installed: Object | None) -> str:
        """Return the production token: the one that is asked for, or else the installed object's, or else a first."""
        project = self.flow_run.run["project"]
        if self.options.new_token:
            return self.options.new_token
        if self.options.generate_new_token:
            return names.new_token(self.name, project, is_first=False)
        return names.token_of(installed) or names.new_token(self.name, project, is_first=True)


class Release(NamedTuple):
    """One version of a deployment, which is in the store."""

    bundle: Bundle
    boot: Boot
    annotations: dict[str, str]
    record_fields: dict[str, Any]  # what the target has added to the bundle's record


class Target(Protocol):
    """The objects that start a deployment's runs."""

    deployment: Deployment
    resources: Resources
    runtime: str  # for the runs' tag `runtime:`

    def needs(self) -> Needs:
        """Return what the pods must be allowed."""

    def role_command(self, namespace: str) -> str:
        """Return the command that prints the Roles for `needs`."""

    def record_fields(self, records: DeploymentRecords, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Return more fields for the bundle's record. `defaults` has the values of the flow's inputs."""

    def render(self, release: Release) -> list[Object]:
        """Return the objects, in the order of `resources`."""


class Site(NamedTuple):
    """Where a deployment goes, and what is there already."""

    context: str | None
    installed: dict[str, Object]  # by kind
    folder: str  # for its records, unless an installed object names one

    @classmethod
    def assumed(cls, deployment: Deployment) -> "Site":
        """Return an empty site, with no look at a cluster."""
        return cls(deployment.driver.pod.context, {}, deployment.name)


def claim_of(flow: LoadedFlow, authorize: str | None) -> Claim:
    return Claim(names.full_name(flow.name, flow.project()), flow.settings.user(), authorize)


def place_of(flow: LoadedFlow, specs: Sequence[str] = ()) -> tuple[str | None, str | None]:
    """Return the context and the namespace of the flow's steps. `specs` are the command's `--with`."""
    pod = flow.plan([*flow.specs(specs), "kubernetes"], local=False).steps[flow.graph.start].pod
    assert pod
    return pod.context, pod.namespace


async def check(target: Target, warn: Warn) -> Site:
    """Return the deployment's site. Raises if what is there is another's, or if the pods would lack permissions."""
    deployment = target.deployment
    async with connected(deployment.driver.pod.context, deployment.driver.pod.namespace) as api:
        installed = await find(api, target.resources, deployment.name, deployment.claim)
        await check_accounts(api, target.needs(), target.role_command(api.namespace), warn)
        await check_queues(api, deployment.driver, warn)
        folder = f"{deployment.name}-{os.urandom(4).hex()}"  # two clusters may share a store, and the name
        return Site(api.context, installed, folder)


def store(target: Target, site: Site, listener: Listener) -> Release:
    """Make the run's record a template, and store it with the flow's defaults, its code and its packages."""
    deployment = target.deployment
    flow_run = deployment.flow_run
    installed = next(iter(site.installed.values()), None)
    earlier = annotations_of(installed).get(BUNDLE) if installed else None
    opened = open_checked(flow_run.flow.store)
    records = DeploymentRecords.of(opened, earlier) if earlier else DeploymentRecords(opened, site.folder)
    token = deployment.token(installed)

    run = flow_run.run
    tags = [tag for tag in run["system_tags"] if not tag.startswith(("user:", "runtime:"))]
    run["system_tags"] = [f"production:{token}", f"runtime:{target.runtime}", *tags]
    run["id"] = ""
    run["time"] = 0
    run["namespace"] = flow_run.options.namespace or f"production:{token}"
    defaults = flow_run.input_values(known={it.attribute for it in deployment.required})
    run["constants"] = store_values(records, flow_run.flow, defaults)
    run["defers_constants"] = bool(computed_constants(flow_run.flow.flow))

    bundle = Bundle.of_flow(flow_run, records, deployment.driver.variables(), listener)
    run["launch"]["mode"] = "argo" if target.runtime == "argo-workflows" else "deployed"
    bundle = bundle._replace(context=site.context, slack=deployment.options.slack)
    fields = target.record_fields(records, defaults)
    key = bundles.save(records, bundle, deployment.driver.is_private, **fields)
    annotations = {OWNER: deployment.claim.user, TOKEN: token, FLOW: deployment.claim.flow, BUNDLE: key}
    return Release(bundle, deployment.driver.boot(key), annotations, fields)


async def install(target: Target, site: Site, release: Release) -> None:
    """Create or replace the objects, and delete those that the flow no longer has, such as a schedule."""
    deployment = target.deployment
    objects = target.render(release)
    async with connected(deployment.driver.pod.context, deployment.driver.pod.namespace) as api:
        for item in objects:
            kind = item["kind"]
            try:
                applied = await _apply(api, target.resources[kind], item, site.installed.get(kind))
                if item is objects[0]:
                    await create_secret(api, release.boot, release.bundle, applied)
            except ApiError as error:
                raise GangflowError(f"Kubernetes refuses the {kind}: {error}. See it with --dry-run.") from None
        for kind in site.installed.keys() - {item["kind"] for item in objects}:
            debug.log("The flow no longer has a %s, so %s is deleted", kind, deployment.name)
            await api.delete(target.resources[kind], deployment.name, propagationPolicy="Orphan")


async def _apply(api: Api, resource: Resource, item: Object, installed: Object | None) -> Object:
    """Create or replace an object. This fails if someone else has changed it since it was checked."""
    if not installed:
        created = await api.create(resource, item)
        if not created:
            raise GangflowError(f"Someone has just made a {item['kind']} {item['metadata']['name']}. Try again.")
        return created
    about = {**item["metadata"], "resourceVersion": installed["metadata"]["resourceVersion"]}
    replacement = {**item, "metadata": about}
    if "status" in installed:
        replacement["status"] = installed["status"]
    return await api.replace(resource, replacement)


async def find(api: Api, resources: Resources, name: str, claim: Claim) -> dict[str, Object]:
    """Return the objects of that name, by kind. Raises unless they are this user's to change."""
    first = next(iter(resources.values()))
    if not await api.serves(first):
        raise GangflowError(f"The cluster has no {first.plural}. Install Argo Workflows, or use `gangflow deploy`.")
    installed = {}
    for kind, resource in resources.items():
        item = await api.get(resource, name)
        if item:
            installed[kind] = item
    for item in installed.values():
        claim.check(item)
        if OWNER not in annotations_of(item):
            break  # Metaflow's token is on its template alone
    return installed


async def remove(
    api: Api, resources: Resources, installed: Mapping[str, Object], has_runs: bool, flow: LoadedFlow
) -> None:
    """Delete what `find` has returned, and its records. Runs that are under way keep their Secret and those records."""
    policy = "Orphan" if has_runs else "Background"
    for kind in reversed(list(installed)):
        await api.delete(resources[kind], installed[kind]["metadata"]["name"], propagationPolicy=policy)
    key = annotations_of(next(iter(installed.values()))).get(BUNDLE)
    if key and not has_runs:
        DeploymentRecords.of(open_checked(flow.store), key).delete()
