"""Plans a sweep: checks every combination, and stores all that they need before the first one starts."""

import os
import re

from gangflow.core import values
from gangflow.core.gang import StoreAddress
from gangflow.core.records import LaunchRecord, Run
from gangflow.core.script import Script
from gangflow.core.settings import Settings
from gangflow.exception import GangflowError
from gangflow.runner import lifecycle, record
from gangflow.runner.api import Listener, Origin
from gangflow.runner.code.code_package import choose
from gangflow.runner.script import resume, source
from gangflow.runner.script.names import name_of
from gangflow.runner.script.run import ScriptRun
from gangflow.runner.sweep import changes, credentials, grid, members
from gangflow.runner.sweep.grid import Combination
from gangflow.runner.sweep.schedule import Planned, Sweep
from gangflow.store import fetching, lookup
from gangflow.store.blobs import Blobs
from gangflow.store.commands import on_run
from gangflow.store.lease import Lease
from gangflow.store.location import open_checked
from gangflow.store.runs import RunRecords, new_run_id

_UNCOPIED = "An edit of any other file reaches the combinations that start later."
_SUFFIX = "_sweep"
_LONGEST_NAME = 60
# Copied along with the code when a local project is too large to be copied whole.
_CONFIGS = (".sh", ".yaml", ".yml", ".json", ".toml", ".cfg", ".ini", ".gin")


