"""`gangflow/restart: gang` under `gangflow run`, on the laptop and on a cluster that has no operator."""

import re
from pathlib import Path

import pytest

from support import ddp
from support.manifests import container, save, template, training
from support.project import TOOL

from ..operator.trainjobs import runtime, step, trainjob


@pytest.fixture
def where(on):
    return ["--with", on] if on == "kubernetes" else []


def ddp_job(project, folder):
    project.env["PATH"] = f"{Path(TOOL).parent}:{project.env['PATH']}"
    role = {"template": ddp.pod(folder, "pytorch")}
    policy = {"backoffLimit": 2, "cleanPodPolicy": "Running"}
    return training("PyTorchJob", {"Master": role, "Worker": role}, restart="OnFailure", runPolicy=policy)


@pytest.mark.framework
def test_ddp_gets_over_a_failed_rank_as_a_gang(project, where, request, tmp_path):
    if where:
        request.getfixturevalue("torch_image")
        request.getfixturevalue("own_cluster")
    done = project.tool("run", save(project, ddp.as_gang(ddp_job(project, tmp_path))), *where)
    assert re.findall(r"restart (\d) of all pods", done.stderr) == ["1"] and done.results == [ddp.WEIGHTS] * 2


@pytest.mark.framework
def test_without_the_annotation_the_same_fault_uses_up_the_limit(project, tmp_path):
    done = project.tool("run", save(project, ddp_job(project, tmp_path)), code=1)
    assert "backoffLimit (2) is used up" in done.stderr and not done.results


def test_a_trainjob_restarts_as_a_gang_until_its_limit_and_the_last_failure_is_blamed(project, where):
    code = """
        result(env["PET_NODE_RANK"])
        time.sleep(2 if env["PET_NODE_RANK"] == "1" else 600)
        sys.exit(7)
    """
    job = ddp.as_gang(trainjob(trainer={"numNodes": 2}))
    job["metadata"]["annotations"]["gangflow/max-restarts"] = "1"
    file = save(project, job, runtime(step("node", template(container(code, "node")))))
    done = project.tool("run", file, *where, code=7)
    assert done.results.count("1") == 2 and "maxRestarts (1) is used up" in done.stderr
    assert set(project.tool("logs", "job", "--task", "job-node-0-1").results) == {"1"}


def test_pods_that_a_restart_has_deleted_are_not_blamed_for_the_next_failure(project):
    code = "time.sleep(0.5 if env['PROCESS_ID'] == '1' else 600); sys.exit(7)"
    job = ddp.as_gang(training("JAXJob", {"Worker": 2}, code, runPolicy={"backoffLimit": 2}))
    project.tool("run", save(project, job), code=7)
    assert project.why()["cause"]["pod"] == "job-worker-1"
