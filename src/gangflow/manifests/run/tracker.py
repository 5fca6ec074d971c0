"""Reads a run's progress out of its pods' statuses, and at its end which pod is to blame.

A pod and its replacements share a slot. Each start of a pod, or restart of its containers, is an attempt of that slot,
and is recorded like a task's, so that a timeline can be drawn from the store.

A status may be seen many times, and one may tell of several changes, so each fact is reported only when first seen.
Each slot keeps only its latest failure, and a success clears it. The blame falls on a failure of the job's latest
attempt that came shortly before the end.
"""

import re
import time
from typing import NamedTuple

from gangflow.core.causes import Cause
from gangflow.core.events import Emit
from gangflow.core.records import Start, Verdict
from gangflow.gang import policy
from gangflow.kube.objects import (
    INDEX,
    Object,
    annotations_of,
    container_statuses,
    dig,
    has_ended,
    is_terminating,
    labels_of,
    name_of,
    phase_of,
    true_condition,
    uid_of,
)
from gangflow.manifests import pod_failures, restart
from gangflow.manifests.kinds.jobset.fields import PREFIX
from gangflow.manifests.pod_failures import RELATED_SECONDS, Source, placed
from gangflow.manifests.run.logs import PodLogWriter
from gangflow.store.runs import RunRecords

_SHOWN_LINES = 20


class AttemptRecorder:
    """Writes the start and the verdict of each slot's attempts."""

    def __init__(self, log_writer: PodLogWriter, records: RunRecords) -> None:
        self._log_writer = log_writer
        self._records = records
        self._open: dict[str, dict[int, int]] = {}  # by a pod's uid and its restarts, the attempt

    def begin(self, slot: str, attempt: int, pod: Object, restarts: int) -> None:
        self._open.setdefault(uid_of(pod), {})[restarts] = attempt
        member = {"kubernetes-pod-name": name_of(pod), "host": pod["spec"].get("nodeName", "")}
        start: Start = {"attempt": attempt, "time": time.time(), "members": [member]}
        self._log_writer.record(self._records.start(slot, attempt), start)

    def end(self, slot: str, pod: Object, cause: Cause | None, restarts: int | None = None) -> None:
        """Record the verdict of the pod's open attempts. With `restarts`, a later attempt stays open."""
        attempts = self._open.get(uid_of(pod), {})
        ended = [each for each in attempts if restarts is None or each <= restarts]
        for each in ended:
            attempt = attempts.pop(each)
            verdict: Verdict = {
                "attempt": attempt,
                "time": time.time(),
                "results": [None],
                "cause": cause,
                "bystanders": [],
                "lineage": "",
                "made_by": self._records.id,
            }
            self._log_writer.record(self._records.verdict(slot, attempt), verdict)
        if not attempts:
            self._open.pop(uid_of(pod), None)


class Failure(NamedTuple):
    """What ended a slot's latest attempt."""

    cause: Cause
    seen: float
    attempt: int  # of a job that restarts as a whole
    source: Source | None = None  # of a container that ended
    finished: str = ""


