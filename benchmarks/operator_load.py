"""Times the operator on suspended JobSets of 5 Jobs, beside making their Jobs and Services directly.

Both sides make the same objects, with the same client and the same number of workers. A side's time runs from its first
request until a watch has shown every Job. It installs the JobSet CRD on the cluster that GANGFLOW_TEST_CLUSTER names,
and needs Linux. With --trainjobs the operator gets TrainJobs of 5 Jobs and 6 pending pods, and has no baseline.
"""

import argparse
import asyncio
import contextlib
import functools
import os
import re
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import httpx2
from lightkube import KubeConfig
from lightkube.config import client_adapter

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from gangflow.core.aio import all_of
from gangflow.kube import actions
from gangflow.kube.api import JOBS, Api
from gangflow.kube.config import connect
from gangflow.kube.decision import Decision
from gangflow.manifests.kinds.jobset.kind import JobSet
from gangflow.manifests.operator.main import WORKERS
from support import cluster as clusters
from support.manifests import entry, jobset, template
from support.project import TOOL
from tests.manifests.operator import rig, trainjobs

JOBS_EACH = 5
POD = template({"name": "main", "image": clusters.IMAGE, "command": ["true"]})
METADATA_ONLY = {"Accept": "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"}


def jobsets(space, count):
    for number in range(count):
        job = jobset(entry("a", pod=POD, replicas=JOBS_EACH), suspend=True)
        yield job | {"metadata": {"name": f"js{number}", "namespace": space.name}}


def trainings(space, count):
    pod = template(POD["spec"]["containers"][0] | {"name": "node"})
    pod["spec"]["schedulingGates"] = [{"name": "gangflow/benchmark"}]  # no cluster of ours could run them all
    space.apply(trainjobs.runtime(trainjobs.step("node", pod), entry("a", pod=pod, replicas=JOBS_EACH - 1)))
    for number in range(count):
        job = trainjobs.trainjob(trainer={"numNodes": 2})
        yield job | {"metadata": {"name": f"tj{number}", "namespace": space.name}}


async def until_all_jobs_exist(space, works, act):
    os.environ["KUBECONFIG"] = space.project.env["KUBECONFIG"]
    api, left = Api(connect(None), space.name, print), iter(works)
    api.outlast_outages()
    config = KubeConfig.from_file(os.environ["KUBECONFIG"]).get()
    plain = client_adapter.AsyncClient(config, client_adapter.ConnectionParams(timeout=600))

    async def submit():
        for work in left:
            await act(api, work)

    async def watch():
        added, since = 0, (await api.list(JOBS, limit="1"))["metadata"]["resourceVersion"]
        while True:
            params = {"watch": "1", "resourceVersion": since}
            path = JOBS.path(space.name)
            async with plain.stream("GET", path, params=params, headers=METADATA_ONLY) as response:
                async for line in response.aiter_lines():
                    since = re.search(r'"resourceVersion":"(\d+)"', line)[1]
                    if (added := added + line.startswith('{"type":"ADDED"')) == len(works) * JOBS_EACH:
                        return time.perf_counter()

    async with api.client, plain:
        watching = asyncio.create_task(watch())
        await asyncio.sleep(0.5)
        began = time.perf_counter()
        await all_of(submit() for _ in range(WORKERS))
        return await watching - began


def direct(space, count, _):
    async def make(api, children):
        assert not await actions.carry_out(api, Decision(0, {}, create=children))

    owners = [space.ask("POST", space.path("JobSet", "", JobSet.api_version), json=it) for it in jobsets(space, count)]
    children = [JobSet().children(JobSet().defaulted(job)) for job in owners]
    seconds = asyncio.run(until_all_jobs_exist(space, children, make))
    return {"direct, s": seconds}


