"""Describes a manifest's job as a script's gang. Each pod template becomes the overlay of a role's pods."""

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gangflow.core import pod as pod_options
from gangflow.core import values
from gangflow.core.gang import WORKER, Gang, Layout, RendezvousSpec, Role, StoreAddress
from gangflow.core.pod import Pod
from gangflow.core.records import ResourceRequest, Run
from gangflow.core.script import Script
from gangflow.core.settings import Settings
from gangflow.exception import GangflowError
from gangflow.gang.frameworks import jax
from gangflow.kube.objects import PRIORITY_LABEL, QUEUE_LABEL, Object, annotations_of, dig, labels_of
from gangflow.manifests.kinds.training.kind import TrainingKind
from gangflow.manifests.run.choice import Manifest
from gangflow.manifests.schema import Problem
from gangflow.manifests.supervise import training, trainjob
from gangflow.manifests.supervise.job import Job, reference
from gangflow.manifests.supervise.template import MAIN, Hosts, Template
from gangflow.runner import debug_log, plan
from gangflow.runner.code import editables
from gangflow.runner.script import resume
from gangflow.runner.script.folders import ScriptFolders
from gangflow.runner.script.plan import ScriptPlan
from gangflow.store.cloud_variables import OF_STORE, OF_TEMPLATE

if TYPE_CHECKING:
    from gangflow.runner.code.code_package import Request

CODE_VARIABLE = "GANGFLOW_CODE_DIR"
LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"  # a copy of the manifest, with its values
# The pod options of which a pod template says nothing.
_OPTIONS = (
    "context", "namespace", "executable", "secrets", "store_claim", "queue", "workload_priority_class", "topology",
    "same_topology", "start_timeout", "hostname_resolution_timeout",
)  # fmt: skip
_NAME_LENGTH = 60
_SHARED_VOLUMES = ("persistentVolumeClaim", "nfs")


