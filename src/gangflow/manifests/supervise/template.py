"""Divides a role's pod template in two: the pod that an agent runs in, and what each attempt fills in anew.

The pod keeps all that is the same for every rank and attempt, so the kubelet resolves it as it would for the operator.
The command, and each variable that depends on a rank or on a peer's address, go to `gang/replicas.py`.
"""

import copy
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from gangflow.core.gang import ReplicaSpec
from gangflow.gang import replicas
from gangflow.kube.objects import MANAGED_BY, Object, dig, labels_of
from gangflow.manifests.schema import Problem, join
from gangflow.manifests.supervise.job import NO_DEADLINE, Job, JobRole, reference

MAIN = "main"  # the name of an agent's container
_OURS = "/gangflow"
_WORD = re.compile(r"(?:(?<=//)|(?<![\w./-]))[a-z][a-z0-9.-]*[a-z0-9](?![\w-])")
_MARK = re.compile(r"metadata\.(?:labels|annotations)\['(.*)'\]")
_OF_CONTROLLERS = ("training.kubeflow.org/", "jobset.sigs.k8s.io/")
_OF_GANGS = ("app.kubernetes.io/name", "app.kubernetes.io/part-of", MANAGED_BY)  # labels that a gang sets itself
_PROBES = ("livenessProbe", "readinessProbe", "startupProbe")
_APPARMOR = "container.apparmor.security.beta.kubernetes.io/"
_DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"


class Hosts:
    """The host names that a job's kind promises. No Service stands behind them in a gang."""

    def __init__(self, job: Job) -> None:
        self._ranks = {host: rank for rank, host in enumerate(job.hosts)}
        namespace = job.metadata.get("namespace")
        short = rf"|\.{re.escape(namespace)}" if namespace else ""
        self._suffix = re.compile(rf"(?:\.{namespace or '[a-z0-9-]+'}\.svc(?:\.cluster\.local)?{short})$")
        stems = {re.sub(r"\d+(\.[^.]*)?$", "", host) for host in job.hosts}
        self._built = re.compile(rf"(?<![\w./-])(?:{'|'.join(map(re.escape, stems))})[${{%]")

    def with_references(self, text: str) -> str:
        """Return the text with a reference to an address in place of each of the names."""

        def replace(found: re.Match[str]) -> str:
            rank = self._ranks.get(found[0], self._ranks.get(self._suffix.sub("", found[0])))
            return found[0] if rank is None else reference(f"{replicas.HOST}{rank}")

        return _WORD.sub(replace, text)

    def is_built_in(self, text: str) -> bool:
        """Return whether the text puts one of the names together, as `job-worker-$i` does."""
        return bool(self._built.search(text.replace("//", " ")))


