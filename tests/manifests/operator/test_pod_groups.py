"""PodGroups on a cluster, for the operator, a manifest's launcher and a script. Each test has one scheduler's API.

No scheduler of these names runs, so the tests place the pods, once the group is there and all have joined it.
"""

import json

import pytest

from gangflow.kube.objects import is_terminating, name_of
from gangflow.kube.pod_groups import COSCHEDULING, KAI, VOLCANO
from support.manifests import container, save, template, training
from support.project import TOOL

from .rig import Local, applied
from .trainjobs import runtime, step, trainjob

pytestmark = pytest.mark.scenario("outside")


def installed(space, scheduler):
    group, version, plural = scheduler.resource
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": "PodGroup", "plural": plural}}
    spec["versions"] = [{"name": version, "served": True, "storage": True, "schema": schema}]
    metadata = {"name": f"{plural}.{group}", "annotations": {"api-approved.kubernetes.io": "unapproved, for a test"}}
    crd = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": metadata}
    return applied(space, json.dumps(crd | {"spec": spec}))


def groups(space, scheduler):
    return space.ask("GET", scheduler.resource.path(space.name))["items"]


def place(space, scheduler, count):
    """Put that many waiting pods on a node, and return their group."""

    def waiting():
        return [pod for pod in space.all("Pod") if "nodeName" not in pod["spec"] and not is_terminating(pod)]

    space.until(lambda: len(waiting()) == count and groups(space, scheduler))
    (group,) = groups(space, scheduler)
    for pod in waiting():
        assert scheduler.group_of(pod) == name_of(group)
        binding = {"metadata": {"name": name_of(pod)}, "target": {"name": "node1"}}
        space.ask("POST", space.path("Pod", name_of(pod)) + "/binding", json=binding)
    return group


def test_the_operator_makes_a_group_once_and_removes_it_once(space):
    operator = Local(space, "--kinds=JAXJob,JobSet,TrainJob")
    operator.command.wait_for("Leading")  # before the scheduler is installed
    space.apply(
        runtime(step("node", template(container(name="node"), schedulerName="volcano")), podGroupPolicy={"volcano": {}})
    )
    early = space.apply(trainjob("early"))
    assert "does not serve the PodGroup of Volcano" in space.event("TrainJobResourcesCreationFailed")["message"]
    space.remove(early)
    with installed(space, VOLCANO):
        role = {"replicas": 2, "template": template(container(name="jax"), schedulerName="volcano")}
        job = space.apply(training("JAXJob", {"Worker": role}, runPolicy={"schedulingPolicy": {"queue": "team"}}))
        assert place(space, VOLCANO, 2)["spec"] == {"minMember": 2, "queue": "team"}
        space.reaches(job, "Succeeded")
        space.until(lambda: not groups(space, VOLCANO))
        space.change(job, runPolicy={"ttlSecondsAfterFinished": 0})  # so that later passes are known to have run
        space.until(lambda: not space.read(job))
        job = space.apply(trainjob(trainer={"numNodes": 2}))
        assert place(space, VOLCANO, 2)["spec"] == {"minMember": 2}
        space.reaches(job, "Complete")
    # The JAXJob's group shrinks, once, if one pod succeeds while the other is still pending.
    writes = [line.split()[0] for line in operator.writes() if "/podgroups" in line]
    assert writes in (["POST", "DELETE", "POST"], ["POST", "PUT", "DELETE", "POST"])


def test_a_launcher_that_is_the_controller_does_the_same(space):
    role = {"replicas": 2, "template": template(container("result(1)", "tensorflow"), schedulerName="any-name")}
    policy = {"schedulingPolicy": {"scheduleTimeoutSeconds": 9}}
    save(space.project, training("TFJob", {"Worker": role}, runPolicy=policy, successPolicy="AllWorkers"))
    with installed(space, COSCHEDULING):
        run = space.project.command(TOOL, "run", "job.yaml", "--with", "kubernetes")
        group = place(space, COSCHEDULING, 2)
        assert group["spec"] == {"minMember": 2, "scheduleTimeoutSeconds": 9}
        assert group["metadata"]["ownerReferences"][0]["kind"] == "ConfigMap"
        assert run.wait().results == [1, 1]
        space.until(lambda: not groups(space, COSCHEDULING))


def test_a_scripts_group_stays_with_its_kept_pods_and_goes_with_them(space):
    project = space.project
    project.env["GANGFLOW_KUBERNETES_JOBSET"] = "false"
    project.script("result(os.environ['METAFLOW_KUBERNETES_POD_NAME'])")
    arguments = "--nodes", 2, "--keep-warm", "10m", "--with", "kubernetes:scheduler_name=kai-scheduler", "train.py"
    with installed(space, KAI):
        first = project.launch(*arguments)
        group = place(space, KAI, 2)
        assert group["spec"]["minMember"] == 2
        assert group["metadata"]["ownerReferences"][0]["uid"] == space.all("Job")[0]["metadata"]["uid"]
        assert sorted(first.wait().results) == sorted(project.launch(*arguments).wait().results)
        assert groups(space, KAI) == [group]
        project.tool("stop", "train")
        space.until(lambda: not groups(space, KAI))