class SupervisedPlan(ScriptPlan):
    """The gang of a manifest. `paths` are the files that it was read from."""

    def __init__(
        self, script: Script, settings: Settings, manifest: Manifest, retries: int | None, paths: list[str]
    ) -> None:
        self._manifest = manifest
        self._job = job = _job_of(manifest)
        _refuse_options(script)
        hosts = Hosts(job)
        self._templates = [Template(role, hosts, {*script.env, *script.secrets}) for role in job.roles]
        manifest.refuse([*job.problems, *(problem for each in self._templates for problem in each.problems)])
        for each in self._templates:
            debug_log.hide_credentials({it["name"]: it.get("value", "") for it in each.main["env"]})
        self._obeys_never = retries is None and job.retries > 0
        size = len(job.hosts)
        self._is_one_role = bool(script.spares) and len(job.roles) > 1
        if self._is_one_role:
            self._refuse_unlike_pods()
        name = (dig(manifest.written, "metadata", "generateName") or job.metadata["name"]).rstrip("-.")
        planned = script._replace(
            name=script.name or name[:_NAME_LENGTH],
            nodes=f"{job.least}:{size}" if job.least < size else None,
            retries=job.retries if retries is None else retries,
        )
        super().__init__(planned, settings)
        self.own_exclusions = list(map(os.path.abspath, paths))
        self.exclude += self.own_exclusions  # their values are not to be stored
        self.notices += dict.fromkeys(text for each in self._templates for text in each.notices)
        if manifest.runtime:
            self.notices.append(f"{manifest.title} uses {manifest.runtime}.")
        if retries is None and job.retries:
            times = "once" if job.retries == 1 else f"up to {job.retries} times"
            self.notices.append(f"After a failure all replicas restart, {times}. --retries changes that.")

    def request(self) -> "Request":
        """The image holds the code, so only what --include names is sent."""
        return super().request()._replace(only_included=True)

    def editables(self) -> editables.Editables:
        return self._projects

    def gang(self, run: Run, store: StoreAddress, layout: Layout | None = None) -> Gang:
        gang = super().gang(run, store, layout)
        program = gang.assignment["program"]
        program["keeps_folder"] = True
        if layout:
            folder = os.path.normpath(os.path.join(layout["root"], layout["folder"]))
            program["environment"] = {CODE_VARIABLE: folder, **program["environment"]}
            program["layout"] = {**layout, "left_out": None}  # a file that the job misses is not one from here
        return gang

    def resource_requests(self) -> list[ResourceRequest]:
        asked = super().resource_requests()
        for request, template in zip(asked, self._templates, strict=False):
            amounts = _requests(template.main)
            request["cpu"] = values.quantity(amounts["cpu"]).amount if "cpu" in amounts else None
            request["memory"] = values.quantity(amounts["memory"]).amount if "memory" in amounts else None
        return asked

    def _program(self) -> tuple[list[str], bool, Path | None]:
        """Return the first replica's command, which a standby prepares for. Each rank's own is in the `JobSpec`."""
        return self._templates[0].replica_spec()["command"], False, None

    def _command_in_pods(self, layout: Layout | None) -> list[str]:
        return self._command

    def _asked(self) -> dict[str, tuple[int, dict[str, Any]]]:
        if self._is_one_role:
            return {WORKER: (len(self._job.hosts), {})}
        return {role.name: (role.replicas, {}) for role in self._job.roles}

    def _rendezvous(self, roles: dict[str, int]) -> RendezvousSpec:
        specs = [each.replica_spec() for each in self._templates]
        return {
            "name": self._manifest.kind.name.lower(),
            "source": None,
            "roles": roles,
            "awaited": list(roles),
            "port": None,
            "job": {
                "roles": specs,
                "defaults": jax.DEFAULTS if self._job.is_jax else {},
                "obeys_never": self._obeys_never,
            },
        }

    def _role(self, name: str, nodes: int, own: dict[str, Any]) -> Role:
        number = 0 if self._is_one_role else [role.name for role in self._job.roles].index(name)
        template = self._templates[number]
        given = self._options["kubernetes"]
        stated = {key: value for key, value in self._stated(template).items() if value is not None}
        pod = plan.pod_of(self._manifest.where, {"kubernetes": stated | given}, self._settings, [])
        mounts = [each["mountPath"].rstrip("/") for each in template.main.get("volumeMounts", ())]
        volumes = [each["name"] for each in template.pod["spec"].get("volumes", ())]
        has_own_memory = "/dev/shm" in mounts or "shared-memory" in volumes or template.pod["spec"].get("hostIPC")
        pod = dataclasses.replace(
            pod,
            image=template.main["image"],  # as written, whatever the default registry
            gpu=0,
            extended_resources={},
            qos="burstable",
            disk=values.disk(0),
            shared_memory=values.mebibytes(0) if has_own_memory else pod.shared_memory,
            use_entrypoint=False,
            port=None,
            reuse=False,
            keep_warm=0,
            pod_overlay=self._overlay(template, pod),
        )
        gpus = sum(values.count(count) for key, count in _requests(template.main).items() if key.endswith("/gpu"))
        return Role(name, nodes, pod, gpus)

    def _stated(self, template: Template) -> dict[str, Any]:
        """Return the pod options that the manifest states, and that more than the pod's template goes by."""
        metadata = {"metadata": self._job.metadata}
        labels = labels_of(metadata)
        either = labels_of(template.pod) | labels
        spec = template.pod["spec"]
        return {
            "namespace": self._job.metadata.get("namespace"),
            "labels": {key: value for key, value in labels.items() if key not in (QUEUE_LABEL, PRIORITY_LABEL)},
            "annotations": {key: value for key, value in annotations_of(metadata).items() if key != LAST_APPLIED},
            "queue": either.get(QUEUE_LABEL),
            "workload_priority_class": either.get(PRIORITY_LABEL),
            "service_account": spec.get("serviceAccountName") or spec.get("serviceAccount") or None,
            "termination_grace_period": spec.get("terminationGracePeriodSeconds"),
            "job_ttl_seconds_after_finished": self._job.ttl,
        }

    def _overlay(self, template: Template, pod: Pod) -> Object:
        """Return the template as a patch, over that of the settings. The patch replaces a list without names."""
        from gangflow.gang.backends.kubernetes.render_pod import merged

        main = template.main
        resources = main.get("resources", {})
        requests = dict.fromkeys(("cpu", "memory")) | resources.get("requests", {})
        sources = [*({"secretRef": {"name": name}} for name in pod.secrets), *main.get("envFrom", ())]
        own = [each for each in main["env"] if each["name"].startswith("AWS_")]
        if pod.secrets and (own or main.get("envFrom")):  # copies tell the store's AWS variables from the template's
            sources += [{"secretRef": {"name": name}, "prefix": OF_STORE} for name in pod.secrets]
            sources += [it | {"prefix": OF_TEMPLATE + it.get("prefix", "")} for it in main.get("envFrom", ())]
            copies = {OF_TEMPLATE + each["name"]: reference(each["name"]) for each in own}
            main = main | {"env": [*main["env"], *({"name": name, "value": text} for name, text in copies.items())]}
        main = main | {"workingDir": main.get("workingDir"), "resources": resources | {"requests": requests}}
        spec = template.pod["spec"] | {"tolerations": [*pod.tolerations, *template.pod["spec"].get("tolerations", ())]}
        others = [each for each in spec["containers"] if each["name"] != MAIN]
        spec["containers"] = [_without_empty_lists(main | {"envFrom": sources}), *others]
        labels = labels_of(template.pod)
        # A launcher that resumes the run compares overlays, and has to notice another command too.
        digest = resume.digest([each.replica_spec() for each in self._templates], self.name)
        metadata = {
            "labels": {key: value for key, value in labels.items() if key not in (QUEUE_LABEL, PRIORITY_LABEL)},
            "annotations": annotations_of(template.pod) | {"gangflow/commands": digest},
        }
        overlay = {"metadata": metadata, "spec": _without_empty_lists(spec)}
        if pod.pod_overlay:
            removals = {"workingDir": main["workingDir"], "resources": main["resources"]}
            overlay = merged(pod.pod_overlay, overlay)
            next(each for each in overlay["spec"]["containers"] if each["name"] == MAIN).update(removals)
        return overlay

    def _folders(self) -> ScriptFolders:
        return _Folders(self._script, self.roles, self._templates)

    def _refuse_unlike_pods(self) -> None:
        first, *others = self._templates
        for role, template in zip(self._job.roles[1:], others, strict=True):
            differences = _differences(first.pod, template.pod)
            if differences:
                message = f"a spare must be able to be any replica, and this differs from the {self._job.roles[0].name}"
                fix = "Make the two alike but for their commands, or leave out --spares."
                self._manifest.refuse([Problem(role.path, f"{message}'s in {', '.join(differences)}. {fix}")])


