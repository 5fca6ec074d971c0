"""What a pod's status says of its node."""

import pytest

from gangflow.core.causes import AGENT_DONE
from gangflow.gang.backends.kubernetes.source import FIRST_PART
from gangflow.kube import pod_status


@pytest.mark.parametrize(
    ("ready", "containers_ready", "is_silent"),
    [("False", "True", True), ("False", "False", False), ("True", "True", False)],
    ids=["marked by the node controller", "last seen starting", "healthy"],
)
def test_only_the_node_controllers_mark_says_that_a_node_is_silent(ready, containers_ready, is_silent):
    conditions = [{"type": "Ready", "status": ready}, {"type": "ContainersReady", "status": containers_ready}]
    assert pod_status.is_node_silent({"status": {"conditions": conditions}}) is is_silent


def end_of(arguments, limits=None, **terminated):
    main = {"name": "main", "args": arguments, "resources": {"limits": limits}}
    status = {"containerStatuses": [{"name": "main", "state": {"terminated": terminated}}]}
    pod = {"metadata": {}, "spec": {"containers": [main]}, "status": status}
    return pod_status.end_of(pod, (), deleted=False, suspended=False)


def test_exit_code_0_is_an_entrypoints_fault_only_if_it_was_to_start_an_agent_and_none_has_said_so():
    assert end_of(["python3", FIRST_PART], exitCode=0)["kind"] == "no_python"
    assert end_of(["python3", FIRST_PART], exitCode=0, message=AGENT_DONE)["kind"] != "no_python"
    assert end_of(["train.py"], exitCode=0)["kind"] != "no_python"


def test_a_killed_container_points_to_memory_even_if_its_runtime_has_missed_the_reason():
    assert "raise memory=" in end_of([], exitCode=137, reason="Error")["advice"]


@pytest.mark.parametrize(
    ("limit", "said"),
    [("300M", "is 300 MB"), ("1Gi", "is 1074 MB"), ("300e6", "is 300 MB"), (None, "so the machine ran out")],
)
def test_a_memory_limit_is_given_as_an_agent_gives_it(limit, said):
    assert end_of([], {"memory": limit}, exitCode=137, reason="OOMKilled")["message"].endswith(said)
