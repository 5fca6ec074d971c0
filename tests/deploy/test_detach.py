"""`run --detach`, `attach` and `deploy`, on the cluster and with S3."""

import http.server
import json
import os
import signal
import threading
import time

import yaml

from gangflow.store import catalog
from support import flows
from support.project import TOOL, processes_with
from support.repositories import commit

from ..cli.terminal.screen import terminal  # noqa: F401
from ..gang.debugger.pdb_screen import ask, leave, typing  # noqa: F401
from ..gang.envs import conftest as packages
from .driving import GATEWAY, WAITING, everything_but_secrets, store_of, webhook, with_class

index = packages.index
HOOKS = """
def hook(run):
    result(["hook", run.successful, "METAFLOW_KUBERNETES_POD_NAME" in os.environ])
"""


def grant(space):
    space.kubectl("apply", "-f", "-", stdin=space.project.tool("driver-role").stdout)


def states(project):
    return [row["state"] for row in json.loads(project.tool("ps", "--all", "--json").stdout)]


def drivers(space):
    return [name for name in space.running() if name.startswith("gf-driver")]


def test_a_detached_run_outlives_its_driver_and_is_followed_from_elsewhere(project, space, tmp_path):
    grant(space)
    source = flows.gang(WAITING, size=2, then="result([it.pair for it in inputs])", top=HOOKS)
    project.flow(with_class(source, "exit_hook(on_success=[hook])"))
    run = project.run("run", "--detach", "--run-id-file", "id").stdout.strip()
    assert run == f"F/{(project.folder / 'id').read_text()}" and not project.processes()
    (project.folder / "flow.py").unlink()  # what follows needs only the config
    attached = project.command(TOOL, "attach", run)
    following = project.command(TOOL, "logs", "-f", run)
    attached.wait_for(r"\[train rank \d\] waiting 0", count=2)
    assert states(project) == ["running"] and "still running" in project.tool("why", run).stdout
    accounts = {
        (pod["metadata"]["name"] in drivers(space), pod["spec"]["serviceAccountName"]) for pod in space.all("Pod")
    }
    assert accounts == {(True, "gangflow-driver"), (False, "default")}
    as_step = f"--as=system:serviceaccount:{space.name}:default"
    assert "pods/exec" not in space.kubectl("auth", "can-i", "--list", as_step)

    (first,) = drivers(space)
    ranks = [name for name in space.running() if name.startswith("gf-train")]
    space.kubectl("delete", "pod", first)
    attached.wait_for("goes on where its launcher was lost")
    assert drivers(space) != [first] and set(ranks) <= set(space.running())
    store_of(space).put("signals/go", b"")
    expected = [[[0, 0], [1, 0]], ["hook", True, True]]  # in the first attempt, so the gang was adopted
    assert attached.wait().results == following.wait().results == expected
    assert f"Run {run} succeeded" in attached.stderr and "[join] Done." in attached.stderr
    space.until(lambda: [job["status"].get("succeeded") for job in space.all("Job")] == [1])


def test_a_script_whose_driver_is_killed_keeps_its_secret_its_output_and_its_failure(project, space):
    grant(space)
    project.script("""
        os.makedirs("out", exist_ok=True)
        open(f"out/{os.environ['RANK']}.txt", "w").write(str(len(os.environ["KEY"] + os.environ["OTHER"])))
        print("written")
        time.sleep(5 if os.environ["RANK"] == "1" else 0)
        sys.exit(7 * int(os.environ["RANK"]))
    """)
    options = ["--detach", "--nodes", "2", "--secret", "KEY", "--env", "OTHER=also-hidden", "--output", "out"]
    run = project.tool("run", *options, "train.py", env={"KEY": "k3y-value"}).stdout.strip()
    attached = project.command(TOOL, "attach", run, "--output", "back")
    attached.wait_for("written")
    for pid in processes_with(f"GANGFLOW_JOB_NAME=gf-driver-{run.partition('/')[2]}"):  # the nodes are this machine
        os.kill(pid, signal.SIGKILL)
    attached.wait(7)
    assert project.why()["attempts"] == 1  # a new driver is no reason for a new attempt
    assert "First to fail: rank 1 of 2" in attached.stderr and project.why()["cause"]["exit_code"] == 7
    assert [(project.folder / f"back/{rank}.txt").read_text() for rank in (0, 1)] == ["20", "20"]
    job = space.until(lambda: next((job for job in space.all("Job") if job["status"].get("failed") == 2), None))
    assert space.reaches(job, "Failed")["status"]["failed"] == 2  # the one that was killed, and no third
    everything = everything_but_secrets(space)
    assert b"k3y-value" not in everything and b"also-hidden" not in everything