class _Folders(ScriptFolders):
    """Durable folders whose paths are a container's, and so have nothing to do with this machine's."""

    def __init__(self, script: Script, roles: tuple[Role, ...], templates: list[Template]) -> None:
        self._templates = templates
        super().__init__(script, roles)
        self.notices.clear()  # they are about files that a script expects to be sent
        if len(set(self.outputs.values())) < len(self.outputs):
            raise GangflowError("Two folders of --output have the same last name, under which each would come back.")

    def _name(self, path: str) -> str:
        return os.path.normpath(path)

    def _here(self, path: str) -> str:
        name = self._name(path)
        return os.path.basename(name) if name.startswith(("/", "..")) else path

    def _claims(self) -> list[str]:
        first, *others = (_shared_mounts(each) for each in self._templates)
        shared = [path for path, source in first.items() if all(each.get(path) == source for each in others)]
        return [*shared, *super()._claims()]


def _job_of(manifest: Manifest) -> Job:
    written = manifest.job()
    kind = manifest.kind
    message = "only the job is run. Create this with kubectl, and remove it from the file."
    manifest.refuse(Problem(other, message) for other in manifest.others)
    message = "a gang belongs to its run, which removes it. Remove this."
    kept = [name for name in ("ownerReferences", "finalizers") if written["metadata"].get(name)]
    manifest.refuse(Problem(f"metadata.{name}", message) for name in kept)
    manager = kind.manager_path(written)
    if manager:
        manifest.refuse([Problem(".".join(manager), "gangflow runs a supervised job itself. Remove this.")])
    if isinstance(kind, TrainingKind):
        return training.read(kind, written)
    if manifest.runtime:
        return trainjob.read(written, manifest.runtime.defaulted())
    raise GangflowError(
        f"{manifest.where}: --supervise is for a training job or a TrainJob, since a {kind.name} has no ranks. "
        "Leave it out."
    )


def _refuse_options(script: Script) -> None:
    refused = [name for name in script.kubernetes or () if name not in _OPTIONS and name in pod_options.OPTIONS]
    if script.resources is not None or refused:
        what = f"--with kubernetes:{refused[0]}" if refused else "--with resources"
        raise GangflowError(
            f"{what} does not apply to a manifest, whose pods are kept as written. Say it in the manifest. "
            f"--with kubernetes takes {', '.join(_OPTIONS)}."
        )


def _requests(container: Object) -> Object:
    """Return what a container asks for. A limit stands for a request that is not stated."""
    return {**(dig(container, "resources", "limits") or {}), **(dig(container, "resources", "requests") or {})}


def _without_empty_lists(fields: Object) -> Object:
    """Drop them, since in a patch they would remove the agent's own."""
    return {key: value for key, value in fields.items() if value != []}


def _shared_mounts(template: Template) -> dict[str, object]:
    """Return, by its path, what each mount of a volume that several pods can share leads to."""
    volumes = {each["name"]: each for each in template.pod["spec"].get("volumes", ())}
    found: dict[str, object] = {}
    for mount in template.main.get("volumeMounts", ()):
        volume = volumes.get(mount["name"], {})
        sources = [volume[kind] for kind in _SHARED_VOLUMES if kind in volume]
        if sources and not mount.get("subPathExpr"):
            found[mount["mountPath"]] = sources, mount.get("subPath")
    return found


def _differences(one: Object, other: Object) -> list[str]:
    """Return the names of the fields in which two pod templates differ."""

    def fields(pod: Object) -> Object:
        main = next(each for each in pod["spec"]["containers"] if each["name"] == MAIN)
        sidecars = [each for each in pod["spec"]["containers"] if each is not main]
        return {**pod.get("metadata", {}), **pod["spec"], **main, "containers": sidecars}

    first = fields(one)
    second = fields(other)
    return [name for name in first | second if first.get(name) != second.get(name)]