class SweepPlan:
    """A sweep's own run, and those of its combinations. Making one checks them all, and touches no store."""

    def __init__(self, script: Script, settings: Settings, address: StoreAddress, is_unattended: bool = False) -> None:
        self._grid = grid.checked(script.sweep)
        credentials.refuse(script, self._grid)
        self.script = script._replace(sweep=self._grid)
        self.settings = settings
        self._address = address
        self._is_unattended = is_unattended
        try:
            self.max_workers = values.at_least_one(1 if script.max_workers is None else script.max_workers)
        except ValueError as error:
            raise GangflowError(f"--max-workers: {error}") from None
        run_id = new_run_id()  # before those of its combinations
        self.combinations = grid.combinations(script, self._grid)
        self.runs = {each.label: ScriptRun(each.script, settings, address, is_unattended) for each in self.combinations}
        if len({str(each.plan.file) for each in self.runs.values()}) > 1:
            raise GangflowError("All combinations run one script. Sweep over an argument by which it chooses the work.")
        self.whole = self._whole()
        self.run: Run = self.whole.run
        self.run["id"] = run_id
        self.run["kind"] = "sweep"
        self.run["asked"] = {}
        self.finished: dict[str, RunRecords] = {}  # by label, the runs that succeeded under an earlier sweep
        self.notices = list(dict.fromkeys(text for each in self.runs.values() for text in each.notices))

    def _whole(self) -> ScriptRun:
        """Return the run that stores the code for all. It has every durable folder, so that none is taken for code."""
        first = self.combinations[0].script
        folders = sorted({path for each in self.combinations for path in each.places})
        given = re.sub(r"\W*\{[^{}]*\}\W*", "_", self.script.name or "").strip("_")
        name = name_of([str(word) for word in self.script.command], given or None)
        name = name[: _LONGEST_NAME - len(_SUFFIX)] + _SUFFIX
        script = first._replace(name=name, tags=self.script.tags, output=None, checkpoint_dir=folders, from_run=None)
        return ScriptRun(script, self.settings, self._address, is_unattended=True)

    def store(self, listener: Listener, repeated: resume.Repeated | None) -> Sweep:
        """Settle `--resume`, store the code and each combination's first state, and return what is to run."""
        origin = self._origin()
        self._repeated = repeated
        self.whole.repeated = repeated
        self.whole.store(listener)
        self.records = self.whole.records
        self.run = self.whole.run
        if self.run["local"]:
            self._store_local_code()
        self.run["launch"] = self._launch_record(self.script, repeated)
        earlier = self._take_over(origin, listener) if origin else {}
        root = [*origin.records.origins()][-1][0].id if origin else self.records.id
        self.run["system_tags"].append(f"sweep:{root}")

        def store_one(combination: Combination) -> Planned | None:
            return self._store_one(combination, earlier.get(members.key_of(combination.values)), listener)

        planned = list(filter(None, fetching.in_threads(store_one, self.combinations, fetching.AT_ONCE)))
        names = {label: str(records) for label, records in self.finished.items()}
        names |= {each.label: f"{each.run['flow']}/{each.run['id']}" for each in planned}
        self.records.combinations.overwrite(
            {
                "combinations": [
                    {"values": it.values, "run": names[it.label], "folder": it.folder} for it in self.combinations
                ],
                "digests": changes.digests(self.script, self.records),
            }
        )
        if origin:
            lifecycle.end_unattended(origin.records)
        return Sweep(planned, self.max_workers)

    def _origin(self) -> Origin | None:
        """Return the sweep that is resumed. Raises if something still drives it."""
        if not self.script.resume:
            return None
        records = lookup.own_run(open_checked(self._address), self.script.resume, self.run["user"])
        if records.run()["kind"] != "sweep" or records.flow != self.run["flow"]:
            raise GangflowError(f"--resume {records} is not a run of {self.run['flow']}. Name the sweep's own run.")
        origin = Origin(records)
        if not origin.has_ended:
            origin.take_over()
        return origin

    def _take_over(self, origin: Origin, listener: Listener) -> dict[members.Key, RunRecords]:
        """Return the earlier run of each combination. Of those that have not ended, only the ones in pods go on.

        The run of another command is left out, so its combination starts afresh.
        """
        self.run["origin"] = origin.records.id
        earlier: dict[members.Key, RunRecords] = {}
        wanted = {members.key_of(each.values): each for each in self.combinations}

        def settle(records: RunRecords) -> None:
            if not records.end() and not records.sites.names():
                Lease.take(records)
                lifecycle.end_unattended(records)

        for sweep, runs in members.latest(origin.records):
            fetching.each(self.records.store, settle, runs.values())
            again = {key: records for key, records in runs.items() if key in wanted}
            changed = " and ".join(changes.since(sweep, self.script, self._repeated)) if again else ""
            if not changed:
                earlier |= again
                continue
            if not all(fetching.each(self.records.store, RunRecords.end, again.values())):
                raise GangflowError(
                    f"This command differs from that of {sweep} in {changed}, and that still has a gang in pods. "
                    f"Adopt it with {on_run(sweep, 'resume')}, or end it first with {on_run(sweep, 'stop')}."
                )
            self.notices.append(f"This command differs from that of {sweep} in {changed}, so its runs start afresh.")
            for key, records in again.items() if self.run["local"] else ():
                self._set_aside(wanted[key], records)
        if earlier and _code_of(origin.run) != _code_of(self.run):
            self.notices.append(f"The files have changed since run {origin.records}. What has succeeded there is kept.")
        return earlier

    def _set_aside(self, combination: Combination, earlier: RunRecords) -> None:
        """Rename a local combination's durable folders, or its script would go on from what is in them."""
        for place in sorted(map(os.path.normpath, combination.places.values())):
            if os.path.isdir(place) and os.listdir(place):
                aside = f"{place}.{earlier.id}"
                try:
                    os.rename(place, aside)
                except OSError as error:
                    raise GangflowError(f"{place} has the files of run {earlier}: {error}. Move them away.") from None
                self.notices.append(f"The files of run {earlier} are now in {aside}.")

    def _store_local_code(self) -> None:
        """Store the files that each combination gets a copy of."""
        first = self.records.code_versions[0]
        version = first.require()
        try:
            package = choose(source.request_of(version["source"])._replace(suffixes=_CONFIGS))
            archive = package.archive()
        except GangflowError as error:
            if not version["code"]:
                raise
            self.notices.append(f"{error} Only the files beside the script are copied. {_UNCOPIED}")
            return
        code = Blobs(self.records.store).write([archive])
        imported = [os.path.abspath(it) for it in os.environ.get("PYTHONPATH", "").split(os.pathsep) if it]
        self.run["launch"]["code"] = record.stored_code(package, code, imported, None, is_sent=False)
        first.overwrite({**version, "code": code})
        if package.too_large and package.too_large.folders != package.choice.folders:
            copied = " and ".join(map(os.path.relpath, package.choice.folders)) or "the script"
            self.notices.append(f"The project is too large, so only {copied} is copied. {_UNCOPIED} See --exclude.")

    def _launch_record(self, script: Script, repeated: resume.Repeated | None) -> LaunchRecord:
        """Return the record of the sweep or of a combination. All have one commit, and one code."""
        # A variable that is only a placeholder is no secret, and need not be asked for when the sweep is resumed.
        swept = {name: it for name, it in self.script.env.items() if grid.is_placeholder(str(it), self._grid)}
        private = script._replace(env={name: it for name, it in script.env.items() if name not in swept})
        recorder = record.Recorder(self.settings, None, not self.run["local"], private, like=self.run["launch"])
        made = recorder.of_script(private if script.sweep else script)
        made["mode"] = "detached" if self._is_unattended else "attached"
        if script.sweep and swept:
            made["options"].setdefault("env", {}).update(swept)
        if repeated:
            repeated.keep_masks(made)
        return made

    def _store_one(self, combination: Combination, earlier: RunRecords | None, listener: Listener) -> Planned | None:
        """Store a combination's first state, and return its plan. Return None if it has succeeded before."""
        end = earlier.end() if earlier else None
        if earlier and end and end["state"] == "succeeded":
            self.finished[combination.label] = earlier
            return None
        script_run = self.runs[combination.label]
        if earlier:
            script = combination.script._replace(resume=str(earlier), from_run=None)
            script_run = ScriptRun(script, self.settings, self._address, self._is_unattended)
            script_run.run["id"] = self.runs[combination.label].run["id"]  # which were made in order
            self.runs[combination.label] = script_run
        plan = script_run.plan
        run = script_run.run
        run["sweep"] = str(self.records)
        run["system_tags"] = list(self.run["system_tags"])
        run["combination"] = combination.values
        repeated = self._repeated and _repeated_by(self._repeated, combination)
        run["launch"] = self._launch_record(combination.script, repeated)
        run["code"] = self.run["code"]
        store = self.records.store
        lease = None
        if earlier:
            may_adopt = not self._is_unattended and not end
            run, lease = resume.run_to_launch(
                store, script_run.script, plan.roles, run, self.settings, listener.emit, may_adopt, repeated
            )
        if lease:
            lease.release()  # until its turn, which is the first
        records = RunRecords(store, run["flow"], run["id"])
        plan.folders.inherit(records, run, self.settings.user())
        if script_run.script.from_run:  # a bare name would mean another run later
            run["launch"]["options"]["from_run"] = str(plan.folders.origin)
            if script_run.script.from_run == self.script.from_run:
                self.run["launch"]["options"]["from_run"] = str(plan.folders.origin)
        plan.folders.outputs = {name: combination.places[path] for name, path in plan.folders.outputs.items()}
        self._share_code(records)
        layout = None if run["local"] else self.whole.gang.assignment["program"].get("layout")
        return Planned(combination.label, run, plan.gang(run, self._address, layout), is_adopted=bool(lease))

    def _share_code(self, records: RunRecords) -> None:
        """Give a combination the sweep's records of code and packages, so that it is whole without the sweep."""
        records.code_versions[0].create(self.records.code_versions[0].require())
        for name, sent in self.records.sent.read_all().items():
            records.sent[name].create(sent)
        for name, lock in self.records.packages.read_all().items():
            records.packages[name].create(lock)


def _repeated_by(repeated: resume.Repeated, combination: Combination) -> resume.Repeated:
    """Return what one combination repeats of a sweep that is started again."""
    values = combination.values
    launch = repeated.launch.copy()
    words = launch["command"]
    launch["command"] = grid.filled(words, values)
    launch["masked"] = []
    for place in (place.copy() for place in repeated.launch["masked"] if place["path"][0] == "command"):
        place["offset"] = len(grid.filled(words[int(place["path"][1])][: place["offset"]], values))
        launch["masked"].append(place)
    return repeated._replace(launch=launch, script=grid.script_for(repeated.script, values))


def _code_of(run: Run) -> str | None:
    code = run["launch"]["code"]
    return code["package"]["sha"] if code else None
