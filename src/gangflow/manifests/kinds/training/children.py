"""The pod and the headless Service of each replica, and their clean-up once the job has ended."""

from collections.abc import Sequence

from gangflow.kube import pod_groups
from gangflow.kube.decision import Decision
from gangflow.kube.objects import Object, dig, has_ended, mark, name_of, new_child
from gangflow.manifests import restart
from gangflow.manifests.kinds.training.model import Replica, Training


def pod(job: Training, replica: Replica) -> Object:
    role = job.roles[replica.role]
    made = new_child(job.object, "Pod", job.pod_name(replica), role.template)
    mark(made, job.pod_labels(replica))
    made["spec"]["restartPolicy"] = "Never" if role.restart_policy == "ExitCode" else role.restart_policy
    if restart.is_gang(job.object):
        made["spec"]["restartPolicy"] = "Never"
        mark(made, {restart.ATTEMPT: str(dig(job.object, "status", "replacedPods") or 0)})
    variables = job.kind.environment(job, replica)
    main = job.main_container(made)
    assert main
    main["ports"] = main.get("ports", []) + [
        port for port in job.service_ports(replica.role) if not _has_port(main.get("ports", []), port)
    ]
    wired = made["spec"]["containers"] if job.kind.wires_sidecars else [main]
    if variables:
        for container in wired:
            added = [{"name": name, "value": str(value)} for name, value in variables.items()]
            container["env"] = container.get("env", []) + added
    return made


def service(job: Training, replica: Replica) -> Object:
    ports: list[Object] = []
    for port in reversed(job.service_ports(replica.role)):  # ours is last, and wins a number that is there twice
        if not _has_port(ports, port):
            ports.insert(0, port)
    spec = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,  # ranks have to find each other before any is ready
        "selector": job.service_selector(replica),
        "ports": [_service_port(port, number) for number, port in enumerate(ports)],
    }
    template = {"metadata": {"labels": job.service_labels(replica)}, "spec": spec}
    return new_child(job.object, "Service", job.host(replica), template)


def _has_port(ports: list[Object], port: Object) -> bool:
    return any(_identity(each) == _identity(port) for each in ports)


def _identity(port: Object) -> tuple[int, str]:
    return port["containerPort"], port.get("protocol", "TCP")


def _service_port(port: Object, position: int) -> Object:
    """Return a container's port as a Service's. It always gets a name, which a Service with several needs."""
    number, protocol = _identity(port)
    return {"name": port.get("name") or f"port-{position}", "port": number, "protocol": protocol}


def clean_up(job: Training, owned: Sequence[Object], ending: Object, decision: Decision) -> None:
    """Delete the PodGroup and what `cleanPodPolicy` asks for, and the job itself after its time to live."""
    policy = job.spec["runPolicy"]
    decision.remove(*(item for item in owned if item["kind"] == pod_groups.KIND))  # it holds a share of its queue
    owned = [item for item in owned if item["kind"] != pod_groups.KIND]
    if policy["cleanPodPolicy"] != "None":
        ended = {name_of(item) for item in owned if item["kind"] == "Pod" and has_ended(item)}
        spared = ended if policy["cleanPodPolicy"] == "Running" else set()
        spared |= {job.host(replica) for replica in job.replicas() if job.pod_name(replica) in spared}
        decision.remove(*(item for item in owned if name_of(item) not in spared))
    since = decision.status.get("completionTime") or ending["lastTransitionTime"]
    if not policy.get("suspend") and decision.has_passed(since, policy.get("ttlSecondsAfterFinished")):
        decision.remove(job.object)