def operated(space, count, idle, jobs=jobsets):
    def metric(name):
        page = httpx2.get("http://127.0.0.1:18080/metrics", trust_env=False, timeout=60).text
        return sum(map(float, re.findall(rf"^{name}\S* (\S+)", page, re.MULTILINE)))

    def is_settled():
        done = metric("gangflow_operator_pass_seconds_count")
        time.sleep(3)
        return metric("gangflow_operator_pass_seconds_count") == done

    operator = space.project.command(TOOL, "operator", "run", "-n", space.name, "--listen=127.0.0.1:18080")
    operator.wait_for("Leading")
    time.sleep(1)
    cpu = metric("process_cpu_seconds_total")
    found = {"operator, s": asyncio.run(until_all_jobs_exist(space, list(jobs(space, count)), actions.create))}
    space.until(is_settled, patience=900)
    writes, settled = metric("gangflow_operator_writes_total"), metric("process_cpu_seconds_total")
    found |= {"operator's CPU, s": settled - cpu, "writes for each job": writes / count}
    found["peak memory, MiB"] = int(re.search(r"VmHWM:\s*(\d+)", status_of(operator))[1]) / 1024
    if idle:
        passes = metric("gangflow_operator_pass_seconds_count")
        time.sleep(idle)
        found["idle passes"] = metric("gangflow_operator_pass_seconds_count") - passes
        found["idle, % of a core"] = (metric("process_cpu_seconds_total") - settled) / idle * 100
        found["idle writes"] = metric("gangflow_operator_writes_total") - writes
    found["pods"] = len(space.all("Pod"))
    operator.signal(signal.SIGTERM)
    operator.wait()
    return found


def status_of(command):
    return Path(f"/proc/{command.process.pid}/status").read_text()


def measure(side, options, variables, idle):
    """The next side starts only when Kubernetes has finished with this one's objects."""
    with tempfile.TemporaryDirectory() as folder, rig.new_space(folder, variables) as space:
        found = side(space, options.trainjobs or options.jobsets, idle)
        print("; ".join(f"{name}: {value:.2f}" for name, value in found.items()), file=sys.stderr)
        for kind in (
            ("TrainJob", "", trainjobs.API_VERSION),
            ("JobSet",),
            ("Job",),
            ("Pod",),
            ("Service",),
            ("Event",),
        ):
            while space.ask("GET", space.path(*kind), params={"limit": 1})["items"]:
                space.http.delete(space.path(*kind), params={"limit": 500, "propagationPolicy": "Background"})
    space.until(lambda: not space.kubectl("get", "--ignore-not-found", "namespace", space.name), patience=900)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobsets", type=int, default=200, help="(default: 200)")
    parser.add_argument("--trainjobs", type=int, help="this many, in place of the JobSets")
    parser.add_argument("-n", "--repetitions", type=int, default=3, help="of each side (default: 3)")
    parser.add_argument("--idle", type=float, default=65, help="seconds to watch it at rest, once (default: 65)")
    parser.add_argument("--no-baseline", action="store_true")
    options = parser.parse_args()
    if not clusters.KIND or min(options.jobsets, options.repetitions) < 1 or (options.trainjobs or 0) < 0:
        parser.error("set GANGFLOW_TEST_CLUSTER, and give 1 or more jobs and repetitions")
    sides = (operated,) if options.no_baseline else (direct, operated)
    if options.trainjobs:
        sides = (functools.partial(operated, jobs=trainings),)
    results = {}
    with contextlib.ExitStack() as stack:
        stack.enter_context(clusters.turn(alone=True))
        variables = stack.enter_context(clusters.entered())
        home = stack.enter_context(rig.new_space(stack.enter_context(tempfile.TemporaryDirectory()), variables))
        stack.enter_context(rig.crds(home))
        print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}. Median (least-most).", flush=True)
        for number in range(options.repetitions):
            for side in sides:
                for name, value in measure(side, options, variables, options.idle * (number == 0)).items():
                    results.setdefault(name, []).append(value)
    if direct in sides:
        results["ratio"] = [a / b for a, b in zip(results["operator, s"], results["direct, s"], strict=True)]
    for name, values in results.items():
        print(f"{name:26}{statistics.median(values):.2f} ({min(values):.2f}-{max(values):.2f})")


if __name__ == "__main__":
    main()
