"""Gangs with spares, on the cluster."""

import signal

from gangflow.gang.backends.kubernetes.replacement import pod_for
from gangflow.kube.api import PODS
from gangflow.kube.objects import name_of
from support import flows

from .steered import REPORT, Steered

ONE_NODE = {"kubernetes.io/hostname": "node1"}  # so that the oldest pod leads, whatever node the last leader was on


def test_a_spare_takes_the_place_of_the_leader_and_of_a_member_and_is_replaced(project, own_cluster):
    own_cluster.become("--clusterrole=edit")
    gang = Steered(project, own_cluster, nodeSelector=ONE_NODE)
    run = gang.launch("--nodes", 2, "--nproc-per-node", 2, "--spares", 1)

    def spare_of(attempt):
        (spare,) = set(gang.pods(3).values()) - set(attempt.pods)
        return spare

    def lose(pod, attempt, number):
        spare = spare_of(attempt)
        gang.save()
        gang.delete(pod)
        expected = [spare if each == pod else each for each in attempt.pods]
        assert gang.attempt(number) == (expected, number), run.text
        return gang.attempt(number)

    def look_from_outside(attempt):
        assert "Stack of rank" in project.tool("stacks", "train").stdout
        said = project.tool("exec", "train", "--", "sh", "-c", "echo $RANK $METAFLOW_KUBERNETES_POD_NAME").stdout
        assert said.split() == ["0", attempt.pods[0]]

    first = gang.attempt(0)
    gang.delete(spare_of(first))
    leader = gang.leader(0)
    (survivor,) = set(first.pods) - {leader}
    if leader != first.pods[0]:
        look_from_outside(first)
    second = lose(leader, first, 1)
    assert gang.leader(1) == survivor
    if leader == first.pods[0]:
        look_from_outside(second)
    lose(*(set(second.pods) - {survivor}), second, 2)
    gang.end()
    assert "A spare on node1 takes the place of rank" in run.wait().stderr
    assert gang.causes() == ["pod_deleted", "pod_deleted", None]


def test_a_step_on_one_node_goes_on_in_its_spare_from_its_checkpoint(project, own_cluster):
    gang = Steered(project, own_cluster)
    body = """
    first = current.checkpoint.info.metadata["step"] if current.checkpoint.load() else 0
    report(first)
    for number in steps_after(first):
        current.checkpoint.save(metadata={"step": number})
    """
    source = flows.gang(body, "kubernetes(keep_warm='10m')", size=1, top=REPORT, then="result(len(inputs))")
    project.flow(source.replace("@parallel", "@parallel(spares=1)"))
    gang.launcher = project.start("run")
    (first,) = gang.attempt(0).pods
    (spare,) = set(gang.pods(2).values()) - {first}
    gang.save()
    gang.delete(first)
    assert gang.attempt(1) == ([spare], 1)
    gang.end()
    assert gang.launcher.wait().result == 1 and "stay warm" not in gang.launcher.stderr


def test_with_no_launcher_pods_find_any_leader_and_a_resume_adopts_them(project, own_cluster):
    own_cluster.use_s3()
    gang = Steered(project, own_cluster)
    options = "--nodes", 2, "--spares", 1

    def replace(place, pod):
        """As the Job would, after its back-off."""
        gang.delete(pod)
        own_cluster.ask("POST", PODS.path(own_cluster.name), json=pod_for(own_cluster.get("jobs")[0], place))
        gang.until(lambda: pod not in map(name_of, own_cluster.running_pods()))

    def lose_launcher():
        gang.launcher.signal(signal.SIGKILL)
        gang.launcher.process.wait()

    gang.launch(*options)
    gang.attempt(0)
    if gang.leader(0) == gang.pods(3)[0]:
        gang.delete(gang.leader(0))
        gang.attempt(1)
    number = gang.attempts - 1
    leader = gang.leader(number)
    gang.save()
    others = {place: pod for place, pod in gang.pods(3).items() if pod != leader}
    assert 0 in others
    lose_launcher()

    for place in sorted(others, key=lambda place: others[place] in gang.attempt(number).pods):  # the spare first
        replace(place, others[place])
    found = gang.attempt(number + 1)
    assert leader in found.pods and found.step == 1 and gang.leader(number + 1) == leader
    assert "Stack of rank" in project.tool("stacks", "train").stdout

    gang.launch("--resume", "train", *options).wait_for(f"Started 2 ranks .* attempt {number + 2}")
    assert gang.attempts == number + 2 and len(gang.causes()) == number + 1
    lose_launcher()

    survivors = set(gang.pods(3).values()) - {leader}
    gang.delete(leader)
    assert set(gang.attempt(number + 2).pods) == survivors
    gang.end()
    gang.until(lambda: gang.causes()[-1] is None)
