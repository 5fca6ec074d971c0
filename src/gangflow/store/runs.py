"""The records of one run, under `flows/FLOW/RUN/`.

`RunRecords` is the layout of a run's folder: it names each record once, and `core/records.py` gives each shape. Logs,
checkpoints and durable folders have layouts of their own, below the subfolders that it names for them.

There is no database, and no lock. These rules take their place:

- A record that decides something is claimed, by create-if-absent, and never changes. All who claim it get the same
  answer, so a kill at any moment leaves a readable run.
- A run exists once its `run` record does, and has ended once its `end` record does.
- An attempt has at most one start record, so no two leaders run it, and one verdict, so a stale pod cannot commit.
- A task's attempts are numbered from 0 with no gaps, and only the last can lack its verdict.
- Whatever a record refers to is written before it.

The one exception is `logs scrub`, which erases the text of failures and changes nothing that was decided from them.
"""

import hashlib
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, cast

from gangflow.core import records as shapes
from gangflow.core.causes import Cause
from gangflow.core.debug import ignoring
from gangflow.core.events import Event
from gangflow.core.folders import DurableFolders
from gangflow.core.gang import TaskSpec, resized
from gangflow.core.metrics import Latest, SeriesSources
from gangflow.core.records import End, Ref, Result, Run, Start, Verdict
from gangflow.exception import StoreError
from gangflow.store import index
from gangflow.store.base import Store
from gangflow.store.folder import FolderStore
from gangflow.store.records import Record, RecordFolder

FLOWS = "flows"  # the folder of all runs
DEPLOYMENTS = "deployments"  # the folder of the records that a deployment's runs share
PACKAGES = "packages"  # the folder of the locks that later runs reuse
ENDED = "ended"  # the folder of the hints that `lookup.unended` reads
CHECKPOINTS = "checkpoints"
LARGE_FOLDERS = ("cards", CHECKPOINTS, "files", "logs", "metrics", "tasks")  # a user may put links for these
_ATTEMPT_RECORD = re.compile(r"(\d+)\.(start|verdict)")


class AttemptNumbers(NamedTuple):
    """The attempts of a task that have a start record, and those that have a verdict."""

    started: set[int]
    concluded: set[int]