def test_a_drivers_debug_log_is_in_its_pods_log_with_no_secret(project, space):
    grant(space)
    project.script("result(len(os.environ['PLAIN']))")
    started = project.tool("run", "--debug", "--detach", "--secret", "PLAIN", "train.py", env={"PLAIN": "k3y-value"})
    run = started.stdout.strip()
    assert project.tool("attach", run).result == 9
    job = f"job/gf-driver-{run.partition('/')[2]}"
    space.until(lambda: f"debug: Recording the end of run {run}" in space.kubectl("logs", job))
    assert "k3y-value" not in space.kubectl("logs", job) + started.text


def test_a_scripts_credentials_stay_out_of_the_store_and_its_files_arrive(project, space):
    grant(space)
    project.script("import helper; result([len(sys.argv[2]), open('data/a').read()])", "src/train.py")
    for name in ("lib/helper.py", "data/a"):
        project.write(name, "1")
    project.write(".gitignore", "data")
    commit(project.folder)
    command = "--detach", "--include", "data", "src/train.py", "--token", "hf_t0p-secret"
    run = project.tool("run", *command, env={"PYTHONPATH": "lib"}).stdout.strip()
    assert project.tool("attach", run).result == [13, "1"]
    assert b"hf_t0p-secret" not in everything_but_secrets(space)
    shown = project.tool("show", run).stdout
    assert all(text in shown for text in ("src/train.py --token '***'", "with --detach", "included files", "sha256:"))


def test_a_driver_resolves_a_scripts_requirements_with_this_machines_indexes(project, space, index, tmp_path):
    grant(space)
    with http.server.ThreadingHTTPServer((GATEWAY, 0), index.RequestHandlerClass) as reachable:
        reachable.requests = []
        threading.Thread(target=reachable.serve_forever, daemon=True).start()
        url = f"http://{packages.LOGIN}@{GATEWAY}:{reachable.server_port}/"
        project.write("../pip.conf", f"[global]\nindex-url = {url}\n")
        project.write("uv.toml", 'resolution = "lowest-direct"\n')
        project.write("requirements.txt", "alpha>0\n")
        project.script("import alpha\nresult(alpha.version)")
        run = project.launch("--detach", "--requirements", "requirements.txt", "train.py").wait().stdout.strip()
        assert project.tool("attach", run).result == "1.0"
        reachable.shutdown()
    assert b"s3cret" not in everything_but_secrets(space)


def test_a_driver_names_what_was_left_out(project, space):
    grant(space)
    project.script("open('data/a')")
    project.write("data/a", "1")
    project.write(".gitignore", "data")
    run = project.tool("run", "--detach", "train.py").stdout.strip()
    assert "Send it with --include data." in project.tool("attach", run, code=1).stderr


def test_stop_ends_a_detached_run_and_deleting_the_job_removes_its_gang(project, space):
    grant(space)
    project.flow(flows.single("print('begun'); time.sleep(0 if os.path.exists('here') else 200)", then="result(1)"))
    stopped, deleted = (project.run("run", "--detach").stdout.strip() for _ in range(2))
    space.until(lambda: len(space.running()) == 4)
    assert "still driven by the Job" in project.run("resume", code=1).stderr
    project.tool("stop", stopped)
    space.until(lambda: states(project) == ["running", "stopped"])
    space.kubectl("delete", "job", f"gf-driver-{deleted.partition('/')[2]}")
    space.until(lambda: not space.running())
    assert states(project)[0] not in ("running", "waiting")
    project.write("here", "")
    assert project.run("resume", "--origin-run-id", stopped).result == 1


def test_what_a_driver_lacks_is_said_at_once(project, space):
    project.flow(flows.single("pass"))
    no_store = {"METAFLOW_DEFAULT_DATASTORE": "local", "GANGFLOW_DRIVER_IMAGE": ""}
    said = project.run("run", "--detach", env=no_store, code=1).stderr
    assert "Use a bucket" in said and "GANGFLOW_DRIVER_IMAGE" in said
    space.become("--clusterrole=edit")
    said = project.run("run", "--detach", code=1).stderr
    assert "no service account 'gangflow-driver'" in said and "gangflow driver-role" in said
    said = project.run("run", "--detach", env={"GANGFLOW_DRIVER_SERVICE_ACCOUNT": "default"}, code=1).stderr
    assert "'default'" in said and "create jobs" in said and "gangflow driver-role" in said
    assert (
        "no service account 'x'"
        in project.run("run", "--detach", "--with", "kubernetes:service_account=x", code=1).text
    )
    assert not space.all("Job")
    grant(space)
    bare = {"GANGFLOW_DRIVER_IMAGE": project.env["GANGFLOW_KUBERNETES_CONTAINER_IMAGE"]}
    assert "No module named 'gangflow'" in project.run("run", "--detach", env=bare, code=1).stderr
    assert states(project) == ["failed"] and not space.all("Job")


