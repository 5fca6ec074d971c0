"""A sweep as a `Workload`, with this process as the launcher of all its combinations."""

import asyncio
import contextlib
import os
import shutil
from collections.abc import AsyncIterator
from pathlib import Path

from gangflow.core.debug import ignoring
from gangflow.core.events import Event, Rank, Watch
from gangflow.core.gang import Gang, Layout, StoreAddress
from gangflow.core.records import End
from gangflow.core.script import Script
from gangflow.core.settings import Settings
from gangflow.exception import GangflowError
from gangflow.gang.backends.local.gpus import visible_gpus
from gangflow.gang.backends.local.spawner import AgentSpawner
from gangflow.runner.api import Listener
from gangflow.runner.code import git
from gangflow.runner.code.listing import included_paths, is_under
from gangflow.runner.launch import RELAYED, Launch
from gangflow.runner.lifecycle import STOPPING
from gangflow.runner.script import resume
from gangflow.runner.sending import shown
from gangflow.runner.sweep import gpus
from gangflow.runner.sweep.plan import SweepPlan
from gangflow.runner.sweep.schedule import Scheduler, Sweep, Turn, run_combination
from gangflow.runner.sweep.working_copy import Shared, WorkingCopy
from gangflow.store.blobs import Blobs
from gangflow.store.commands import on_run
from gangflow.store.runs import RunRecords

_MAX_NAMED = 3


