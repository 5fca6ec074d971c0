import socket
import sys

import pytest
import yaml


def printed(project, *options):
    return list(yaml.safe_load_all(project.tool("operator", "manifests", *options).stdout))


def test_an_operator_for_one_namespace_and_kind_has_no_rights_beyond_them(project):
    objects = printed(project, "--image=example.com/ours:1", "--namespace=team", "--kinds=tfjobs.mpba.fbk.eu")
    (crd,), (deployment,) = ([it for it in objects if it["kind"][:7] == kind] for kind in ("CustomR", "Deploym"))
    assert crd["metadata"]["name"] == "tfjobs.mpba.fbk.eu"
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    assert container["image"] == "example.com/ours:1"
    assert container["args"][-2:] == ["--namespace=team", "--kinds=tfjobs.mpba.fbk.eu"]
    bindings = [(it["kind"], it["metadata"]["namespace"]) for it in objects if "roleRef" in it]
    assert bindings == [("RoleBinding", "team")] * 2
    granted = {name for it in objects if it["kind"] == "Role" for rule in it["rules"] for name in rule["resources"]}
    children = {"pods", "pods/log", "services", "podgroups"}
    assert granted == {"tfjobs", "tfjobs/status", "tfjobs/finalizers", *children, "events", "leases"}


def test_the_command_of_installed_deployments_stays(project):
    (deployment,) = [it for it in printed(project, "--image=example.com/ours:1") if it["kind"] == "Deployment"]
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    assert container["command"] == ["python3", "-m", "gangflow.cli.operator"]
    assert container["args"] == ["run", "--listen=:8080"]
    arguments = "run", "--listen=:8080", "--namespace=team", "--kinds=jobsets.jobset.x-k8s.io"
    done = project.command(sys.executable, "-m", "gangflow.cli.operator", *arguments).wait(1)
    assert "There is no kubeconfig" in done.stderr


@pytest.mark.parametrize(("options", "user"), [((), None), (("--run-as-user=1234",), 1234)])
def test_the_operator_never_runs_as_root_and_its_uid_is_open_unless_one_is_given(project, options, user):
    (deployment,) = [it for it in printed(project, "--image=ours:1", *options) if it["kind"] == "Deployment"]
    pod = deployment["spec"]["template"]["spec"]
    security = pod["securityContext"] | pod["containers"][0]["securityContext"]
    assert security["runAsNonRoot"] and security.get("runAsUser") == user
    assert not security.keys() & {"runAsGroup", "fsGroup"}


def test_trainjobs_come_with_runtimes_and_nobody_may_list_configmaps(project):
    objects = printed(project, "--image=ours:1", "--kinds=TrainJob")
    runtimes = [it for it in objects if it["kind"] == "ClusterTrainingRuntime"]
    assert [it["metadata"]["name"] for it in runtimes] == [f"{it}-distributed" for it in ("torch", "jax", "xgboost")]
    assert printed(project, "--runtimes-only") == runtimes
    rules = [rule for it in objects for rule in it.get("rules", ())]
    assert {verb for rule in rules if "configmaps" in rule["resources"] for verb in rule["verbs"]} == {"get", "create"}
    assert not any("pods" in rule["resources"] or "jobs" in rule["resources"] for rule in rules)
    assert "trainer.kubeflow.org" not in str(printed(project, "--image=ours:1", "--kinds=JobSet"))


def test_crds_only(project):
    assert [it["kind"] for it in printed(project, "--crds-only")] == ["CustomResourceDefinition"] * 11


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("run --kinds JobSet,PyTorch", "there is no kind 'PyTorch'. Did you mean 'PyTorchJob'?"),
        ("manifests --namespace My_Team", "--namespace: it is 'My_Team', but must be lower-case"),
        ("manifests --image=", "must be an image's name"),
        ("manifests --run-as-user 0", "0 is not in the range"),
        ("run --listen 8080", "must be like 127.0.0.1:8080"),
        ("run", "There is no kubeconfig"),
    ],
)
def test_a_mistake_is_named(project, arguments, said):
    done = project.tool("operator", *arguments.split(), code=None)
    assert done.code and said in done.stderr and "--local" not in done.stderr


def test_a_port_that_is_taken_and_a_server_that_is_absent_are_named(project):
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as taken:
        closed.bind(("127.0.0.1", 0))
        config = {
            "clusters": [{"name": "a", "cluster": {"server": f"https://127.0.0.1:{closed.getsockname()[1]}"}}],
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": ""}}],
            "current-context": "a",
        }
        project.write("../home/.kube/config", yaml.safe_dump(config))
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert f"{address} cannot be used" in project.tool("operator", "run", "--listen", address, code=1).stderr
        assert "cannot be reached" in project.tool("operator", "run", code=1).stderr