class PodTracker:
    """Follows the pods, and tells the user when one starts or fails."""

    def __init__(self, log_writer: PodLogWriter, recorder: AttemptRecorder, emit: Emit) -> None:
        self._log_writer = log_writer
        self._recorder = recorder
        self._emit = emit
        self.pods: dict[str, Object] = {}  # those that exist, by uid
        self.unstartable: Cause | None = None
        self._seen: set[tuple[object, ...]] = set()
        self._starts: dict[str, int] = {}  # by slot
        self._failures: dict[str, Failure] = {}  # by slot, the latest
        self._attempt = 0

    def see(self, item: Object, deleted: bool = False) -> None:
        self._attempt = max(self._attempt, _attempt_of(item))
        if item["kind"] == "Job":
            failed = true_condition(item, "FailureTarget", "Failed") or {}
            if failed.get("reason") == "DeadlineExceeded" and self._is_first_time(uid_of(item)):
                cause: Cause = {"kind": "timeout", "message": f"the Job {name_of(item)} ran past its deadline"}
                self._failures[name_of(item)] = Failure(cause, time.monotonic(), _attempt_of(item))
        elif item["kind"] == "Pod":
            self.pods[uid_of(item)] = item
            self._see_pod(item, deleted or is_terminating(item))
            if deleted:
                del self.pods[uid_of(item)]
                self._log_writer.rest(name_of(item))

    def running(self) -> list[Object]:
        return [pod for pod in self.pods.values() if not has_ended(pod)]

    def starts_of(self, cause: Cause) -> int:
        """Return how often the slot of the blamed pod has been started."""
        slots = (slot for slot, failure in self._failures.items() if failure.cause.get("pod") == cause.get("pod"))
        return self._starts.get(next(slots, ""), 1)

    def culprit(self, ending: str) -> Cause:
        """Return the cause of the job's failure. `ending` is what its `Failed` condition says."""
        if re.search(r"deadline( |\.|$)", ending):
            return {"kind": "timeout", "message": ending}
        causes = [self._with_last_words(failure) for failure in self._suspects()]
        if not causes:
            return {"kind": "refused", "message": ending}
        return policy.culprit(causes)

    def _suspects(self) -> list[Failure]:
        """Return the failures that may be to blame, in order. A pod deleted after a failure was only cleared away."""
        failures = [failure for failure in self._failures.values() if failure.attempt == self._attempt]
        failures.sort(key=lambda failure: failure.seen)
        own = [failure for failure in failures if failure.cause["kind"] != "pod_deleted"]
        if not own:
            return failures[-1:] if failures and failures[-1].seen - failures[0].seen > RELATED_SECONDS else failures
        recent = [failure for failure in failures if own[-1].seen - failure.seen < RELATED_SECONDS]
        return sorted((each for each in recent if each in own or each is recent[0]), key=lambda each: each.finished)

    def _with_last_words(self, failure: Failure) -> Cause:
        lines = self._log_writer.last_words(failure.source) if failure.source else []
        if not lines:
            return failure.cause
        cause: Cause = {**failure.cause, "traceback": "\n".join(lines[-_SHOWN_LINES:])}
        return pod_failures.refined(cause, "\n".join(lines), in_gang=len(self._starts) > 1)

    def _see_pod(self, pod: Object, is_deleted: bool) -> None:
        name = name_of(pod)
        slot = slot_of(pod)
        restart_counts = [each["restartCount"] for each in container_statuses(pod) if has_started(each)]
        if restart_counts and self._is_first_time(uid_of(pod), max(restart_counts)):
            self._starts[slot] = self._starts.get(slot, 0) + 1
            node = pod["spec"].get("nodeName", "")
            self._emit({"kind": "started", "task": name, "nodes": [node], "attempt": self._starts[slot] - 1})
            self._recorder.begin(slot, self._starts[slot] - 1, pod, max(restart_counts))
        if (uid_of(pod), "end") in self._seen:
            return
        if phase_of(pod) == "Succeeded" and not is_deleted:
            self._failures.pop(slot, None)
            self._recorder.end(slot, pod, None)
            self._seen.add((uid_of(pod), "end"))
            return
        cause = pod_failures.outside_cause(pod, is_deleted)
        if cause:
            self._seen.add((uid_of(pod), "end"))
            self._recorder.end(slot, pod, placed(cause, pod))
            if cause["kind"] != "pod_deleted" or not self._has_failed(slot, pod):
                self._record(slot, pod, cause)
        else:
            for source, ended in pod_failures.bad_exits(pod):
                if self._is_first_time(source):
                    cause = pod_failures.cause_of(source, ended)
                    if cause["kind"] == "refused":
                        cause["message"] += f": {self._log_writer.redactor.text(ended.get('message', ''))}"
                    self._recorder.end(slot, pod, placed(cause, pod), source.restarts)
                    self._record(slot, pod, cause, source, ended.get("finishedAt") or "")

    def _has_failed(self, slot: str, pod: Object) -> bool:
        source = self._failures[slot].source if slot in self._failures else None
        return bool(source and source.uid == uid_of(pod))

    def _record(self, slot: str, pod: Object, cause: Cause, source: Source | None = None, finished: str = "") -> None:
        cause = placed(cause, pod)
        self._failures[slot] = Failure(cause, time.monotonic(), _attempt_of(pod), source, finished)
        if source and cause["kind"] == "refused":
            self.unstartable = cause
        elif cause["kind"] != "pod_deleted":
            text = f"[{name_of(pod)}] Attempt {self._starts.get(slot, 1)} failed: {cause['message']}."
            self._emit({"kind": "notice", "text": text})

    def _is_first_time(self, *what: object) -> bool:
        is_first = what not in self._seen
        self._seen.add(what)
        return is_first


def slot_of(pod: Object) -> str:
    """Return the name that a pod shares with its replacement. The pods of an Indexed Job differ in their own names."""
    return str(pod["spec"].get("hostname") if INDEX in annotations_of(pod) else name_of(pod))


def has_started(container: Object) -> bool:
    """Return whether a container's status shows that its present run has begun."""
    if dig(container, "state", "running", "startedAt") or dig(container, "state", "terminated"):
        return True
    return "waiting" in container["state"] and bool(dig(container, "lastState", "terminated"))


def _attempt_of(item: Object) -> int:
    attempt = labels_of(item).get(PREFIX + "restart-attempt", "")
    return int(attempt) if attempt.isdecimal() else restart.attempt_of(item) or 0
