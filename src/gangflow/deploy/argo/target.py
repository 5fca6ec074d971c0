"""`argo-workflows create`: a flow's objects on Argo, and what its pods must be allowed."""

import shlex
import sys
from collections.abc import Mapping
from typing import Any

from gangflow.core.masking import Masker
from gangflow.core.secrets import spec_may_hold_secrets
from gangflow.deploy.argo import compiler, parameters
from gangflow.deploy.argo.triggers import upstreams_of
from gangflow.deploy.bundle import DeploymentRecords
from gangflow.deploy.deployment import Deployment, Release, Resources
from gangflow.deploy.driver_spec import Needs, grant
from gangflow.gang.backends.kubernetes import access
from gangflow.gang.backends.kubernetes.render import pod_of
from gangflow.kube import queues, rbac
from gangflow.kube.api import CRON_WORKFLOWS, EVENTS, PODS, WORKFLOW_TEMPLATES, WORKFLOWS, Resource
from gangflow.kube.objects import Object
from gangflow.runner.gangs import Gangs

RESOURCES: Resources = {"WorkflowTemplate": WORKFLOW_TEMPLATES, "CronWorkflow": CRON_WORKFLOWS}
_RESULTS = Resource("argoproj.io", "v1alpha1", "workflowtaskresults")
_FOR_SIDECAR = [rbac.Permission(_RESULTS, ("create", "patch"))]  # Argo adds one to every pod
_FOR_FINISH = [rbac.Permission(WORKFLOWS, ("get", "create")), rbac.Permission(WORKFLOW_TEMPLATES, ("list",))]
_FOR_WATCH = [rbac.Permission(WORKFLOWS, ("patch",)), *(rbac.Permission(it, ("list",)) for it in (PODS, EVENTS))]


class ArgoTarget:
    """The `Target` that is a WorkflowTemplate, with a CronWorkflow if the flow has a schedule."""

    resources = RESOURCES
    runtime = "argo-workflows"

    def __init__(self, deployment: Deployment, timeout: int | None, priority: int | None) -> None:
        """`timeout`, in seconds, and `priority` are those of a whole run."""
        self.deployment = deployment
        self._timeout = timeout
        self._priority = priority

    def needs(self) -> Needs:
        driver = self.deployment.driver
        needs = {}
        for gang in driver.gangs:
            if not gang.assignment["framework"]:
                needs[pod_of(gang.roles[0]).service_account] = _FOR_SIDECAR
        of_driver = [*_FOR_SIDECAR, *_FOR_FINISH, *_FOR_WATCH]
        if driver.has_gangs:
            of_driver += access.needed(has_gangs=True)
        needs[driver.pod.service_account] = of_driver
        return needs

    def role_command(self, namespace: str) -> str:
        """Return this process's command with --only-role. One that may hold a credential is not repeated."""
        words = sys.argv[1:]
        has_token = any(
            word.startswith(("--authorize", "--new-token")) or spec_may_hold_secrets(word) for word in words
        )
        if has_token or Masker({}).command(words, []) != words or any("environment:" in word for word in words):
            return "<this command> --only-role"
        is_handed_over = sys.orig_argv[1:2] == ["-c"]
        return shlex.join([*(["gangflow", "run", *sys.argv] if is_handed_over else sys.orig_argv), "--only-role"])

    def roles(self) -> list[Object]:
        """Render a Role and a RoleBinding for each service account. A driver of gangs gets what is optional too."""
        driver = self.deployment.driver
        objects = []
        for account, needed in self.needs().items():
            granted = list(needed)
            if driver.has_gangs and account == driver.pod.service_account:
                granted += [*access.FOR_REPLACING, *access.FOR_JOBSETS, *access.FOR_POD_GROUPS]
            if account == driver.pod.service_account:
                granted += queues.TO_READ
            name = account or "default"
            objects += grant(f"gangflow-{self.deployment.name}-{name}", driver.pod.namespace, granted, name)
        return objects

    def record_fields(self, records: DeploymentRecords, defaults: Mapping[str, Any]) -> dict[str, Any]:
        refs = self.deployment.flow_run.run["constants"]
        described = {}
        for declared in self.deployment.options.parameters:
            attribute = declared.attribute
            default = None
            if attribute in defaults:
                default = parameters.as_text(defaults[attribute], refs[attribute], records)
            name = parameters.name_for(attribute)
            described[attribute] = parameters.Parameter(name, declared.kind, default, declared.help)
        return {"name": self.deployment.name, "parameters": described}

    def render(self, release: Release) -> list[Object]:
        deployment = self.deployment
        bundle = release.bundle
        assert isinstance(bundle.work, Gangs)
        export = compiler.Export(
            name=deployment.name,
            gangs=bundle.work,
            driver=deployment.driver.pod,
            boot=release.boot,
            annotations=release.annotations,
            parameters=list(release.record_fields["parameters"].values()),
            hooks=bundle.hooks,
            schedule=deployment.schedule,
            upstreams=upstreams_of(bundle.run["flow"], deployment.trigger, bundle.run["project"]),
            max_workers=bundle.max_workers,
            timeout=self._timeout,
            priority=self._priority,
            default_queue=deployment.driver.default_queue,
        )
        return compiler.manifests(export)