class SweepRun:
    """One run of a sweep. Its listener hears all combinations, each as a task that is named by its values."""

    def __init__(self, script: Script, settings: Settings, address: StoreAddress, is_unattended: bool = False) -> None:
        """`is_unattended` says that it will have no launcher."""
        self.plan = SweepPlan(script, settings, address, is_unattended)
        self.run = self.plan.run
        self.repeated: resume.Repeated | None = None
        self._devices: list[list[str]] = []  # by worker

    def store(self, listener: Listener) -> Sweep:
        """Store what all combinations need, and return those that are to run."""
        sweep = self.plan.store(listener, self.repeated)
        self.run = self.plan.run
        self.records = self.plan.records
        return sweep

    def prepare(self, listener: Listener, resources: contextlib.ExitStack) -> None:
        self._sweep = self.store(listener)
        places = [place for each in self.plan.combinations for place in each.places.values()]
        self._shared = Shared([*places, self.records.store.url, *included_paths(self.plan.whole.plan.include)])
        self._kept = Path(f"sweep-{self.run['id']}")
        if self.run["local"]:
            self._divide_gpus()
            resources.callback(self._remove_if_empty)

    async def launch(self, listener: Listener) -> End:
        records = self.plan.records
        self._emit = listener.emit
        self._watch = listener.prepared(records, self.run, self._sweep.max_workers)
        launch = Launch(records, self.run, None, self.plan.settings, listener.emit, None)

        async def work() -> None:
            listener.started(records)
            for label, finished in self.plan.finished.items():
                listener.emit({"kind": "reused", "task": label, "verdict": finished.verdicts(finished.flow)[-1]})
            await Scheduler(launch, self._sweep, self._run_one).run()

        return await launch.run(self._sweep.samples(), self.plan.notices, work)

    def _divide_gpus(self) -> None:
        devices = visible_gpus()
        shares = gpus.divide(devices, [each.gang for each in self._sweep.planned], self._sweep.max_workers)
        if shares.workers < min(self._sweep.max_workers, len(self._sweep.planned)):
            self.plan.notices.append(
                f"Combinations share no GPU, so this machine's {len(devices)} let {shares.workers} run at a time. "
                "For a script that needs none, add --env CUDA_VISIBLE_DEVICES=."
            )
        self._sweep = self._sweep._replace(max_workers=shares.workers)
        self._devices = shares.devices

    async def _run_one(self, turn: Turn) -> None:
        label, run, gang, _ = turn.planned
        script_run = self.plan.runs[label]

        def emit(event: Event) -> None:
            named = labelled(event, label, turn.records)
            if named:
                self._emit(named)

        async with contextlib.AsyncExitStack() as stack:
            spawner = None
            if run["local"]:
                gang = await stack.enter_async_context(self._in_working_copy(label, gang))
                spawner = stack.enter_context(contextlib.closing(AgentSpawner()))
            else:
                await asyncio.to_thread(resume.record, turn.records, script_run.script, script_run.plan.roles)
            devices = self._devices[turn.worker] if self._devices else None
            watch = self._watch_of(label)
            launch = Launch(turn.records, run, spawner, self.plan.settings, emit, turn.lease, watch, gpus=devices)
            await run_combination(launch, gang, turn, script_run.plan.folders, check=self._shared.check)

    def _watch_of(self, label: str) -> Watch | None:
        watch = self._watch

        def labelled_watch(task: str, ranks: list[Rank]) -> None:
            assert watch
            watch(label, ranks)

        return labelled_watch if watch else None

    @contextlib.asynccontextmanager
    async def _in_working_copy(self, label: str, gang: Gang) -> AsyncIterator[Gang]:
        """Yield the gang as it runs in a copy of its own, and afterwards keep what it has written there."""
        combination = next(each for each in self.plan.combinations if each.label == label)
        code = self.run["launch"]["code"]
        assert code
        keep_in = self._kept / combination.folder

        def make() -> WorkingCopy:
            self._shared.check()
            archive = b"".join(Blobs(self.plan.records.store).read(code["package"]))
            self._kept.mkdir(exist_ok=True)
            if git.is_installed():  # without git, no later run could read such a file
                (self._kept / ".gitignore").write_text("*\n")
            return WorkingCopy(archive, code["root"], combination.places, keep_in, self._shared)

        try:
            copy = await asyncio.to_thread(make)
        except OSError as error:
            raise GangflowError(f"Its working folder cannot be made: {error}. Mend that, and resume.") from None
        try:
            yield self._placed(label, gang, copy.root, code["root"])
        finally:
            await self._close(copy, keep_in)

    def _placed(self, label: str, gang: Gang, root: str, original: str) -> Gang:
        """Return the gang with its working folder, its script and its imports below the copy's `root`."""
        plan = self.plan.runs[label].plan

        def place(path: str) -> str:
            return os.path.relpath(path, original) if is_under(path, [original]) else path

        layout: Layout = {
            "root": root,
            "folder": place(os.getcwd()),
            "file": "",
            "imports": plan.editables().imports(place),
            "included": None,
            "aliases": {},
            "left_out": None,
        }
        task = gang.assignment.copy()
        task["program"] = {**task["program"], "layout": layout}
        if plan.file and plan.file.is_absolute():
            inside = os.path.join(root, place(os.path.realpath(plan.file)))
            command = [inside if Path(word) == plan.file else word for word in task["work"]["command"]]
            task["work"] = {**task["work"], "command": command}
        return gang._replace(assignment=task)

    def _remove_if_empty(self) -> None:
        with ignoring(OSError):
            if set(os.listdir(self._kept)) <= {".gitignore"}:
                shutil.rmtree(self._kept)

    async def _close(self, copy: WorkingCopy, keep_in: Path) -> None:
        try:
            names = await asyncio.to_thread(copy.close)
        except OSError as error:
            self._emit({"kind": "notice", "text": f"Files stay in {copy.root}, as they cannot be moved here: {error}"})
            return
        if names:
            more = f" and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else ""
            listed = ", ".join(map(shown, names[:_MAX_NAMED]))
            self._emit({"kind": "notice", "text": f"Kept {listed}{more} in {keep_in}."})


def labelled(event: Event, label: str, records: RunRecords) -> Event | None:
    """Return a combination's event as that of one task of the sweep, or None if the sweep does not show it."""
    if event["kind"] == "held":
        return {"kind": "notice", "task": label, "text": f"It has failed, and is held. See {on_run(records, 'why')}."}
    if event["kind"] == "debugger":
        return {"kind": "notice", "task": label, "text": f"A rank waits in the debugger: {on_run(records, 'debug')}."}
    if event["kind"] == "finished" or event.get("text") in (STOPPING, RELAYED):
        return None  # the sweep says it
    return {**event, "task": label} if "task" in event else {**event, "text": f"[{label}] {event['text']}"}
