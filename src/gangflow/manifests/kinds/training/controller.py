"""One pass over a training job of any kind.

A pod is first listed in `status.retiredPods`, and deleted only once that is stored. Its end is then neither a failure
of the job nor counted twice. `status.replacedPods` keeps the restarts that count towards `backoffLimit`.

Under `gangflow/restart: gang`, one write of the status counts a restart and retires every pod. Each pod carries the
count at its creation, so one that the cache showed too late is known to be old. No pod is made while an old one exists.
`status.gangSizes` has each role's size once all pods have been seen, and a pod that is missing after that is lost.
"""

import math
from collections import Counter
from collections.abc import Sequence

from gangflow.gang.policy import LONGEST_BACKOFF
from gangflow.kube import pod_groups
from gangflow.kube.decision import Decision, Event, Setback
from gangflow.kube.objects import Object, dig, includes, is_owned_by, name_of, timestamp, true_condition, uid_of
from gangflow.manifests import restart
from gangflow.manifests.kinds.training import children, pod_group, status
from gangflow.manifests.kinds.training.model import Training, as_selector
from gangflow.manifests.kinds.training.status import Conditions, state_of


class Pass:
    """One pass over a job, which `run` writes into the decision."""

    def __init__(self, job: Training, observed: Sequence[Object], decision: Decision) -> None:
        self._job = job
        self._decision = decision
        self._status = decision.status
        self._conditions = Conditions(job.kind.name, decision)
        self._owned = [it for it in observed if is_owned_by(it, job.object) and not pod_group.is_foreign(job, it)]
        pods = [item for item in self._owned if item["kind"] == "Pod"]
        self._is_gang = restart.is_gang(job.object)
        retired = {*self._status.get("retiredPods", ()), *(uid_of(pod) for pod in pods if self._is_old(pod))}
        self._retired = [pod for pod in pods if uid_of(pod) in retired]
        self._serving = {name_of(pod): pod for pod in pods if uid_of(pod) not in retired}
        names = {replica: job.pod_name(replica) for replica in job.replicas()}
        self._pods = {replica: self._serving[name] for replica, name in names.items() if name in self._serving}

    def run(self) -> None:
        ending = true_condition(self._job.object, "Succeeded", "Failed")
        if ending:
            return children.clean_up(self._job, self._owned, ending, self._decision)
        if not self._status.get("conditions"):
            self._begin()
        self._decision.remove(*self._retired)
        if self._job.spec["runPolicy"].get("suspend"):
            self._suspend()
        else:
            self._conditions.resume()
            self._status.setdefault("startTime", timestamp(self._decision.now))
            self._count()
            self._advance()
        self._status.pop("retiredPods", None)
        if self._retired:
            self._status["retiredPods"] = sorted(map(uid_of, self._retired))

    def _is_old(self, pod: Object) -> bool:
        attempt = restart.attempt_of(pod)
        return self._is_gang and attempt is not None and attempt < self._status.get("replacedPods", 0)

    def _begin(self) -> None:
        self._conditions.enter("Created", "the job is created")
        self._decision.events += pod_group.warnings(self._job)
        for role in self._job.roles.values():
            if role.template["spec"].get("restartPolicy", role.restart_policy) != role.restart_policy:
                message = f"{role.path}.restartPolicy, {role.restart_policy}, replaces that of its template"
                self._decision.events.append(Event("SettedPodTemplateRestartPolicy", message, is_warning=True))

    def _suspend(self) -> None:
        self._retired += self._serving.values()
        self._pods = {}
        self._count()
        self._decision.remove(*(item for item in self._owned if item["kind"] != "Pod"))
        self._status.pop("startTime", None)
        self._status.pop("gangSizes", None)
        self._conditions.enter("Suspended", "the job is suspended")

    def _count(self) -> None:
        before = self._status.get("replicaStatuses") or {}
        counted = {}
        for role in self._job.roles:
            pods = [pod for replica, pod in self._pods.items() if replica.role == role]
            counted[role] = dict[str, object](Counter(filter(None, map(state_of, pods))))
            for state in ("succeeded", "failed"):
                self._record_exits([pod for pod in pods if state_of(pod) == state], before.get(role, {}).get(state, 0))
            if self._job.kind.is_scalable:
                counted[role]["selector"] = as_selector(self._job.role_labels(role))
        self._status["replicaStatuses"] = counted

    def _record_exits(self, pods: list[Object], known: int) -> None:
        """Add an Event for each of these pods but the `known` earliest to end, which have had theirs."""
        exits = {}
        for pod in pods:
            ended = status.main_exit(self._job, pod)
            if ended:
                exits[name_of(pod)] = ended
        for name in sorted(exits, key=lambda name: exits[name].get("finishedAt") or "")[known:]:
            self._decision.events.append(Event("ExitedWithCode", f"pod {name} exited with {exits[name]['exitCode']}"))

    def _advance(self) -> None:
        """End the job, replace its failed pods, or keep it running, whichever is due first."""
        job = self._job
        policy = self._job.spec["runPolicy"]
        goal = self._job.kind.goal(self._job)
        states = {replica: state_of(pod) for replica, pod in self._pods.items()}
        broken = self._check_gang()
        fatal, to_replace = ([], []) if self._is_gang else status.failures(job, self._pods)
        replaced = self._status.get("replacedPods", 0) + (1 if broken else status.cost_of_replacing(to_replace))
        deadline = policy.get("activeDeadlineSeconds")
        if status.is_past_limit(job, self._pods, replaced):
            self._set_back("Failed", f"backoffLimit ({policy['backoffLimit']}) is used up")
        elif self._decision.has_passed(self._status["startTime"], deadline):
            self._conditions.enter("Failed", f"it was active past its deadline of {deadline} s")
        elif fatal:
            self._set_back("Failed", f"{_names(list(map(name_of, fatal)))} failed")
        elif goal.quorum(states.get(replica) == "succeeded" for replica in goal.replicas):
            self._succeed()
        elif broken:
            self._retired += self._serving.values()
            self._status["replacedPods"] = replaced
            self._status.pop("gangSizes", None)
            self._set_back("Restarting", f"restart {replaced} of all pods: {_names(broken)} failed")
        elif to_replace:
            self._retired += to_replace
            self._status["replacedPods"] = replaced
            self._set_back("Restarting", f"restart {replaced}: {_names(list(map(name_of, to_replace)))} failed")
        elif all(states.get(replica) in ("succeeded", "failed") for replica in job.replicas(goal.role) + goal.replicas):
            self._set_back("Failed", "every pod that could make it succeed has ended")
        elif not self._must_wait():
            self._sync_children()
            if any(replica.role == goal.role and state == "active" for replica, state in states.items()):
                self._conditions.enter("Running", "the job is running")

    def _check_gang(self) -> list[str]:
        """Return the names of a gang's failed and lost pods, and keep `gangSizes` up to date."""
        job = self._job
        sizes = self._status.pop("gangSizes", {})
        if not self._is_gang:
            return []
        if len(self._pods) == job.total:
            sizes = {role: job.count(role) for role in job.roles}
        if sizes:
            self._status["gangSizes"] = {role: min(size, job.count(role)) for role, size in sizes.items()}
        failed = [it for it, pod in self._pods.items() if state_of(pod) == "failed" or status.has_failed_container(pod)]
        lost = [it for it in job.replicas() if it not in self._pods and it.number < sizes.get(it.role, 0)]
        return [job.pod_name(replica) for replica in lost + failed]

    def _must_wait(self) -> bool:
        """Return whether a gang's new pods have to wait: for its old ones to go, or for a pause that grows."""
        if not self._is_gang or "gangSizes" in self._status:
            return False
        if self._retired:
            return True
        restarting = true_condition(self._job.object, "Restarting")
        restarts = self._status.get("replacedPods", 0)
        if not restarting or restarts < 2:
            return False
        pause = min(2.0 ** min(restarts - 2, 16), LONGEST_BACKOFF)
        return not self._decision.has_passed(restarting["lastUpdateTime"], pause)

    def _set_back(self, state: str, message: str) -> None:
        self._conditions.enter(state, message)
        attempt = restart.attempt_id(uid_of(self._job.object), dig(self._job.object, "status", "replacedPods") or 0)
        suspects = [attempt, *map(uid_of, self._serving.values())]
        self._decision.setback = Setback(message, dict.fromkeys(suspects, math.inf))

    def _succeed(self) -> None:
        for counts in self._status["replicaStatuses"].values():
            active = counts.pop("active", 0)
            if active:
                counts["succeeded"] = counts.get("succeeded", 0) + active
        self._conditions.enter("Succeeded", "the job has succeeded")

    def _sync_children(self) -> None:
        """Create the missing children, and remove the surplus.

        No pod waits for another to run, so that a scheduler can place all or none.
        """
        job = self._job
        decision = self._decision
        replicas = self._job.replicas()
        group = pod_group.PodGroup(job, self._pods)
        group.sync(self._owned, decision)
        unclaimed = {(item["kind"], name_of(item)): item for item in self._owned if item["kind"] != pod_groups.KIND}
        missing = [each for each in replicas if not unclaimed.pop(("Service", job.host(each)), None)]
        decision.make(children.service(job, each) for each in missing)
        missing = [each for each in replicas if not unclaimed.pop(("Pod", job.pod_name(each)), None)]
        decision.make(group.admit(each, children.pod(job, each)) for each in missing)
        for wanted in job.kind.other_children(job):
            found = unclaimed.pop((wanted["kind"], name_of(wanted)), None)
            if not found:
                decision.create.append(wanted)
            elif not includes(found["spec"], wanted["spec"]):
                decision.update.append(found | {"spec": wanted["spec"]})
        for item in unclaimed.values():
            if item["kind"] != "Pod":
                decision.remove(item)
            elif name_of(item) in self._serving:
                self._retired.append(item)


def _names(pods: list[str]) -> str:
    return f"pod {pods[0]}" + (f" and {len(pods) - 1} more" if pods[1:] else "")
