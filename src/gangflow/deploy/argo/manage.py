"""Starts and controls the runs of a flow that is deployed on Argo, and lists and deletes its templates."""

import contextlib
import re
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from gangflow.core.events import Emit
from gangflow.deploy.argo import parameters
from gangflow.deploy.argo.target import RESOURCES
from gangflow.deploy.argo.workflows import RUN_PREFIX, TEMPLATE_LABEL, WorkflowRun, workflow
from gangflow.deploy.bundle import DeploymentRecords
from gangflow.deploy.deployment import claim_of, find, place_of, remove
from gangflow.deploy.names import BUNDLE, FLOW, full_name
from gangflow.exception import GangflowError
from gangflow.kube.api import WORKFLOW_TEMPLATES, WORKFLOWS, Api
from gangflow.kube.objects import Object, annotations_of
from gangflow.runner import launch
from gangflow.runner.flow import LoadedFlow
from gangflow.runner.lifecycle import end_unattended
from gangflow.runner.owner import connected, is_over
from gangflow.store.base import Store
from gangflow.store.blobs import Blobs
from gangflow.store.commands import command
from gangflow.store.location import open_checked
from gangflow.store.runs import RunRecords


class Given(NamedTuple):
    """The value that a user has given a parameter."""

    attribute: str
    option: str  # such as --alpha
    value: Any


async def trigger(flow: LoadedFlow, name: str, given: Sequence[Given]) -> RunRecords:
    """Start a run of the template. A parameter that is not given has the default that it was deployed with."""
    async with _connected(flow) as api:
        template = await api.get(WORKFLOW_TEMPLATES, name)
        key = annotations_of(template).get(BUNDLE) if template else None
        if not template or not key:
            raise GangflowError(f"gangflow has not deployed {name} in '{api.namespace}'. Do that with `create`.")
        store = open_checked(flow.store)
        texts = _as_texts(store, key, given)
        created = await api.request("POST", WORKFLOWS.path(api.namespace), json=workflow(template, texts))
        records = WorkflowRun(store, key, created["metadata"]["name"], api.namespace)
    values = [texts.get(it.name) or str(it.default) for it in records.parameters.values()]
    records.open("[]", *values)
    return records


def _as_texts(store: Store, key: str, given: Sequence[Given]) -> dict[str, str]:
    """Return the values as Argo's parameters, by name. Raises unless they fit the flow as it was deployed."""
    deployed = WorkflowRun(store, key, "", "").parameters
    records = DeploymentRecords.of(store, key)
    texts = {}
    for attribute, option, value in given:
        if attribute not in deployed:
            raise GangflowError(f"The deployed flow has no {option}. Deploy this one with `create`.")
        text = parameters.as_text(value, Blobs(store).dump(value), records)
        deployed[attribute].value(text, records)  # its type may have changed since
        texts[deployed[attribute].name] = text
    for parameter in deployed.values():
        if parameter.default is None and parameter.name not in texts:
            raise GangflowError(
                f"The deployed flow requires '{parameter.name}'. Trigger it from the file that was deployed."
            )
    return texts


async def status(flow: LoadedFlow, run_id: str) -> str:
    """Return Pending, Running, Succeeded or Failed."""
    async with _connected(flow) as api:
        found = await _workflow(api, flow, run_id)
    phase: str = found.get("status", {}).get("phase") or "Pending"
    return "Failed" if phase == "Error" else phase


async def suspend(flow: LoadedFlow, run_id: str, authorize: str | None) -> None:
    await _change(flow, run_id, authorize, {"suspend": True})


async def unsuspend(flow: LoadedFlow, run_id: str, authorize: str | None) -> None:
    await _change(flow, run_id, authorize, {"suspend": None})


async def terminate(flow: LoadedFlow, run_id: str, authorize: str | None, emit: Emit) -> None:
    """End a run, and remove its gangs. Argo runs no exit handler then, so the end is recorded here."""
    name = await _change(flow, run_id, authorize, {"shutdown": "Terminate"})
    records = RunRecords(open_checked(flow.store), flow.name, RUN_PREFIX + name)
    if records.run():
        end_unattended(records)
        await launch.clear(records, flow.settings, emit)


async def delete(flow: LoadedFlow, name: str, authorize: str | None) -> list[str]:
    """Remove the template and its schedule. Return the ids of its runs that are still under way."""
    async with _connected(flow) as api:
        installed = await find(api, RESOURCES, name, claim_of(flow, authorize))
        if not installed:
            raise GangflowError(f"The namespace '{api.namespace}' has no template {name}.")
        workflows = await api.list(WORKFLOWS, labelSelector=f"{TEMPLATE_LABEL}={name}")
        active = [RUN_PREFIX + it["metadata"]["name"] for it in workflows["items"] if not is_over(it)]
        await remove(api, RESOURCES, installed, bool(active), flow)
        return active


async def templates(flow: LoadedFlow, of_all_flows: bool) -> list[dict[str, str]]:
    """Return the name and the flow of each template that gangflow or Metaflow has deployed."""
    async with _connected(flow) as api:
        listed = await api.list(WORKFLOW_TEMPLATES)
    rows = []
    for template in listed["items"]:
        about = annotations_of(template)
        its_flow = about.get(FLOW, "").rpartition(".")[2] or about.get("metaflow/flow_name")
        if its_flow and (of_all_flows or its_flow == flow.name):
            rows.append({"name": template["metadata"]["name"], "flow": its_flow})
    return rows


@contextlib.asynccontextmanager
async def _connected(flow: LoadedFlow) -> AsyncIterator[Api]:
    """Yield the API of the namespace where the flow's steps run."""
    async with connected(*place_of(flow)) as api:
        if not await api.serves(WORKFLOWS):
            raise GangflowError("The cluster has no Argo Workflows. Check the kubeconfig's context.")
        yield api


async def _workflow(api: Api, flow: LoadedFlow, run_id: str) -> Object:
    """Return a run's Workflow. Raises unless it is a run of this flow, on this branch."""
    run_id = run_id.removeprefix(f"{flow.name}/")
    if not re.fullmatch(f"{RUN_PREFIX}[a-z0-9][a-z0-9.-]*", run_id):
        raise GangflowError(f"'{run_id}' is not the id of a run on Argo, which is {RUN_PREFIX}<the Workflow's name>.")
    found = await api.get(WORKFLOWS, run_id.removeprefix(RUN_PREFIX))
    if not found:
        runs = command(open_checked(flow.store), "ps", "--all")
        raise GangflowError(f"The namespace '{api.namespace}' has no Workflow for {run_id}. See `{runs}`.")
    its_flow = annotations_of(found).get(FLOW)
    if its_flow != full_name(flow.name, flow.project()):
        raise GangflowError(
            f"{run_id} is a run of {its_flow or 'another system'}. Check {flow.name}'s --branch, and the file."
        )
    return found


async def _change(flow: LoadedFlow, run_id: str, authorize: str | None, spec: Object) -> str:
    """Patch the spec of a run's Workflow, if the user may, and return the Workflow's name."""
    async with _connected(flow) as api:
        found = await _workflow(api, flow, run_id)
        template = await api.get(WORKFLOW_TEMPLATES, found["metadata"]["labels"][TEMPLATE_LABEL])
        claim_of(flow, authorize).check(template or found)
        if is_over(found):
            raise GangflowError(f"{run_id} has ended already.")
        name: str = found["metadata"]["name"]
        await api.patch(WORKFLOWS, name, {"spec": spec})
        return name