class RunRecords:
    """The places of a run's records. Making one costs no request, and the run need not exist."""

    def __init__(self, store: Store, flow: str, run: str) -> None:
        self.store = store
        self.flow = flow
        self.id = run
        self.folder = f"{FLOWS}/{flow}/{run}"
        self.ended_key = f"{ENDED}/{flow}/{run}"

    def __str__(self) -> str:
        return f"{self.flow}/{self.id}"

    # The run as a whole.

    @property
    def run_record(self) -> Record[Run]:
        return self._record("run")

    @property
    def end_record(self) -> Record[End]:
        return self._record("end")

    @property
    def set_aside(self) -> Record[shapes.SetAside]:
        """The run's own record, from when `gangflow gc` hides the run until it deletes it."""
        return self._record("set-aside")

    @property
    def stop_request(self) -> Record[shapes.Timestamp]:
        """Left by `gangflow stop`, for the run's launcher."""
        return self._record("stop")

    @property
    def leases(self) -> RecordFolder[shapes.LeaseHolder]:
        """One for each launcher, numbered from 1."""
        return self._folder("leases")

    @property
    def tags(self) -> RecordFolder[shapes.Tags]:
        """One for each change of the user's tags, numbered from 1."""
        return self._folder("tags")

    @property
    def script_options(self) -> Record[shapes.ScriptOptions]:
        return self._record("options")

    @property
    def packages(self) -> RecordFolder[shapes.Lock]:
        return self._folder("packages")

    @property
    def sent(self) -> RecordFolder[shapes.SentBlobs]:
        return self._folder("sent")

    @property
    def code_versions(self) -> RecordFolder[shapes.CodeVersion]:
        """A script's: that of its launcher, which is number 0, and one for each update."""
        return self._folder("code")

    @property
    def taken_over_code(self) -> Record[shapes.CodeVersion]:
        """The code of the last launcher to take a script over. It stands for the version whose number it has."""
        return self._record("taken-over-code")

    @property
    def attempt_code(self) -> RecordFolder[shapes.AttemptCode]:
        """By attempt, for those of a local script after the first."""
        return self._folder("attempt-code")

    @property
    def holds(self) -> RecordFolder[shapes.Hold]:
        """The latest of each task that has been held."""
        return self._folder("holds")

    @property
    def combinations(self) -> Record[shapes.Combinations]:
        """A sweep's."""
        return self._record("combinations")

    # The run's objects in a cluster.

    @property
    def sites(self) -> RecordFolder[shapes.Site]:
        return self._folder("sites")

    @property
    def images(self) -> RecordFolder[shapes.Image]:
        """One for each digest of each image that the run's pods have run."""
        return self._folder("images")

    def note_image(self, image: str, digest: str) -> None:
        with ignoring(StoreError):  # the run does not depend on it
            name = hashlib.sha256(f"{image} {digest}".encode()).hexdigest()[:16]
            self.images[name].create({"image": image, "digest": digest})

    @property
    def allocations(self) -> RecordFolder[shapes.AllocationUse]:
        """By the name of each gang's Job or JobSet."""
        return self._folder("hosts")

    @property
    def handed_on(self) -> Record[shapes.HandedOn]:
        return self._record("handed_on")

    @property
    def inherited(self) -> RecordFolder[shapes.Offer]:
        """The offers of warm pods that this run took, by the id of the run that made each."""
        return self._folder("inherited")

    @property
    def manifest_root(self) -> Record[shapes.ManifestRoot]:
        return self._record("manifest")

    # A run with no launcher.

    @property
    def owner(self) -> Record[shapes.OwnerRecord]:
        return self._record("owner")

    @property
    def events(self) -> RecordFolder[Event]:
        return self._folder("events")

    @property
    def metadata(self) -> Record[Mapping[str, str]]:
        """What every task's metadata also holds, such as the name of the Argo Workflow."""
        return self._record("metadata")

    @property
    def trigger(self) -> Record[shapes.Trigger]:
        return self._record("trigger")

    @property
    def failure(self) -> Record[shapes.Report]:
        """The first failure of a task on Argo, for the pod that ends the run."""
        return self._record("failure")

    @property
    def last_error(self) -> Record[shapes.Report]:
        """The latest error outside a task on Argo. It is the run's report if no task has failed."""
        return self._record("trouble")

    @property
    def notified(self) -> Record[shapes.Timestamp]:
        """When Slack was told of the run's end."""
        return self._record("notified")

    @property
    def left_nodes(self) -> RecordFolder[shapes.LeftNode]:
        return self._folder("left-nodes")

    def bundle_key(self, digest: str) -> str:
        return self._record(f"bundle-{digest}").key

    # Tasks.

    def start(self, task: str, attempt: int) -> Record[Start]:
        return self._record(f"tasks/{task}/{attempt}.start")

    def verdict(self, task: str, attempt: int) -> Record[Verdict]:
        return self._record(f"tasks/{task}/{attempt}.verdict")

    def timing(self, task: str, attempt: int) -> Record[shapes.Timing]:
        """Replaced every few seconds while the attempt runs. The verdict then has the final one."""
        return self._record(f"tasks/{task}/{attempt}.timing")

    @property
    def alerts(self) -> RecordFolder[shapes.AttemptAlerts]:
        """By task, for those that have had one. Each is replaced whenever its alerts change."""
        return self._folder("alerts")

    def present_alerts(self) -> list[tuple[str, shapes.Alert]]:
        """Return the alerts of the attempts that are running, each with its task."""
        found = []
        for task, record in sorted(self.alerts.read_all().items()):
            if record["alerts"] and not self.verdict(task, record["attempt"]).exists():
                found += [(task, alert) for alert in record["alerts"]]
        return found

    def cards(self, task_id: str) -> RecordFolder[shapes.CardRecord]:
        """The cards of one rank, each named `ATTEMPT-NUMBER`."""
        return self._folder(f"cards/{task_id}")

    @property
    def logs_folder(self) -> str:
        return f"{self.folder}/logs"

    @property
    def log_archive_folder(self) -> str:
        return f"{self.folder}/log-archive"

    @property
    def metric_points_folder(self) -> str:
        return f"{self.folder}/metrics/points"

    @property
    def latest_metrics_folder(self) -> str:
        return f"{self.folder}/metrics/latest"

    def latest_metrics(self, task: str) -> RecordFolder[Latest]:
        """By attempt, for those that have logged metrics. See `store/metrics/`."""
        return RecordFolder(self.store, f"{self.latest_metrics_folder}/{task}")

    def metric_sources(self, task: str) -> RecordFolder[SeriesSources]:
        """By attempt, for those that have logged metrics. Each also has what the ones before it had."""
        return self._folder(f"metrics/sources/{task}")

    @property
    def checkpoints_folder(self) -> str:
        return f"{self.folder}/{CHECKPOINTS}"

    # A script's durable folders.

    @property
    def files_folder(self) -> str:
        return f"{self.folder}/files"

    @property
    def durable_folders(self) -> Record[DurableFolders]:
        return self._record("files/folders")

    @property
    def cuts(self) -> RecordFolder[dict[str, Any]]:
        """Each is a `Cut` with a list of files. See `store/cuts.py`."""
        return self._folder("files/cuts")

    @property
    def cut_objects_folder(self) -> str:
        return f"{self.files_folder}/data"

    @property
    def other_files(self) -> RecordFolder[dict[str, Any]]:
        """For each pod, a list of the files that it wrote outside the durable folders."""
        return self._folder("files/others")

    @property
    def other_objects_folder(self) -> str:
        return f"{self.files_folder}/other-data"

    @property
    def superseded(self) -> Record[shapes.Timestamp]:
        """When `gangflow gc` chose the run, and kept it only for the runs that went on from it."""
        return self._record("files/superseded")

    def snapshots(self, mirror: str) -> RecordFolder[dict[str, Any]]:
        """The `checkpoints` or the `output` of a script, as format 1 stored them."""
        return self._folder(f"mirrors/{mirror}/index")

    # Operations on the run.

    def register(self, run: Run) -> Run:
        """Write the run's own record unless it exists, and return the one that stands."""
        index.note(self.store, run, run["tags"])
        return self.run_record.claim(run)

    def finish(self, end: End) -> End:
        """Write the run's end unless it has one, and return the one that stands."""
        stands = self.end_record.claim(end)
        if not isinstance(self.store, FolderStore):
            with ignoring(StoreError):  # it is only a hint
                self.store.put(self.ended_key, b"")
        return stands

    def run(self) -> Run:
        """Return the run's own record. Most callers know that it exists; the others must test for None."""
        return cast(Run, self.run_record.read())

    def end(self) -> End | None:
        return self.end_record.read()

    def sweep(self) -> "RunRecords | None":
        """Return the sweep of which the run is one combination, if it is."""
        run = self.run_record.read()
        return RunRecords(self.store, *run["sweep"].split("/")) if run and "sweep" in run else None

    def origins(self) -> "Iterator[tuple[RunRecords, Run]]":
        """Yield this run, the one that it resumed, and so on. Runs that are set aside count too."""
        records = self
        while True:
            run = records.run_record.read() or records.set_aside.read()
            if not run:
                return
            yield records, run
            if not run["origin"]:
                return
            records = RunRecords(self.store, self.flow, run["origin"])

    def deferred_constants(self) -> dict[str, Ref] | None:
        """Return the class constants of a deployment's run, once its first task has recorded them."""
        record = self._constants.read()
        return record["values"] if record else None

    def claim_constants(self, values: Mapping[str, Ref]) -> dict[str, Ref]:
        """Record the class constants unless a task has, and return those that stand."""
        return self._constants.claim({"values": dict(values)})["values"]

    # Operations on tasks.

    def task_ids(self) -> list[str]:
        """List the tasks that have records. A gang counts as one task."""
        return self.store.folders(f"{self.folder}/tasks")

    def attempts_of(self, task: str) -> AttemptNumbers:
        """List the attempts of one task."""
        numbers = AttemptNumbers(set(), set())
        for name in self._folder(f"tasks/{task}").names():
            _add_attempt(numbers, name)
        return numbers

    def attempts_by_task(self) -> dict[str, AttemptNumbers]:
        """List the attempts of all tasks, with one request."""
        found: dict[str, AttemptNumbers] = {}
        for path in self._folder("tasks").names():
            task, _, name = path.partition("/")
            _add_attempt(found.setdefault(task, AttemptNumbers(set(), set())), name)
        return found

    def verdicts(self, task: str) -> list[Verdict]:
        """Return the task's verdicts, oldest first."""
        return self._verdicts(task, self.attempts_of(task))

    def begin(self, task: str, start: Start) -> bool:
        """Claim an attempt. Return False if another leader has begun it."""
        return self.start(task, start["attempt"]).claim(start) == start

    def conclude(self, task: str, verdict: Verdict) -> Verdict:
        """Return the verdict that stands for the attempt: this one, unless another was there first."""
        return self.verdict(task, verdict["attempt"]).claim(verdict)

    def abandon_open_attempt(self, spec: TaskSpec, cause: Cause) -> list[Verdict]:
        """End the attempt whose leader is gone, if there is one, and return all of the task's verdicts.

        The cause's `rank` is a slot, as a back end knows no more. The verdict gets the rank that the slot had.
        """
        task = spec["task"]
        numbers = self.attempts_of(task)
        verdicts = self._verdicts(task, numbers)
        if len(verdicts) in numbers.started:
            start = self.start(task, len(verdicts)).require()
            attempt_spec = resized(spec, len(start["members"]) // spec["nproc"])
            verdict = new_verdict(attempt_spec, len(verdicts), cause=_with_rank_of_slot(cause, start))
            if start.get("version"):  # the spec may be from before an update
                verdict["version"] = start["version"]
            timing = self._last_timing(task, start)
            if timing:
                verdict["timing"] = timing
            verdicts.append(self.conclude(task, verdict))
        return verdicts

    def _last_timing(self, task: str, start: Start) -> shapes.Timing | None:
        """Return what is stored of an attempt that has begun, or None if its leader keeps no timing."""
        timing = self.timing(task, start["attempt"]).read()
        if timing:
            return timing
        return shapes.first_timing(start) if "waiting" in start else None

    def open_attempts(self) -> dict[str, Start]:
        """Return, by task, the attempts that have begun and have no verdict."""
        found = {}
        for task, numbers in sorted(self.attempts_by_task().items()):
            unconcluded = numbers.started - numbers.concluded
            if unconcluded:
                found[task] = self.start(task, max(unconcluded)).require()
        return found

    @property
    def _constants(self) -> Record[shapes.Constants]:
        return self._record("constants")

    def _verdicts(self, task: str, numbers: AttemptNumbers) -> list[Verdict]:
        return [self.verdict(task, attempt).require() for attempt in sorted(numbers.concluded)]

    def _record(self, name: str) -> Record[Any]:
        return Record(self.store, f"{self.folder}/{name}")

    def _folder(self, name: str) -> RecordFolder[Any]:
        return RecordFolder(self.store, f"{self.folder}/{name}")


def _add_attempt(numbers: AttemptNumbers, record_name: str) -> None:
    match = _ATTEMPT_RECORD.fullmatch(record_name)
    if match:
        kind = numbers.started if match[2] == "start" else numbers.concluded
        kind.add(int(match[1]))


def _with_rank_of_slot(cause: Cause, start: Start) -> Cause:
    if "rank" not in cause or "slots" not in start:
        return cause
    translated = cause.copy()
    slot = translated.pop("rank")
    if slot in start["slots"]:
        translated["rank"] = start["slots"].index(slot)
    return translated


def new_verdict(
    spec: TaskSpec,
    attempt: int,
    results: Mapping[int, Result] | None = None,
    cause: Cause | None = None,
    bystanders: list[Cause] | None = None,
) -> Verdict:
    """Make an attempt's verdict. `results` is by rank, and only that of each node's first rank is kept."""
    verdict: Verdict = {
        "attempt": attempt,
        "time": time.time(),
        "results": [(results or {}).get(rank) for rank in range(0, spec["size"], spec["nproc"])],
        "cause": cause,
        "bystanders": bystanders or [],
        "lineage": spec["lineage"],
        "made_by": spec["run"],
    }
    if spec["program"].get("version"):
        verdict["version"] = spec["program"]["version"]
    if "call" in spec["work"] and results and not cause:
        verdict["values"] = [results[rank].get("value") if rank in results else None for rank in range(spec["size"])]
    return verdict


def new_run_id() -> str:
    return str(time.time_ns() // 1000)


def dry_run_bundle_key(run: Run) -> str:
    """Return what `--dry-run` shows for the key of a bundle, since it stores none."""
    return f"{FLOWS}/{run['flow']}/{run['id']}/bundle.json"


def run_of_key(key: str) -> str:
    """Return the run, as FLOW/ID, whose folder holds the key."""
    return "/".join(key.split("/")[1:3])
