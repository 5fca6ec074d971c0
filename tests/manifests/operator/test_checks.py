"""What an operator serves when its role or the cluster's CRDs are not all that `operator manifests` prints."""

import asyncio

import pytest
import yaml

from gangflow.exception import GangflowError
from gangflow.manifests.operator import checks, crds
from gangflow.manifests.operator.scope import Scope
from support.manifests import entry, jobset

from . import rig

TRAINER = "trainer.kubeflow.org"
OURS = crds.definition(Scope.of("TrainJob", None).kinds[0])


class Cluster:
    context = None

    def __init__(self, absent=None, denied=None, crd=None):
        self._absent = absent
        self._denied = denied
        self._crd = crd

    async def serves(self, resource):
        return resource.group != self._absent

    async def may(self, verb, resource, subresource=""):
        return resource.group != self._denied

    async def unless(self, status, method, path):
        return self._crd


def served(cluster, kinds=None):
    return {kind.name for kind in asyncio.run(checks.usable(Scope.of(kinds, None), cluster, cluster)).kinds}


@pytest.mark.parametrize("cluster", [Cluster(absent=TRAINER), Cluster(denied=TRAINER), Cluster(crd={"metadata": {}})])
def test_trainjobs_that_are_not_ours_are_left_out_and_stop_no_other_kind(cluster, caplog):
    assert served(Cluster(crd=OURS)) - served(cluster) == {"TrainJob"}
    assert caplog.text.count("TrainJobs are not served") == 1


def test_a_kind_that_is_asked_for_is_served_or_refused():
    assert served(Cluster(crd={"metadata": {}}), "TrainJob") == {"TrainJob"}
    with pytest.raises(GangflowError, match="may not: get trainjobs"):
        served(Cluster(denied=TRAINER), "JobSet,TrainJob")
    with pytest.raises(GangflowError, match="no CRD for jobsets"):
        served(Cluster(absent="jobset.x-k8s.io"))


@pytest.mark.scenario("outside")
def test_an_operator_for_jobsets_works_with_no_rights_on_pods(space):
    printed = space.project.tool("operator", "manifests", "--image=none", "--kinds=JobSet", "-n", space.name).stdout
    objects = [it for it in yaml.safe_load_all(printed) if it["kind"] in ("ServiceAccount", "Role", "RoleBinding")]
    for role in (it for it in objects if it["kind"] == "Role"):
        role["rules"] = [rule for rule in role["rules"] if "pods" not in rule["resources"]]
    with rig.applied(space, yaml.safe_dump_all(objects)):
        token = space.kubectl("create", "token", rig.NAME).strip()
        operator = rig.Local(space, "--kinds=JobSet", token=token)
        space.reaches(space.apply(jobset(entry("a"), suspend=True)), "Suspended")
    assert not any("/pods" in line for line in operator.proxy.requests)
