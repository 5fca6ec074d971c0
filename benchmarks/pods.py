"""Runs on the cluster, whose nodes' clocks must agree with this one."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

from bench import needs
from table import Unavailable, row

from support import cluster as clusters
from support.project import TOOL, eventually
from tests.manifests.operator import rig

RANKS = 4
IN_PODS = "--with", "kubernetes"
RELAYED_MIB = 256


def gang(bench, *options, **how):
    bench.cluster.settle()
    return bench.gangflow("restarting", "--size", RANKS, *options, env={"IN_PODS": "1"} | how.pop("env", {}), **how)


def last_of(ran, name, count=RANKS):
    assert len(ran.figures(name)) == count, ran.text[-5000:]
    return max(ran.figures(name))


def since_fault(ran, name, count=RANKS):
    return last_of(ran, name, count) - last_of(ran, "FAULT", 1)


@row(1.5, "bare Job")
def gang_start(bench):
    return lambda: last_of(gang(bench), "ATTEMPT 0") - min(bench.cluster.submitted.values()), bench.cluster.bare_job


@row(1, "bare Job")
def restart(bench):
    return lambda: since_fault(gang(bench, "--fault"), "ATTEMPT 1"), bench.cluster.bare_job


@row(1, "bare Job")
def restart_torch(bench):
    needs("torch")
    how = {"top": "import torch\n", "env": {"GANGFLOW_KUBERNETES_CONTAINER_IMAGE": clusters.TORCH_IMAGE}}
    return lambda: since_fault(gang(bench, "--fault", **how), "ATTEMPT 1"), bench.cluster.bare_job


@row(1)
def stop_others(bench):
    return [lambda: since_fault(gang(bench, "--fault"), "SIGTERM", RANKS - 1)]


def first_step(run, attempt, steps=10):
    """When the attempt made its first step, once it has made so many."""
    return float(run.wait_for(rf"ATTEMPT {attempt} STEP ([\d.]+)\n", count=steps)[0])


@contextlib.contextmanager
def training(bench, *options):
    """A DDP script on two pods, and the seconds of its cold start."""
    script = bench.project.write("ddp.py", (Path(__file__).with_name("scripts") / "ddp.py").read_text())
    bench.cluster.settle()
    pods = f"kubernetes:image={clusters.TORCH_IMAGE},memory=1024"
    run = bench.project.launch("--with", pods, "--nodes", 2, *options, script.name)
    yield run, first_step(run, 0) - min(bench.cluster.submitted.values())
    run.signal(signal.SIGINT)
    run.wait(None)


def worst_deletion(bench, run, steps):
    """The worst of three pods, each deleted after so many steps, until the script's next step."""
    namespace = bench.cluster.namespace
    seconds = []
    for attempt, rank in enumerate([1, 0, 1]):
        first_step(run, attempt, steps)
        pod = run.wait_for(rf"RANK {rank} IS IN (\S+)\n", count=attempt + 1)[-1]
        fault = time.time()
        namespace.ask("DELETE", f"/api/v1/namespaces/{namespace.name}/pods/{pod}")
        seconds.append(first_step(run, attempt + 1) - fault)
    return max(seconds)


@row(1.25, "cold start", is_long=True)
def replace_pod(bench):
    needs("torch")
    cold_starts = []

    def worst():
        with training(bench) as (run, cold_start):
            cold_starts.append(cold_start)
            return worst_deletion(bench, run, steps=10)

    return worst, cold_starts.pop


@row(1 / 3, "cold start", is_long=True)
def replace_pod_with_spare(bench):
    """The cold start is another run's, since a spare's own start would lengthen it."""
    needs("torch")

    def worst():
        with training(bench, "--spares", 1) as (run, _):
            return worst_deletion(bench, run, steps=300)

    def cold_start():
        with training(bench) as (_, seconds):
            return seconds

    return worst, cold_start


def until_told(bench, words, **settings):
    """From submitting a gang that cannot start until the launcher has printed why."""
    bench.cluster.settle()
    env = {"IN_PODS": "1"} | {f"GANGFLOW_KUBERNETES_{name}": value for name, value in settings.items()}
    run = bench.project.start("run", file=bench.write("restarting"), env=env)
    run.wait_for(words)
    seconds = time.time() - min(bench.cluster.submitted.values())
    run.signal(signal.SIGINT)
    run.wait(None)
    return seconds


