"""The course of a manifest's run, which is the same wherever its pods are.

`run` calls `start`, and then `step` after each change and at least twice a second, until the job's status holds an
outcome. It then explains a failure, and calls `finish`. After Ctrl-C, or if the job cannot start, it calls `stop`
instead. `close` always comes last, and calls `leave`.

A subclass passes every change of a pod or a Job to `see`, and their output to `log_writer`. A failure is explained only
once the output of the containers that have ended is read, since their last lines are part of the report.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable

from gangflow.core import debug
from gangflow.core.aio import Background, Changes, first_of
from gangflow.core.causes import ADVICE, Cause, Kind
from gangflow.core.events import Emit, Rank, Watch, watching_seconds
from gangflow.core.records import Report
from gangflow.kube import pod_status
from gangflow.kube.decision import Decision
from gangflow.kube.objects import Object, is_terminating, name_of, phase_of
from gangflow.manifests.kind import Network
from gangflow.manifests.run.choice import Manifest
from gangflow.manifests.run.logs import PodLogWriter
from gangflow.manifests.run.tracker import AttemptRecorder, PodTracker
from gangflow.store.runs import RunRecords

_TICK = 0.5
_LAST_WORDS_SECONDS = 5.0  # for the other pods to end by themselves, once the outcome is known
_RIDE_OUT = "To ride this out, allow restarts: restartPolicy and backoffLimit, or a JobSet's failurePolicy."
_MANIFEST_ADVICE: dict[Kind, str] = {
    "exit_code": "Fix the error, then run the file again.",
    "signal": "Native code crashed, or something outside killed the process. Read its last output.",
    "out_of_memory": "Raise the container's resources.limits.memory, or hold less at once.",
    "disk_eviction": "Raise the container's ephemeral-storage, or write to a volume claim.",
    "timeout": "Raise activeDeadlineSeconds if the work is just slow.",
    "peer_lost": "No pod reported a failure of its own. Look for one that ended early, then check the network.",
    "image_pull": "Check the image's name and tag, and imagePullSecrets for a private registry.",
    "missing_reference": "Create it in the job's namespace, or correct its name in the manifest.",
    "refused": "Change the manifest to put that right, then run it again.",
    "start_timeout": "Ask for less, loosen the placement, or raise start_timeout in --with kubernetes.",
    "gang_deleted": "Run the file again. To end a run on purpose, use `gangflow stop`.",
    **dict.fromkeys(("pod_deleted", "preempted", "drained", "node_lost"), _RIDE_OUT),
}


class CannotStart(Exception):
    """The job will not end by its own rules."""

    def __init__(self, cause: Cause) -> None:
        self.cause = cause


class ManifestRunner(ABC):
    """Runs one job to its end. Subclasses supply the pods."""

    def __init__(self, manifest: Manifest, job: Object, records: RunRecords, emit: Emit) -> None:
        self.manifest = manifest
        self.kind = manifest.kind
        self.job = job
        self.records = records
        self.emit = emit
        self.log_writer = PodLogWriter(records, emit)
        self.tracker = PodTracker(self.log_writer, AttemptRecorder(self.log_writer, records), emit)
        self.background = Background()
        self.changes = Changes()
        self._has_changed = False
        self._images: set[tuple[str, str]] = set()  # that are recorded, each with its digest
        self._storing = asyncio.create_task(self.log_writer.keep())

    @abstractmethod
    async def start(self) -> None:
        """Do what comes before the first pass."""

    @abstractmethod
    async def step(self) -> float | None:
        """Make one pass, and return when the next is due though nothing changes."""

    @abstractmethod
    async def read_out(self) -> None:
        """Wait until the log writer has the output of the containers that have ended."""

    @abstractmethod
    async def finish(self, has_succeeded: bool) -> None:
        """Wind up a job that has ended, and whose own clean-up has begun."""

    @abstractmethod
    async def stop(self) -> None:
        """End every pod, with its grace period, and wait for that."""

    @abstractmethod
    async def leave(self) -> None:
        """Release everything. Unless `finish` or `stop` went through, end every pod without waiting."""

    async def run(self, watch: Watch | None = None) -> Report | None:
        """Run the job, and return the report of its failure, or None if it has succeeded."""
        if watch:
            self.background.start(self._show_pods(watch))
        try:
            return await first_of(self._run(), self.background.failure())
        except CannotStart as error:
            await self.stop()
            return self._report(error.cause)
        except asyncio.CancelledError:
            await self.stop()  # a second Ctrl-C cuts this short
            raise

    async def close(self) -> None:
        try:
            await self.leave()
        finally:
            await self.background.close()
            self.log_writer.close()
            await self._storing

    async def linger(self) -> None:
        """Give the remaining pods a moment to end by themselves."""
        await self.changes.until(lambda: all(map(is_terminating, self.tracker.running())), _LAST_WORDS_SECONDS)

    def see(self, item: Object, deleted: bool = False) -> None:
        self.tracker.see(item, deleted)
        if item["kind"] == "Pod":
            for image in set(pod_status.digests(item).values()) - self._images:
                self._images.add(image)
                self.background.start(asyncio.to_thread(self.records.note_image, *image))
        self.wake()

    def wake(self) -> None:
        self._has_changed = True
        self.changes.notify()

    def say(self, text: str) -> None:
        self.emit({"kind": "notice", "text": text})

    def decide(self, observed: Iterable[Object], network: Network) -> Decision:
        """Run the kind's controller, and keep its status. This copy of the job is the only one, so that cannot fail."""
        decision = self.kind.decide(self.job, observed, time.time(), network)
        if decision.status != self.job.get("status", {}):
            self.job["status"] = decision.status
            self.wake()
        for verb, items in (("create", decision.create), ("delete", decision.delete)):
            for item in items:
                debug.log("the controller decides to %s the %s %s", verb, item["kind"], name_of(item))
        for event in decision.events:
            if event.is_warning and not self.kind.outcome(self.job) and event.reason != "RestartingJobSet":
                self.say(f"{self.manifest.title}: {event.message}.")
        return decision

    async def explain(self, ending: str) -> Report:
        """Return the report for a job whose `Failed` condition says `ending`."""
        await self.read_out()
        if self.tracker.culprit(ending)["kind"] == "peer_lost":  # its peer's own end may show a moment later
            running = len(self.tracker.running())
            await self.changes.until(lambda: len(self.tracker.running()) < max(running, 1), _LAST_WORDS_SECONDS)
            await self.read_out()
        cause = self.tracker.culprit(ending)
        self.say(f"{self.manifest.title} has failed: {ending}.")
        return self._report(cause)

    async def _run(self) -> Report | None:
        await self.start()
        while True:
            outcome = self.kind.outcome(self.job)
            if outcome:
                break
            self._has_changed = False
            due = await self.step()
            if self.tracker.unstartable:
                raise CannotStart(self.tracker.unstartable)
            await asyncio.sleep(0)
            pause = min(due - time.time(), _TICK) if due else _TICK
            await self.changes.until(lambda: self._has_changed, pause)
        debug.log("%s has ended as %s (%s)", self.manifest.title, outcome["type"], outcome.get("reason"))
        report = await self.explain(outcome.get("message", "")) if outcome["type"] == "Failed" else None
        await self.read_out()
        await self.step()
        await self.finish(has_succeeded=not report)
        return report

    async def _show_pods(self, watch: Watch) -> None:
        """Tell the live view of each pod as a task of one rank, and of one that has ended as a task of none."""
        shown: dict[str, Rank] = {}
        while True:
            bars = self.log_writer.bars()
            ranks = {name_of(pod): _rank(pod, bars.get(name_of(pod), "")) for pod in self.tracker.running()}
            for name in shown.keys() - ranks.keys():
                watch(name, [])
            for name, rank in ranks.items():
                if rank != shown.get(name):
                    watch(name, [rank])
            shown = ranks
            await asyncio.sleep(watching_seconds(len(ranks)))

    def _report(self, cause: Cause) -> Report:
        name = name_of(self.job)
        return {
            "step": name,
            "task": cause.get("pod", name),
            "size": 1,
            "attempts": self.tracker.starts_of(cause),
            "cause": cause,
            "bystanders": [],
            "advice": advice(cause),
        }


def _rank(pod: Object, bar: str) -> Rank:
    state = "running" if phase_of(pod) == "Running" else "waiting"
    return Rank("stopping" if is_terminating(pod) else state, pod["spec"].get("nodeName", ""), bar)


def advice(cause: Cause) -> str:
    """Return what to do about a cause, in a manifest's words."""
    return cause.get("advice") or _MANIFEST_ADVICE.get(cause["kind"]) or ADVICE[cause["kind"]]
