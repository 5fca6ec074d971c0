"""`gangflow check` and `gangflow run` for a TrainJob."""

import os
import re
import sys
from pathlib import Path

import pytest
import yaml

from support import cluster as clusters
from support.manifests import container, save, template
from support.project import NO_METADATA, eventually
from support.trainjobs import running, runtime, step, trainjob

EXAMPLE = Path(__file__).parents[3] / "examples" / "manifests" / "trainjob.yaml"


def saying(word, **fields):
    """A runtime whose trainer gives that result."""
    return runtime(step("node", "trainer", template(container(f"result({word!r})", "node"))), **fields)


@pytest.mark.framework
def test_the_example_trains_with_torchrun(project, on):
    if on == "kubernetes" and not clusters.TORCH_IMAGE:
        pytest.skip("no image with torch")
    job = yaml.safe_load(EXAMPLE.read_text())
    env = [{"name": name, "value": value} for name, value in NO_METADATA.items()]
    job["spec"]["trainer"] |= {"image": clusters.TORCH_IMAGE or "unused", "numNodes": 2, "env": env}
    if on == "kubernetes":  # the image has torch's modules, but not its commands
        job["spec"]["trainer"]["command"][:1] = ["python3", "-m", "torch.distributed.run"]
    path = {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}
    done = project.tool("run", save(project, job), *["--with", on] * (on == "kubernetes"), env=path)
    assert "uses the ClusterTrainingRuntime torch-distributed that is built into gangflow" in done.stderr
    weights = dict(re.findall(r"rank (\d) of 2 has the weights (\[.*\])", done.stdout))
    assert weights["0"] == weights["1"] and weights["0"].startswith("[2, -3, ")


def test_the_runtime_comes_from_the_option_before_the_file_and_a_rerun_keeps_it(project):
    save(project, saying("beside"), trainjob())
    other = project.write("runtime.yaml", yaml.safe_dump(saying("given")).encode())
    done = project.tool("run", "job.yaml")
    assert done.result == "beside" and "uses the ClusterTrainingRuntime mine from the same file" in done.stderr
    done = project.tool("run", "job.yaml", "--runtime", "runtime.yaml")
    assert done.result == "given" and "mine from runtime.yaml" in done.stderr
    other.write_text(yaml.safe_dump(saying("edited")))
    assert project.tool("rerun", "job", "--here").result == "edited"
    other.unlink()
    assert project.tool("rerun", "job").result == "edited"


def test_check_takes_runtimes_and_says_which_one_a_job_has(project):
    jobs = [trainjob(), trainjob("jax-distributed", name="b"), trainjob("theirs", name="c")]
    done = project.tool("check", save(project, runtime(), *jobs))
    assert [line.partition(": ")[2] for line in done.stdout.splitlines()] == [
        "ClusterTrainingRuntime mine is valid.",
        "TrainJob job is valid, with the ClusterTrainingRuntime mine from the same file.",
        "TrainJob b is valid, with the ClusterTrainingRuntime jax-distributed that is built into gangflow.",
        "TrainJob c is valid, but is not checked against its runtime.",
    ]
    save(project, runtime(kind="TrainingRuntime", name="torch-distributed"), trainjob("torch-distributed"))
    assert "Set spec.runtimeRef.kind: TrainingRuntime" in project.tool("check", "job.yaml", code=1).stderr


def test_what_a_laptop_refuses_and_what_a_dry_run_prints(project):
    save(project, trainjob("torch-distribute"))
    assert "Did you mean 'torch-distributed'?" in project.tool("run", "job.yaml", code=1).stderr
    save(project, trainjob("torch-distributed"))
    assert "spec.trainer.command: it is missing" in project.tool("run", "job.yaml", code=1).stderr
    printed = yaml.safe_load_all(project.tool("run", "job.yaml", "--dry-run").stdout)
    names = [item["metadata"]["name"] for item in printed]
    assert names == ["job.trainjobs.trainer.kubeflow.org", "job", "job-node-0"]


def test_the_deadline_holds_on_a_laptop_which_ignores_the_queue_and_the_pod_group(project):
    job = trainjob(trainer=running("time.sleep(600)"), activeDeadlineSeconds=1, suspend=True)
    save(project, job, runtime(podGroupPolicy={"volcano": {}}, jobset={"ttlSecondsAfterFinished": 9}))
    assert "suspend, podGroupPolicy, ttlSecondsAfterFinished" in project.tool("run", "job.yaml", code=1).stderr
    assert project.why()["cause"]["kind"] == "timeout" and not project.processes()


def test_on_a_cluster_with_no_operator_it_can_be_stopped_and_its_deadline_holds(project, cluster):
    cluster.become("--clusterrole=edit")
    arguments = "job.yaml", "--with", "kubernetes"
    trainer = running("say('working'); time.sleep(600)")
    save(project, trainjob(trainer=trainer), runtime(podGroupPolicy={"volcano": {}}))
    assert "has a podGroupPolicy, but the cluster does not serve" in project.launch(*arguments).wait(1).stderr
    save(project, trainjob("jax-distributed", trainer=trainer))
    run = project.launch(*arguments)
    run.wait_for("working")
    project.tool("stop", "job")
    run.wait(None)
    assert not cluster.get("pods,jobs,services")

    save(project, trainjob("jax-distributed", trainer=trainer, activeDeadlineSeconds=2))
    project.launch(*arguments).wait(1)
    assert project.why()["cause"]["kind"] == "timeout"
    eventually(lambda: not cluster.get("pods,jobs"))