@row(5)
def why_waiting(bench):
    return [lambda: until_told(bench, "Waiting: .*insufficient cpu", CPU="999")]


@row(30)
def missing_secret(bench):
    return [lambda: until_told(bench, 'Cause: .*"absent" not found', SECRETS="absent")]


@row(30)
def missing_image(bench):
    return [lambda: until_told(bench, "Cause: .*cannot be pulled", CONTAINER_IMAGE="local.test/absent:1")]


def beside_metaflow(bench, flow, *options):
    """Both use the test cluster's bucket, and an image that has what Metaflow needs."""
    namespace = bench.cluster.namespace
    if not clusters.IS_OURS:
        raise Unavailable("it needs the test cluster's bucket and images")
    namespace.use_s3()
    more = {"METAFLOW_SKIP_INSTALL_DEPENDENCIES": "1", "AWS_EC2_METADATA_DISABLED": "true"}
    namespace.create("v1", "Secret", "offline", stringData=more)
    bench.project.env |= {name.replace("GANGFLOW", "METAFLOW"): value for name, value in clusters.SMALL.items()}
    bench.project.env |= {"METAFLOW_KUBERNETES_NAMESPACE": namespace.name, "METAFLOW_KUBERNETES_SECRETS": "s3,offline"}
    return bench.both(flow, "--with", "kubernetes:image=local.test/clients:1", *options)


@row(1 / 12, "Metaflow", is_long=True)
def pods_linear(bench):
    return beside_metaflow(bench, "linear")


@row(1 / 40, "Metaflow", is_long=True)
def pods_foreach(bench):
    return beside_metaflow(bench, "foreach", "--width", 20, "--max-workers", 4)


@row(1, "Metaflow", is_long=True)
def pods_gang(bench):
    """As a JobSet on both sides. Metaflow's needs a controller, so ours serves both."""
    sides, namespace, project = beside_metaflow(bench, "gang"), bench.cluster.namespace, bench.project
    bench.stack.enter_context(rig.crds(namespace))
    project.command(TOOL, "operator", "run", "-n", namespace.name, "--listen=127.0.0.1:18080").wait_for("Leading")
    project.env["GANGFLOW_KUBERNETES_JOBSET"] = "true"
    return sides


@row(1 / 2, "cold run")
def warm_pods(bench):
    def edited():
        bench.gangflow("linear", *IN_PODS, "--keep-warm", "1m")
        ran = bench.gangflow("linear", *IN_PODS, "--keep-warm", "1m", top=f"# {time.time()}\n")
        bench.project.tool("stop", "Linear")
        return ran.seconds

    def cold():
        bench.cluster.settle()
        return bench.gangflow("linear", *IN_PODS).seconds

    bench.cluster.settle()
    return edited, cold


@row(1 / 0.8, "kubectl exec")
def relay(bench):
    """The time to get the same bytes into a pod."""
    needs("numpy")
    cluster = bench.cluster

    def ours():
        cluster.settle()
        return last_of(bench.gangflow("relayed", "--mib", RELAYED_MIB), "SECONDS", 1)

    def piped():
        cluster.settle()
        job, data = cluster.create_job(1, "import time; time.sleep(600)"), os.urandom(RELAYED_MIB << 20)
        pod = eventually(lambda: [pod for pod in cluster.namespace.get("pods") if pod["status"]["phase"] == "Running"])
        sink = "import sys\nwhile sys.stdin.buffer.read(1 << 20): pass"
        command = ["kubectl", "-n", cluster.namespace.name, "exec", "-i", pod[0]["metadata"]["name"]]
        began = time.perf_counter()
        subprocess.run(
            [*command, "--", "python3", "-c", sink], env=os.environ | cluster.variables, input=data, check=True
        )
        seconds = time.perf_counter() - began
        cluster.namespace.kubectl("delete", "job", job, "--cascade=foreground")
        return seconds

    return ours, piped