class Template:
    """One role's template, divided. `problems` has what a gang cannot honour."""

    def __init__(self, role: JobRole, hosts: Hosts, own: Collection[str]) -> None:
        """`own` names the variables of --env and --secret."""
        self._role = role
        self._hosts = hosts
        self._own = own
        self.problems: list[Problem] = []
        self.notices: list[str] = []
        self.pod: Object = copy.deepcopy(role.template)
        spec = self.pod["spec"]
        number = [each["name"] for each in spec["containers"]].index(role.main)
        self.main: Object = spec["containers"][number]
        self._path = f"{role.path}.spec.containers[{number}]"
        self._has_sources = bool(self.main.get("envFrom"))
        self._late: list[list[str]] = []
        self._declared: set[str] = set()
        self._coming = {each["name"] for each in (*self.main.get("env", ()), *role.variables)}
        self._refuse_fields()
        self._divide_variables()
        self._command = self._take_command()
        self._add_selected_labels()
        self._refuse_what_varies()
        self._rename_main()
        self.main["ports"] = role.ports
        spec.pop("restartPolicy", None)

    def replica_spec(self) -> ReplicaSpec:
        texts = " ".join([*self._command, *(text for _, text in self._late)])
        return {
            "replicas": self._role.replicas,
            "command": self._command,
            "variables": self._late,
            "peers": sorted(set(map(int, re.findall(rf"{replicas.HOST}(\d+)", texts)))),
            "deciding": self._role.deciding,
            "is_server": self._role.is_server,
            "finishing": self._role.finishing,
            "restart_policy": self._role.restart_policy,
        }

    def _refuse(self, path: str, message: str) -> None:
        self.problems.append(Problem(path, message))

    def _refuse_fields(self) -> None:
        spec = self.pod["spec"]
        path = f"{self._role.path}.spec"
        if not self.main.get("command"):
            message = "it is missing, and the image's entry point cannot be known from here. Write it out."
            self._refuse(f"{self._path}.command", message)
        for name in _PROBES:
            if self.main.get(name):
                message = "the container outlives each attempt of its command. Remove this, and see --stall-timeout."
                self._refuse(f"{self._path}.{name}", message)
        for name in ("hostname", "subdomain", "setHostnameAsFQDN"):
            if spec.get(name):
                self._refuse(f"{path}.{name}", "a gang's pods find their leader by names of their own. Remove this.")
        if spec.get("activeDeadlineSeconds"):  # the pod would be replaced, as a lost one is
            self._refuse(f"{path}.activeDeadlineSeconds", NO_DEADLINE)
        if dig(self.pod, "metadata", "finalizers"):
            message = "the gang could not remove its pods. Remove this."
            self._refuse(f"{self._role.path}.metadata.finalizers", message)
        for part in ("containers", "initContainers"):
            for number, each in enumerate(spec.get(part, ())):
                if each["name"] == MAIN and each is not self.main:
                    self._refuse(f"{path}.{part}[{number}].name", f"the agent's container is '{MAIN}'. Rename this.")
        for number, volume in enumerate(spec.get("volumes", ())):
            if volume["name"].startswith("gangflow-"):
                self._refuse(f"{path}.volumes[{number}].name", "names that begin with gangflow- are taken. Rename it.")
        folders = {"workingDir": self.main.get("workingDir", "")}
        for number, mount in enumerate(self.main.get("volumeMounts", ())):
            folders[f"volumeMounts[{number}].mountPath"] = mount["mountPath"]
        for name, folder in folders.items():
            if f"{folder}/".startswith(f"{_OURS}/"):
                self._refuse(f"{self._path}.{name}", f"{_OURS} is the agent's. Choose another folder.")

    def _divide_variables(self) -> None:
        kept = []
        for variable in (*self.main.get("env", ()), *self._role.variables):
            name = variable["name"]
            text = None if name in self._own else self._late_text(variable)
            if text is not None:
                self._late.append([name, text])
            elif name not in self._own:
                self._late = [pair for pair in self._late if pair[0] != name]
                kept.append(variable)
            self._declared.add(name)
        self.main["env"] = kept

    def _late_text(self, variable: Object) -> str | None:
        """Return a variable's value with references, if it cannot be left to the kubelet."""
        mark = _MARK.fullmatch(dig(variable, "valueFrom", "fieldRef", "fieldPath") or "")
        if mark and mark[1] in self._role.marks:
            return self._hosts.with_references(self._role.marks[mark[1]])
        if variable.get("valueFrom"):
            return None
        text = self._for_attempts(variable.get("value", ""), f"{self._path}.env, {variable['name']}")
        late = {name for name, _ in self._late} | set(self._own)
        names = (found[1] or "" for found in replicas.REFERENCE.finditer(text))
        return text if any(name in late or name.startswith("GANGFLOW_") for name in names) else None

    def _take_command(self) -> list[str]:
        words = {part: self.main.pop(part, ()) for part in ("command", "args")}
        return [self._for_attempts(word, f"{self._path}.{part}") for part in words for word in words[part]]

    def _for_attempts(self, text: str, path: str) -> str:
        """Return a text with references for host names, and with those escaped that the kubelet would not expand."""

        def escape(found: re.Match[str]) -> str:
            name = found[1]
            if name is None or name in self._declared or name in self._own or name.startswith("GANGFLOW_"):
                return found[0]
            may_be_given = self._has_sources and name not in self._coming and re.fullmatch(r"[\w.-]+", name)
            return found[0] if may_be_given else found[0].replace("$", "$$")

        if self._hosts.is_built_in(text):
            message = "it puts a replica's host name together, and those names do not resolve in a gang."
            self._refuse(path, f"{message} Write the name out, or use the kind's variables.")
        return self._hosts.with_references(replicas.REFERENCE.sub(escape, text))

    def _add_selected_labels(self) -> None:
        """Give the pod those of the controller's labels that its rules for placement name, where they can be true."""
        spec = self.pod["spec"]
        rules = json.dumps([spec.get("affinity"), spec.get("topologySpreadConstraints")])
        for key in (key for key in _OF_GANGS if key in labels_of(self.pod)):
            self.notices.append(f"The label {key} gets gangflow's value, and not the template's.")
            if json.dumps(key) in rules:
                message = "a gang sets this label itself, so the pod's rules for placement would miss. Use another."
                self._refuse(join(f"{self._role.path}.metadata.labels", key), message)
        self._labels = {
            key: value
            for key, value in self._role.marks.items()
            if json.dumps(key) in rules and key.startswith(_OF_CONTROLLERS[0]) and "$" not in value
        }
        if self._labels:
            metadata = self.pod.setdefault("metadata", {})
            metadata["labels"] = metadata.get("labels", {}) | self._labels

    def _refuse_what_varies(self) -> None:
        """Refuse what is left in the pod, and needs a rank, a peer's name or a label that only the controller gives."""
        given = {each["name"] for each in self._role.variables} - {"PYTHONUNBUFFERED"}
        late = {name for name, _ in self._late}
        varying = [key for key, value in self._role.marks.items() if "$" in value]
        for path, text in _texts(self.pod["spec"], f"{self._role.path}.spec"):
            marks = re.findall(r"[\w./-]+", text)
            lacking = [it for it in marks if it.startswith(_OF_CONTROLLERS) or it in varying]
            is_main = path.startswith(f"{self._path}.")
            names = set(re.findall(r"\w+", text)) & (late if is_main else given) if "$" in text else set()
            if set(lacking) - self._labels.keys():
                self._refuse(path, f"a gang's pods have no such {lacking[0]}. Use it only in the main container's env.")
            elif self._hosts.with_references(text) != text or self._hosts.is_built_in(text):
                message = "a replica's host name resolves only in the main container's command and env."
                self._refuse(path, f"{message} Remove this: a gang's commands start once all of its pods are up.")
            elif names and not path.startswith(f"{self._path}.env["):
                self._refuse(path, f"{min(names)} is known only to the main command, once its pod has a rank.")
        sidecars = [each["name"] for each in self.pod["spec"]["containers"] if each is not self.main]
        if sidecars and given:
            self.notices.append(f"Only {self._role.main} gets the kind's variables, and not {', '.join(sidecars)}.")

    def _rename_main(self) -> None:
        self.main["name"] = MAIN
        for part in _objects(self.pod["spec"]):
            if part.get("containerName") == self._role.main:
                part["containerName"] = MAIN
        annotations = dig(self.pod, "metadata", "annotations") or {}
        if _APPARMOR + self._role.main in annotations:
            annotations[_APPARMOR + MAIN] = annotations.pop(_APPARMOR + self._role.main)
        if annotations.get(_DEFAULT_CONTAINER) == self._role.main:
            annotations[_DEFAULT_CONTAINER] = MAIN


def _texts(value: Any, path: str) -> Iterator[tuple[str, str]]:
    """Yield each text and each key below a value, with its path."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, list):
        for number, item in enumerate(value):
            yield from _texts(item, f"{path}[{number}]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield join(path, key), key
            yield from _texts(item, join(path, key))


def _objects(value: Any) -> Iterator[Object]:
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _objects(item)
