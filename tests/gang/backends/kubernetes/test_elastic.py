"""Scripts of an elastic size, on the cluster."""

import json

import pytest

from gangflow.gang.backends.kubernetes.render_pod import GANG_LABEL
from support.project import TOOL

from ....deploy import driving
from .steered import REPORT, Steered

space = driving.space
GROWS = r"The gang has {} nodes now, and runs on {}\. It grows at the script's next checkpoint"
# Each step doubles a sharded vector and adds its number, so a part that is lost or out of place shows in the end.
RESHARDING = f"""
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
{REPORT}

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
folder = os.environ["GANGFLOW_CHECKPOINT_DIR"]
state = {{"weights": distribute_tensor(torch.arange(7.0), mesh, [Shard(0)]), "step": 0}}
whole = [name for name in os.listdir(folder) if os.path.exists(f"{{folder}}/{{name}}/.metadata")]
if whole:
    dcp.load(state, checkpoint_id=f"{{folder}}/{{max(whole)}}")
report(state["step"])
for step in steps_after(state["step"]):
    state = {{"weights": state["weights"] * 2 + step, "step": step}}
    dcp.save(state, checkpoint_id=f"{{folder}}/step-{{step}}")
result(state["weights"].full_tensor().tolist())
dist.barrier()
os._exit(0)  # or Gloo's threads can abort the exit
"""


def test_a_detached_script_follows_its_quota(project, space):
    space.kubectl("apply", "-f", "-", stdin=project.tool("driver-role").stdout)
    gang = Steered(project, space)
    space.set_quota(1 + 2)
    name = gang.launch("--detach", "--nodes", "2:4").wait().stdout.strip()
    run = gang.launcher = project.command(TOOL, "attach", name)
    first = gang.attempt(0)
    assert len(first.pods) == 2
    run.wait_for("room for 2 of 4 pods, which will do; exceeded quota")

    space.set_quota(1 + 3)
    run.wait_for(GROWS.format(3, 2))
    assert gang.attempts == 1
    gang.save()
    grown = gang.attempt(1)
    assert (grown.pods[:2], len(grown.pods), grown.step) == (first.pods, 3, 1)

    space.set_quota(1 + 2)
    gang.save()
    gang.delete(grown.pods[0])
    assert gang.attempt(2) == ([grown.pods[2], grown.pods[1]], 2)
    gang.end()
    assert "Attempt 1 ends after a checkpoint, as the gang grows to 3 nodes." in run.wait().stderr
    assert "Attempt 1 failed" not in run.stderr
    assert [fault["kind"] for fault in project.why()["goodput"]["faults"]] == ["resized", "pod_deleted"]


@pytest.mark.whole_cluster
def test_a_script_follows_a_cordon_and_waits_below_its_minimum(project, own_cluster):
    apart = {"topologyKey": "kubernetes.io/hostname"}
    apart["labelSelector"] = {"matchExpressions": [{"key": GANG_LABEL, "operator": "Exists"}]}
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}
    gang = Steered(project, own_cluster, affinity=affinity)

    def cordon(is_cordoned):
        headers = {"Content-Type": "application/merge-patch+json"}
        patch = json.dumps({"spec": {"unschedulable": is_cordoned}})
        own_cluster.ask("PATCH", "/api/v1/nodes/node2", content=patch, headers=headers)

    own_cluster.later("uncordon", "node2")
    cordon(True)
    run = gang.launch("--nodes", "2:3")
    run.wait_for("Waiting: 1 of 2 pods running; .*unschedulable")
    cordon(False)
    on_nodes = gang.attempt(0).pods
    run.wait_for("Attempt 1 runs on 2 of up to 3 nodes")
    gang.save()

    (drained,) = [pod["metadata"]["name"] for pod in own_cluster.get("pods") if pod["spec"].get("nodeName") == "node2"]
    waits = run.stderr.count("1 of 2 pods running")
    cordon(True)
    gang.delete(drained)
    run.wait_for("1 of 2 pods running", count=waits + 1)
    assert gang.attempts == 1
    cordon(False)
    again = gang.attempt(1)
    assert set(again.pods) & set(on_nodes) == set(on_nodes) - {drained} and again.step == 1
    gang.end()
    run.wait()


@pytest.mark.framework
@pytest.mark.timeout(600)  # a standby loads slowly on a busy machine
def test_a_distributed_checkpoint_is_resharded_as_the_gang_grows_and_shrinks(project, own_cluster, torch_image):
    project.env["GANGFLOW_KUBERNETES_MEMORY"] = "2048"
    gang = Steered(project, own_cluster)
    project.script(RESHARDING)
    own_cluster.set_quota(1)
    run = gang.launch("--nodes", "1:2")
    (first,) = gang.attempt(0).pods
    own_cluster.set_quota(2)
    run.wait_for(GROWS.format(2, 1), timeout=300)
    gang.save()
    grown = gang.attempt(1)
    assert (len(grown.pods), grown.step) == (2, 1)
    own_cluster.set_quota(1)
    gang.save()
    gang.delete(first)
    assert gang.attempt(2) == (grown.pods[1:], 2)
    gang.save()
    gang.end()
    assert run.wait().result == [((weight * 2 + 1) * 2 + 2) * 2 + 3 for weight in range(7)]
    assert gang.causes() == ["resized", "pod_deleted", None]
