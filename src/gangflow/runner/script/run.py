"""A run of a script: its one gang, and its output folders on this machine."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from gangflow.core import debug
from gangflow.core.events import Event
from gangflow.core.folders import describe
from gangflow.core.gang import Gang, StoreAddress
from gangflow.core.records import End, LaunchRecord
from gangflow.core.script import Script
from gangflow.core.settings import Settings
from gangflow.exception import GangflowError, StoreError
from gangflow.gang import policy
from gangflow.gang.backends import registry
from gangflow.gang.backends.local.spawner import AgentSpawner
from gangflow.gang.durable.reading import OutputCopy
from gangflow.runner.api import Listener
from gangflow.runner.code.left_out import explaining
from gangflow.runner.envs import keep_locks
from gangflow.runner.launch import Launch
from gangflow.runner.lifecycle import Failed, new_run
from gangflow.runner.record import Recorder
from gangflow.runner.script import resume, source
from gangflow.runner.script.folders import ScriptFolders
from gangflow.runner.script.plan import ScriptPlan
from gangflow.runner.script.retries import RetryRecorder
from gangflow.store import code_versions, tags
from gangflow.store.commands import on_run
from gangflow.store.lease import Lease
from gangflow.store.location import open_checked
from gangflow.store.runs import RunRecords

if TYPE_CHECKING:
    from gangflow.runner.sending import Sending

_FOLLOWING_SECONDS = 0.5


class ScriptRun:
    """One run of a script, as a `Workload`. Making one plans the run, and touches no store."""

    def __init__(self, script: Script, settings: Settings, address: StoreAddress, is_unattended: bool = False) -> None:
        """`is_unattended` says that it will have no launcher."""
        self.script = script
        self.settings = settings
        self.address = address
        self._is_unattended = is_unattended
        self._lease: Lease | None = None  # that of a run which is taken over
        self.repeated: resume.Repeated | None = None
        self._retries: RetryRecorder | None = None
        self.plan = self._plan()
        self.run = new_run(self.plan.name, "script", settings)
        self.run["tags"] = tags.checked([script.tags] if isinstance(script.tags, str) else script.tags)
        self.run["local"] = not registry.for_roles(self.plan.roles).is_code_shipped
        self.run["asked"] = {self.plan.name: self.plan.resource_requests()}
        self.gang = self.plan.gang(self.run, address)  # `store` replaces it with the one that can run

    @property
    def notices(self) -> list[str]:
        return [*self.plan.notices, *self.plan.folders.notices]

    def sending(self) -> "Sending":
        """Choose the files that go to pods."""
        from gangflow.runner.sending import Sending  # a local run does not pay for the import

        return Sending(self.plan.request(), self.plan.editables())

    def store(self, listener: Listener) -> None:
        """Settle `--resume`, and store the first state of the folders, the code and the locks of packages."""
        plan = self.plan
        sending = None if self.run["local"] else self.sending()
        started = self._launch_record()
        started["mode"] = "detached" if self._is_unattended else "attached"
        if self.repeated:
            self.repeated.keep_masks(started)
        self.run["launch"] = started
        debug.log("The store is %s", self.address["url"])
        store = open_checked(self.address)
        may_adopt = not self._is_unattended
        self.run, self._lease = resume.run_to_launch(
            store, self.script, plan.roles, self.run, self.settings, listener.emit, may_adopt, self.repeated
        )
        self.records = RunRecords(store, self.run["flow"], self.run["id"])
        plan.folders.inherit(self.records, self.run, self.settings.user())
        if self.script.from_run:  # a bare name would mean another run later
            started["options"]["from_run"] = str(plan.folders.origin)
        if self.repeated:
            keep_locks(self.repeated.records, self.records)
        layout = None
        if sending:
            pods = [role.pod for role in plan.roles if role.pod]
            code, layout = sending.store(self.records, pods, listener)
            self.run["code"] = code
            started["code"] = sending.described(code, layout)
        plan.lock_packages(self.records, listener.emit)
        self.gang = plan.gang(self.run, self.address, layout)
        source.record(self.records, self.run, started, self.script, plan, sending)
        if self._lease:  # these files are newer than any update of the run
            self.gang.assignment["program"]["version"] = self.records.code_versions.last_number()

    def prepare(self, listener: Listener, resources: contextlib.ExitStack) -> None:
        # First, since it forks this process, and the store starts threads.
        self._spawner = resources.enter_context(contextlib.closing(AgentSpawner(is_for_scripts=True)))
        self.store(listener)
        if self.run["local"]:
            self._retries = resources.enter_context(contextlib.closing(RetryRecorder(self.records)))

    async def launch(self, listener: Listener) -> End:
        where = "here" if self.run["local"] else "in pods"
        task = self.gang.assignment
        debug.log("%s runs %s as %d ranks, with the policy %s", self.plan.name, where, task["size"], task["policy"])
        watch = listener.prepared(self.records, self.run)

        def emit(event: Event) -> None:
            if self._retries:
                self._retries.hear(event)
            listener.emit(event)

        launch = Launch(self.records, self.run, self._spawner, self.settings, emit, self._lease, watch)

        async def work() -> None:
            listener.started(self.records)
            await run_script(launch, self.gang, self.plan.folders)

        samples = [] if self.run["local"] else [self.gang]
        return await launch.run(samples, self.notices, work)

    def _launch_record(self) -> LaunchRecord:
        return Recorder(self.settings, self.plan.file, not self.run["local"], self.script).of_script(self.script)

    def _plan(self) -> ScriptPlan:
        return ScriptPlan(self.script, self.settings)


async def run_script(launch: Launch, gang: Gang, folders: ScriptFolders | None = None) -> None:
    """Run a script's gang, and bring back the output of its `folders`. Raises `Failed` if it fails for good."""
    layout = gang.assignment["program"].get("layout")
    with explaining(launch.records, layout, is_launcher=launch.is_attended), launch.failing_if_held():
        await _run_gang(launch, gang, folders)


