"""A TrainJob together with its runtime, as a launcher runs it.

No JobSet is stored, so this needs neither Kubeflow's CRDs nor JobSet's. Each pass builds the JobSet in memory and lets
JobSet's controller decide. The job's status is that JobSet's, with a `startTime` for the deadline.
"""

from collections.abc import Iterator, Sequence

from gangflow.kube import pod_groups
from gangflow.kube.decision import Decision
from gangflow.kube.objects import Object, mark, name_of, timestamp, true_condition
from gangflow.manifests.kind import Network
from gangflow.manifests.kinds.jobset import status
from gangflow.manifests.kinds.jobset.fields import PREFIX
from gangflow.manifests.kinds.trainjob import fields, jobset, pod_group
from gangflow.manifests.kinds.trainjob.jobset import KIND as JOBSET
from gangflow.manifests.kinds.trainjob.kind import TrainJob
from gangflow.manifests.schema import Problem


class BoundTrainJob(TrainJob):
    """The TrainJob kind for jobs of one runtime, which is defaulted and has no mismatch with them."""

    child_kinds = JOBSET.child_kinds

    def __init__(self, runtime: Object) -> None:
        self.runtime = runtime

    def jobset(self, job: Object, port: int = fields.PORT) -> Object:
        """Return the JobSet, which stands in for the job as the owner of its children."""
        made = jobset.build(job, self.runtime, port)
        made["metadata"].pop("ownerReferences", None)
        if "uid" in job["metadata"]:
            made["metadata"]["uid"] = job["metadata"]["uid"]
        return made

    def outcome(self, job: Object) -> Object | None:
        return true_condition(job, self.success, JOBSET.success, "Failed")

    def unsupported(self, job: Object) -> Iterator[Problem]:
        made = self.jobset(job)
        for problem in JOBSET.unsupported(made):
            yield Problem("spec.runtimeRef", f"its JobSet has {problem}")
        for path in JOBSET.operator_paths(made):
            if path[-1] != "suspend":
                yield Problem("spec.runtimeRef", f"its JobSet has {'.'.join(path)}, which needs an operator.")

    def reconcile(self, job: Object, observed: Sequence[Object], decision: Decision, network: Network) -> None:
        started = decision.status.pop("startTime", None) or timestamp(decision.now + 0.999)  # never an early deadline
        made = self.jobset(job, network.port(name_of(job), fields.PORT)) | {"status": dict(decision.status)}
        JOBSET.reconcile(made, observed, decision, network)
        decision.delete = [job if item is made else item for item in decision.delete]
        if decision.create and not any(item["kind"] == pod_groups.KIND for item in observed):
            decision.create = self._pod_groups(job, made) + decision.create
        if not decision.status:
            return  # the JobSet has yet to start
        decision.status["startTime"] = started
        seconds = job["spec"].get("activeDeadlineSeconds")
        if not self.outcome({"status": decision.status}) and decision.has_passed(started, seconds):
            decision.create = []
            status.finish(decision, "Failed", "DeadlineExceeded", f"it ran past its deadline of {seconds} s")

    def shared(self, job: Object) -> list[tuple[str, str]]:
        return JOBSET.shared(self.jobset(job))

    def scheduler_name(self, job: Object) -> str | None:
        scheduler = jobset.scheduler_of(self.runtime)
        return scheduler.usual_names[0] if scheduler else None

    def children(self, job: Object) -> list[Object]:
        made = self.jobset(job)
        return self._pod_groups(job, made) + JOBSET.children(made)

    def hosts(self, job: Object) -> Iterator[tuple[str, str]]:
        return JOBSET.hosts(self.jobset(job))

    def _pod_groups(self, job: Object, made: Object) -> list[Object]:
        group = pod_group.build(job, self.runtime, made)
        if not group:
            return []
        mark(group, {PREFIX + "jobset-name": name_of(made)})
        return [group]