def test_a_driver_that_lacks_limits_is_told_of_qos(project, space):
    grant(space)
    space.kubectl("create", "quota", "limits", "--hard=limits.cpu=9")
    space.until(lambda: space.get("resourcequotas")[0].get("status", {}).get("used"))
    project.script("print(1)")
    said = project.tool("run", "--detach", "train.py", code=1).stderr
    assert "must specify limits.cpu" in said and 'qos="guaranteed" in --with kubernetes' in said


def test_a_driver_is_small_and_outside_the_queue_but_has_the_other_options(project):
    project.flow(flows.gang("pass"))
    project.env |= {"GANGFLOW_DRIVER_IMAGE": "driver:1", "GANGFLOW_KUBERNETES_STORE_CLAIM": "runs"}
    project.env |= {"GANGFLOW_KUBERNETES_LABELS": "kueue.x-k8s.io/queue-name=other,team=a"}
    options = 'kubernetes:queue=gpus,gpu=2,cpu=8,node_selector=pool=fast,tolerations=[{"key":"a"}],secrets=keys'
    driver, task, *_ = yaml.safe_load_all(project.run("run", "--detach", "--dry-run", "--with", options).stdout)
    assert task["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "gpus" and task["spec"]["suspend"]
    assert "kueue" not in json.dumps(driver) and "suspend" not in driver["spec"] and "gpu" not in json.dumps(driver)
    pod, theirs = (job["spec"]["template"]["spec"] for job in (driver, task))
    assert all(pod[key] == theirs[key] for key in ("nodeSelector", "tolerations"))
    for container in (*pod["initContainers"], *pod["containers"]):
        assert (container["image"], container["resources"]["requests"]["cpu"]) == ("driver:1", "100m")
        assert container["envFrom"][0] == {"secretRef": {"name": "keys"}}


def test_an_overlays_account_and_sidecar_are_the_steps_alone(project):
    account = {"serviceAccountName": "steps", "automountServiceAccountToken": False}
    overlay = {"spec": {**account, "containers": [{"name": "side", "image": "s"}]}}
    project.flow(flows.single("pass"))
    project.env |= {"GANGFLOW_DRIVER_IMAGE": "driver:1", "GANGFLOW_KUBERNETES_STORE_CLAIM": "runs"}
    options = f"kubernetes:pod_overlay={json.dumps(overlay)}"
    driver, task, *_ = yaml.safe_load_all(project.run("run", "--detach", "--dry-run", "--with", options).stdout)
    pod, theirs = (job["spec"]["template"]["spec"] for job in (driver, task))
    assert theirs.items() >= account.items() and (len(theirs["containers"]), len(pod["containers"])) == (2, 1)
    assert pod["serviceAccountName"] == "gangflow-driver" and "automountServiceAccountToken" not in pod


def test_deploy_makes_a_cronjob_whose_jobs_are_runs(project, space):
    grant(space)
    then = "assert self.seen == self.NOW\nresult([self.word, current.namespace, current.branch_name, self.NOW])"
    source = flows.single("self.word = self.given\nself.seen = self.NOW", then=then)
    source = source.replace("(FlowSpec):", "(FlowSpec):\n    NOW = time.time()")
    source = source.replace("(FlowSpec):", "(FlowSpec):\n    given = Parameter('given', default='$(HOME) {{x}}')")
    schedule = "schedule(cron='0 3 1 1 *', timezone='Europe/Oslo', concurrency_policy='Forbid')"
    project.flow(with_class(source, schedule, "project(name='shop')"))
    with webhook() as (url, texts):
        options = ["--branch", "new", "--tag", "nightly", "--notify-on-success", "--notify-slack-webhook-url", url]
        project.tool("deploy", "flow.py", *options)
        project.tool("deploy", "flow.py", *options)  # which replaces it
        (cron,) = space.get("cronjobs")
        name = cron["metadata"]["name"]
        token = cron["metadata"]["annotations"]["gangflow/production-token"]
        assert name == "shop.test.new.f"
        assert [cron["spec"][key] for key in ("schedule", "timeZone", "concurrencyPolicy")] == [
            "0 3 1 1 *", "Europe/Oslo", "Forbid",
        ]  # fmt: skip
        assert cron["spec"]["jobTemplate"]["spec"]["activeDeadlineSeconds"] == 1860  # for a driver that cannot start
        deployed = time.time()
        space.kubectl("create", "job", "--from", f"cronjob/{name}", f"{name}-1")  # as its controller would in January
        records, about = space.until(lambda: next(catalog.newest_first(store_of(space)), None))
        *shown, constant = project.tool("attach", "F").result
        assert shown == ["$(HOME) {{x}}", f"production:{token}", "test.new"]
        assert constant > deployed
        assert not [job for job in space.all("Job") if "activeDeadlineSeconds" in job["spec"]]
        assert texts == [f"Run {records} succeeded."] and about["tags"] == ["nightly"]
        assert (about["launch"]["mode"], about["launch"]["options"]["branch"]) == ("deployed", "new")
        resumed = project.tool("resume", records)
        assert "[end] Reused" in resumed.stderr
        assert next(catalog.newest_first(store_of(space)))[1]["project"] == about["project"]
    assert b"hook-s3cr3t" not in everything_but_secrets(space)

    other = {"GANGFLOW_USER": "other"}
    assert "belongs to tester" in project.tool("deploy", "flow.py", "--branch=new", env=other, code=1).stderr
    space.until(lambda: not space.get("cronjobs")[0].get("status", {}).get("active"))
    project.tool("deploy", "flow.py", "--branch=new", "--delete", "--authorize", token, env=other)
    assert not space.get("cronjobs") and not store_of(space).keys("deployments")


def test_deploy_refuses_what_cannot_start_by_itself(project):
    project.env |= {"GANGFLOW_DRIVER_IMAGE": "driver:1", "GANGFLOW_KUBERNETES_STORE_CLAIM": "runs"}
    source = flows.single("pass")
    required = source.replace("(FlowSpec):", "(FlowSpec):\n    size = Parameter('size', required=True)")
    for text, message in (
        (source, "has no @schedule"),
        (with_class(required, "schedule"), "give --size"),
        (with_class(source, "schedule", "trigger_on_finish(flow='Other')"), "argo-workflows create"),
    ):
        project.flow(text)
        assert message in project.tool("deploy", "flow.py", code=1).stderr
    project.script("print(1)")
    assert "defines no flow" in project.tool("deploy", "train.py", code=1).stderr


def test_a_claim_serves_as_the_store_and_resume_detaches_too(project, space):
    grant(space)
    space.add_claim("runs", project.folder)
    project.folder.chmod(0o777)  # the driver runs as its image's user, and the steps as root
    project.env |= {"METAFLOW_DEFAULT_DATASTORE": "local", "GANGFLOW_KUBERNETES_STORE_CLAIM": "runs"}
    project.flow(flows.single("self.x = 5", then="assert current.origin_run_id; result(self.x)"))
    project.run("run", code=1)
    attached = project.tool("attach", project.run("resume", "--detach").stdout.strip())
    assert attached.result == 5 and "[start] Reused" in attached.stderr


def test_a_driver_that_nobody_waits_for_is_refused_the_store_and_fails_the_run_with_one_pod(project, space):
    grant(space)
    project.flow(flows.single("pass", top="import gangflow.deploy.job; gangflow.deploy.job._START_SECONDS = 0"))
    space.kubectl("patch", "secret", "s3", "-p", '{"stringData": {"AWS_SECRET_ACCESS_KEY": "wrong"}}')
    project.run("run", "--detach")
    (job,) = space.all("Job")
    assert space.reaches(job, "Failed")["status"]["failed"] == 1
    assert states(project) == ["failed"]
    assert "ended with code 3: The store" in project.why()["cause"]["message"]


def test_a_detached_run_says_how_to_attach_to_its_debugger(project, space, typing):  # noqa: F811
    grant(space)
    project.script("rows = 41\nraise KeyError(rows)")
    run = project.tool("run", "--detach", "--pdb", "train.py").stdout.strip()
    attached = project.command(TOOL, "attach", run)
    attached.wait_for(r"after KeyError: 41\. Attach within 10 min: gangflow debug train/")
    screen = typing(TOOL, "debug", run)
    ask(screen, "p rows + 1", "^42")
    leave(screen)
    assert "Cause: KeyError: 41" in attached.wait(1).text
    screen.wait()
