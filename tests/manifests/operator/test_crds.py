"""What the API server stores under our CRDs, and what it lets a Go client such as Kueue write back."""

import copy
import json

import pytest
from manifests.test_zero_values import SPELLINGS, short_jobset

from gangflow.kube.objects import dig
from gangflow.manifests import catalog
from gangflow.manifests.operator import crds
from support.manifests import container, entry, jobset, template, training

ELSEWHERE = "kueue.x-k8s.io/multikueue"


def defaults_in(schema, types, path=()):
    """Yield the path and the default of each optional field. `types` has the schemas that others refer to."""
    for reference in (each["$ref"] for each in schema.get("allOf", [schema]) if "$ref" in each):
        schema = types[reference.rpartition("/")[2]]
    if "items" in schema:
        yield from defaults_in(schema["items"], types, path)
    for key, field in schema.get("properties", {}).items():
        if field.get("default", {}) != {} and key not in schema.get("required", ()):
            yield (*path, key), field["default"]
        yield from defaults_in(field, types, (*path, key))


def pod_specs_in(schema):
    if dig(schema, "properties", "containers"):
        yield schema
    for inner in (schema.get("items"), schema.get("additionalProperties"), *schema.get("properties", {}).values()):
        yield from pod_specs_in(inner) if inner else ()


def test_every_kind_has_the_defaults_that_kubernetes_declares_for_a_pod(cluster):
    types = json.loads(cluster.kubectl("get", "--raw", "/openapi/v3/api/v1"))["components"]["schemas"]
    declared = defaults_in(types["io.k8s.api.core.v1.PodSpec"], types)
    wanted = {path: value for path, value in declared if path[0] != "ephemeralContainers"}  # no template has those
    assert wanted["containers", "ports", "protocol"] == "TCP"
    for key in ("cachingMode", "kind"):  # their defaults are Go constants, which the generator of CRDs does not read
        del wanted["volumes", "azureDisk", key]
    for kind in (each for job in catalog.KINDS for each in job.templates or [job]):
        (pod,) = pod_specs_in(crds.definition(kind)["spec"]["versions"][0]["schema"]["openAPIV3Schema"])
        ours = {path: value for path, value in defaults_in(pod, {}) if path != ("restartPolicy",)}
        assert ours == wanted, kind.name


@pytest.mark.scenario("installed")
def test_the_defaults_that_upstream_stores_are_stored_and_no_others(space):
    main = container(name="pytorch", ports=[{"containerPort": 80}], readinessProbe={"grpc": {"port": 80}})
    stored_main = main | {"ports": [{"containerPort": 80, "protocol": "TCP"}]}
    stored_main |= {"readinessProbe": {"grpc": {"port": 80, "service": ""}}}
    stored = space.offer(jobset(entry("a", pod=template(main))), dryRun="All").json()
    assert stored["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]["containers"] == [stored_main]
    job = training("PyTorchJob", {"Worker": {"template": template(main)}}, runPolicy={}, elasticPolicy={})
    assert space.offer(job, dryRun="All").json()["spec"] == {
        "pytorchReplicaSpecs": {"Worker": {"template": template(stored_main)}},
        "runPolicy": {"suspend": False},
        "elasticPolicy": {},
    }


def left_alone(job):
    """The operator then writes nothing, so an update cannot conflict."""
    job = copy.deepcopy(job)
    if job["kind"] == "JobSet":
        job["spec"]["managedBy"] = ELSEWHERE
    else:
        job["spec"]["runPolicy"] = job["spec"].get("runPolicy", {}) | {"managedBy": ELSEWHERE}
    return job


@pytest.mark.scenario("installed")
def test_a_job_is_taken_with_zero_values_and_can_be_written_back_in_the_other_spelling(space):
    for pair in SPELLINGS:
        for job in pair:
            response = space.offer(job, dryRun="All", fieldValidation="Strict")
            assert response.is_success, response.text
        if isinstance(pair[0]["spec"], list):
            continue  # nothing of it is fixed
        stored = space.apply(left_alone(pair[0]))
        for job in reversed(pair):
            stored = space.ask("PUT", space.path_of(stored), json=stored | {"spec": left_alone(job)["spec"]})


@pytest.mark.scenario("installed")
def test_no_part_of_a_policy_can_change(space):
    job = space.apply(left_alone(short_jobset()))
    first, second = job["spec"]["failurePolicy"]["rules"]
    (claims,) = job["spec"]["volumeClaimPolicies"]
    (replicated,) = job["spec"]["replicatedJobs"]
    in_a_rule = (
        {"name": "named"},
        {"action": "FailJobSet"},
        {"onJobFailureReasons": ["DeadlineExceeded"]},
        {"onJobFailureMessagePatterns": ["x"]},
        {"targetReplicatedJobs": ["a"]},
    )
    for change in (
        *({"failurePolicy": {"rules": [first | fields, second]}} for fields in in_a_rule),
        {"failurePolicy": {"rules": None}},
        {"failurePolicy": {"restartStrategy": "BlockingRecreate"}},
        {"failurePolicy": None},
        {"successPolicy": {"operator": "Any"}},
        {"successPolicy": {"targetReplicatedJobs": ["a"]}},
        {"startupPolicy": {"startupPolicyOrder": "InOrder"}},
        {"network": {"enableDNSHostnames": False}},
        {"network": {"publishNotReadyAddresses": False}},
        {"managedBy": ""},
        {"volumeClaimPolicies": None},
        {"volumeClaimPolicies": [claims | {"retentionPolicy": {"whenDeleted": "Retain"}}]},
        {"volumeClaimPolicies": [{"templates": [{"metadata": {"name": "other"}, "spec": {}}]}]},
        {"volumeClaimPolicies": [{"templates": [{"metadata": {"name": "data"}, "spec": {"volumeName": "v"}}]}]},
        {"replicatedJobs": [replicated | {"groupName": "other"}]},
        {"replicatedJobs": [entry("a", job={"completionMode": "NonIndexed"})], "coordinator": None},
    ):
        assert "cannot change" in space.patch(job, spec=change).text, change