async def _run_gang(launch: Launch, gang: Gang, folders: ScriptFolders | None) -> None:
    records = launch.records
    assignment = gang.assignment
    loop = asyncio.get_running_loop()
    verdicts = await asyncio.to_thread(records.verdicts, assignment["task"])
    updated = await asyncio.to_thread(code_versions.newest, records, assignment) if verdicts else assignment
    if launch.is_attended and policy.has_run_out(verdicts, updated["policy"]):
        assignment["policy"]["since"] = len(verdicts)  # it failed for good with no launcher, and gets a new budget

    def say(text: str) -> None:
        loop.call_soon_threadsafe(launch.emit, Event(kind="notice", text=text))

    follower = None
    if folders and folders.is_code_shipped and folders.outputs:
        follower = OutputFollower(records, folders.outputs, say, folders.origin)
    try:
        verdict = verdicts[-1] if verdicts and not verdicts[-1]["cause"] else await launch.run_gang(gang)
    finally:
        if follower:
            with contextlib.closing(follower):  # or Ctrl-C would wait for a long copy
                await asyncio.to_thread(follower.finish)
    if verdict["cause"]:
        raise Failed.by(verdict, assignment)
    launch.emit({"kind": "finished", "task": assignment["task"], "verdict": verdict})


def output_command(records: RunRecords) -> str:
    """Return the command that fetches a run's output into a new folder, for a sentence."""
    return on_run(records, "attach", "--output", f"{records.flow}-{records.id}-output")


class OutputFollower:
    """Keeps folders on this machine up to date with a run's output folders, from a thread."""

    def __init__(
        self, records: RunRecords, paths: Mapping[str, str], say: Callable[[str], None], origin: RunRecords | None
    ) -> None:
        self._records = records
        self._say = say
        self._where = ", ".join(paths.values())
        self._copy = OutputCopy(records, paths, origin)
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Bring the last state of a run whose ranks have ended."""
        self._is_over.set()
        self._thread.join()
        try:
            self._update(has_ended=True)
        except (StoreError, OSError) as error:
            fix = f"Mend that, and fetch them with {output_command(self._records)}"
            raise GangflowError(f"The run's files could not be brought to {self._where}: {error}. {fix}.") from None
        self._say(f"{describe(self._copy.entries)} came back to {self._where}.")

    def close(self) -> None:
        self._is_over.set()
        self._copy.cancel()

    def _follow(self) -> None:
        while not self._is_over.wait(_FOLLOWING_SECONDS):
            try:
                self._update(has_ended=False)
            except (StoreError, OSError) as error:
                if not self._is_over.is_set():
                    self._say(f"{self._where} here is not up to date: {error}")

    def _update(self, has_ended: bool) -> None:
        for text in self._copy.update(has_ended):
            self._say(text)
