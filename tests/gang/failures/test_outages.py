"""A run outlasts trouble with the API server, its streams, the bucket and its nodes, and no line is lost or doubled."""

import contextlib
import json
import random
import re
import subprocess
import time

import pytest

from support import flows
from support.project import eventually
from support.proxy import Proxy, reply

COUNTING = """
    self.lines = 0
    while not os.path.exists("/tmp/enough"):
        print("line", self.lines)
        self.lines += 1
        time.sleep(0.02)
    self.model = os.urandom(100_000)
"""


def start_counting(project):
    project.flow(flows.gang(COUNTING, "kubernetes", size=2, then="result([i.lines for i in inputs])"))
    run = project.start("run")
    run.wait_for("rank 1] line 5\n")
    return run


def enough(cluster, rank):
    cluster.kubectl("exec", cluster.pod(rank), "--", "touch", "/tmp/enough", check=False)  # the pod may end under it


def finish_counting(project, cluster, run, ranks=(0, 1)):
    for rank in ranks:
        enough(cluster, rank)
    counts = run.wait().result
    assert "Restarting" not in run.stderr
    for shown in (run.stdout, project.tool("logs", run.run_id).stdout):
        for rank, count in enumerate(counts):
            assert re.findall(rf"rank {rank}\] line (\d+)", shown) == [str(number) for number in range(count)]


def lines_flow(run):
    before = len(run.stdout)
    eventually(lambda: len(run.stdout) > before + 500)


def test_an_api_server_outage_of_a_minute(project, own_cluster, api):
    run = start_counting(project)
    api.is_down = True
    api.cut()
    time.sleep(60)
    assert "no channel to the gang's leader" in run.stderr
    api.is_down = False
    lines_flow(run)
    finish_counting(project, own_cluster, run)


def test_throttling_errors_lost_replies_expired_watches_and_broken_streams(project, own_cluster, api):
    chance, lost = random.Random(1), set()
    expired = json.dumps({"type": "ERROR", "object": {"code": 410, "reason": "Expired"}}).encode() + b"\n"
    watches = []

    def on_request(line):
        kind = re.match(r"POST \S+/(jobs|secrets|services|configmaps)\?", line)
        if kind and "dryRun" not in line and kind[1] not in lost:
            lost.add(kind[1])
            return Proxy.LOSE_REPLY
        if "watch=1" in line:
            watches.append(line)
            return reply(200, expired) if len(watches) % 4 == 1 else None
        if api.requests[-2:-1] != [line] and chance.random() < 0.3:
            return reply(chance.choice([429, 500, 503]))

    api.on_request = on_request
    run = start_counting(project)
    for _ in range(4):
        eventually(lambda: api.cut("/exec"))  # lines that were under way can show before the stream is back
        api.cut("watch=1")
        lines_flow(run)
    assert lost == {"jobs", "secrets", "services", "configmaps"}
    assert len(own_cluster.get("jobs")) == 1
    finish_counting(project, own_cluster, run)


def test_a_login_that_expires_is_waited_for_and_its_renewal_picked_up(project, cluster):
    config = cluster.become("--clusterrole=edit")
    run = start_counting(project)
    cluster.kubectl("delete", "serviceaccount", "user")  # which voids its token, once the server's cache has expired
    token = config["users"][0]["user"]["token"]
    eventually(lambda: not cluster.kubectl("auth", "whoami", f"--token={token}", check=False))
    for rank in range(2):
        enough(cluster, rank)
    run.wait_for("refuses the kubeconfig's credentials")
    cluster.kubectl("delete", "rolebinding", "user")
    cluster.become("--clusterrole=edit")
    run.wait()
    eventually(lambda: not cluster.running_pods())


def test_a_gang_begins_before_its_pods_statuses_say_that_they_run(project, own_cluster, api):
    api.stall_at = b'"running":{'
    run = start_counting(project)
    api.stall_at = None
    assert api.cut("pods?watch") == 1
    finish_counting(project, own_cluster, run)


def test_waiting_costs_the_api_server_nothing(project, own_cluster, api):
    run = start_counting(project)
    lines_flow(run)
    before = len(api.requests)
    run.wait_for("rank 1] line 250\n")
    assert api.requests[before:] == []
    assert sum("watch=1" in line for line in api.requests) == 4
    finish_counting(project, own_cluster, run)


def test_a_short_s3_outage(project, own_cluster):
    own_cluster.use_s3()
    with contextlib.closing(Proxy(project.env["METAFLOW_S3_ENDPOINT_URL"], host="10.244.0.1")) as s3:
        project.env["METAFLOW_S3_ENDPOINT_URL"] = s3.url
        run = start_counting(project)
        eventually(lambda: any("/logs/" in line for line in s3.requests))
        s3.is_down = True
        s3.cut()
        enough(own_cluster, 1)  # it saves during the outage
        time.sleep(10)
        s3.is_down = False
        finish_counting(project, own_cluster, run, ranks=[0])


@contextlib.contextmanager
def unplugged(cluster, node):
    """The test cluster names each node's cable after the node."""
    subprocess.run(["ip", "link", "set", node, "down"], check=True)
    try:
        yield
    finally:
        subprocess.run(["ip", "link", "set", node, "up"], check=True)
        cluster.kubectl("uncordon", node)
        cluster.kubectl("wait", "--for=condition=Ready", "--timeout=120s", f"node/{node}")
        eventually(lambda: not any(found["spec"].get("taints") for found in cluster.get("nodes")))


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.whole_cluster
def test_a_lost_node_is_noticed_by_heartbeat_and_its_rank_moves(project, own_cluster, rank):
    spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "DoNotSchedule"}
    spread |= {
        "nodeTaintsPolicy": "Honor",
        "labelSelector": {"matchLabels": {"app.kubernetes.io/managed-by": "gangflow"}},
    }
    overlay = {"spec": {"topologySpreadConstraints": [spread]}}
    body = "self.node = os.environ['GANGFLOW_NODE_NAME']\nprint('up')\ntime.sleep(600 * (attempt == 0))"
    project.flow(
        flows.gang(body, f"kubernetes(pod_overlay={overlay})", size=2, then="result([i.node for i in inputs])")
    )
    run = project.start("run", env={"GANGFLOW_HEARTBEAT_TIMEOUT": "5"})
    run.wait_for(r"\] up", count=2)
    nodes = [member["kubernetes-node-name"] for member in project.records().open_attempts()["train"]["members"]]
    own_cluster.kubectl("cordon", nodes[rank])  # Kubernetes itself would keep placing pods there for 50 s
    with unplugged(own_cluster, nodes[rank]):
        run.wait_for(f"Attempt 1 failed: rank {rank}, node lost")
        own_cluster.kubectl(
            "wait", "--for=condition=Ready", "--timeout=0", f"node/{nodes[rank]}"
        )  # not known to it yet
        assert run.wait().result == [nodes[1 - rank]] * 2
