"""`gangflow run` for a TrainJob, on a cluster whose operator serves it."""

import pytest

from support.manifests import container, save, template
from support.project import TOOL
from support.trainjobs import running, runtime, step, trainjob

pytestmark = pytest.mark.scenario("installed")
RUN = ("run", "job.yaml", "--with", "kubernetes")
KIND = "TrainingRuntime"


def saying(word):
    return runtime(step("node", "trainer", template(container(f"result({word!r})", "node"))), kind=KIND)


def test_the_operator_gets_a_trainjob_only_if_it_has_the_same_runtime(space):
    space.apply(saying("stored"))
    space.become("--clusterrole=edit")
    save(space.project, trainjob(kind=KIND))
    done = space.project.tool(*RUN)
    assert done.result == "stored" and "mine from the cluster" in done.stderr and "for its operator" in done.stderr

    save(space.project, trainjob(kind=KIND, suspend=True), saying("edited"))
    assert "Apply that runtime" in space.project.tool(*RUN, code=1).stderr
    save(space.project, trainjob(kind=KIND), saying("edited"))
    done = space.project.tool(*RUN)
    assert done.result == "edited" and "operator is not used" in done.stderr and not space.get("trainjobs")

    save(space.project, trainjob(kind=KIND), saying("stored"))
    done = space.project.tool(*RUN)
    assert done.result == "stored" and "for its operator" in done.stderr


def test_a_run_reports_the_deadline_that_the_operator_holds(space):
    save(space.project, trainjob("jax-distributed", trainer=running("time.sleep(600)"), activeDeadlineSeconds=3))
    assert "jax-distributed from the cluster" in space.project.tool(*RUN, code=1).stderr
    assert space.project.why()["cause"]["kind"] == "timeout"


def test_a_run_says_what_holds_up_the_operator(space):
    space.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "job-runtime-snapshot"}})
    save(space.project, trainjob("jax-distributed", trainer=running("pass")))
    run = space.project.command(TOOL, *RUN)
    space.until(lambda: "job-runtime-snapshot is taken" in run.stderr)
    space.kubectl("delete", "trainjob", "job")
    run.wait(1)


@pytest.mark.scenario("outside")
def test_a_runtime_that_may_not_be_read_is_not_guessed(space):
    space.become("--clusterrole=edit")
    save(space.project, trainjob("jax-distributed", trainer=running("pass")))
    said = space.project.tool(*RUN, code=1).stderr
    assert "you may not read" in said and "--runtimes-only" in said
