"""A run on Argo: the Workflow that starts it, its records, and the names that the template and its pods share."""

import json
import time
from collections.abc import Mapping

from gangflow.core.records import OwnerRecord, Run
from gangflow.deploy import bundle as bundles
from gangflow.deploy.argo.parameters import Parameter
from gangflow.deploy.bundle import DeploymentRecords
from gangflow.kube.objects import Object
from gangflow.store.base import Store
from gangflow.store.runs import RunRecords

VERSION = "argoproj.io/v1alpha1"
RUN_PREFIX = "argo-"
TEMPLATE_LABEL = "gangflow/template"
UPSTREAMS = "gangflow/trigger-on-finish"  # an annotation of a template
TRIGGER = "triggered-by"  # a parameter, whose name no attribute can have
HOOKS = "hooks"  # the template of the exit hooks' pod, and its call
CHOICE = "choice"  # the file in which a pod leaves its output parameter


def workflow(template: Object, parameters: Mapping[str, str], suffix: str = "") -> Object:
    """Render a Workflow that runs the template. With no suffix for its name, the API server makes one up."""
    name_key = "name" if suffix else "generateName"
    about = {name_key: f"{template['metadata']['name']}-{suffix}", **template["spec"]["workflowMetadata"]}
    spec = run_spec(template)
    if parameters:
        spec["arguments"] = {"parameters": [{"name": key, "value": value} for key, value in parameters.items()]}
    return {"apiVersion": VERSION, "kind": "Workflow", "metadata": about, "spec": spec}


def run_spec(template: Object) -> Object:
    """Render the spec of a Workflow that runs the template."""
    spec: Object = {"workflowTemplateRef": {"name": template["metadata"]["name"]}}
    if "priority" in template["spec"]:  # Argo queues a Workflow by its own priority, before it has read the template
        spec["priority"] = template["spec"]["priority"]
    return spec


class WorkflowRun(RunRecords):
    """The records of the run that a Workflow is."""

    def __init__(self, store: Store, key: str, workflow: str, namespace: str) -> None:
        """`key` is that of the deployment's bundle."""
        self._key = key
        self._workflow = workflow
        self._namespace = namespace
        self.deployed = bundles.record(store, key)
        super().__init__(store, self.deployed["run"]["flow"], RUN_PREFIX + workflow)

    @property
    def parameters(self) -> dict[str, Parameter]:
        """The deployed flow's parameters, by attribute."""
        return {attribute: Parameter(*fields) for attribute, fields in self.deployed["parameters"].items()}

    def open(self, triggered_by: str = "[]", *values: str) -> Run:
        """Record the run, unless that has been done. With no values, the parameters have their defaults."""
        run = self.run()
        if run:
            return run
        deployment = DeploymentRecords.of(self.store, self._key)
        template = self.deployed["run"]
        is_shown = not template.get("launch", {}).get("omits_arguments")
        given = {}
        for (attribute, parameter), text in zip(self.parameters.items(), values, strict=False):
            if text != parameter.default:
                given[attribute] = parameter.value(text, deployment, is_shown)
        self.metadata.claim(
            {
                "argo-workflow-template": self.deployed["name"],
                "argo-workflow-template-owner": template["user"],
                "argo-workflow-name": self._workflow,
                "argo-workflow-namespace": self._namespace,
            }
        )
        upstream = json.loads(triggered_by)
        if upstream:
            self.trigger.claim({"runs": upstream})
        run = {**template, "id": self.id, "time": time.time(), "constants": template["constants"] | given}
        owner: OwnerRecord = {
            "kind": "Workflow",
            "name": self._workflow,
            "namespace": self._namespace,
            "context": self.deployed["context"],
        }
        return bundles.begin(self, self._key, run, owner)
