"""The launcher's side of a script's durable folders: which they are, and what a run takes over from another."""

import copy
import os
import socket
from collections.abc import Sequence

from gangflow.core import debug
from gangflow.core.folders import CHECKPOINTS, Cut, Durable, Entries, Folder, innermost
from gangflow.core.gang import Role
from gangflow.core.records import Run
from gangflow.core.script import Script
from gangflow.exception import GangflowError
from gangflow.gang.backends import registry
from gangflow.gang.durable import history, others, reading
from gangflow.store import lookup, snapshots
from gangflow.store.commands import on_run
from gangflow.store.cuts import INLINE, Cuts, State, in_parallel, read_object
from gangflow.store.runs import RunRecords


class ScriptFolders:
    """The folders of `--output` and `--checkpoint-dir`, and the one that every script has for its checkpoints."""

    def __init__(self, script: Script, roles: Sequence[Role]) -> None:
        self._script = script
        self._roles = roles
        self.is_code_shipped = registry.for_roles(roles).is_code_shipped
        self.notices: list[str] = []
        self.paths: list[str] = []  # as the user gave them
        self.outputs: dict[str, str] = {}  # the same, by name
        self.origin: RunRecords | None = None
        self._folders: dict[str, Folder] = {CHECKPOINTS: {"name": CHECKPOINTS, "is_output": False}}
        for path in _listed(script.output):
            self.outputs[self._add("--output", path, is_output=True)] = self._here(path)
        for path in _listed(script.checkpoint_dir):
            self._add("--checkpoint-dir", path, is_output=False)
        if script.resume and script.from_run:
            raise GangflowError("--resume and --from both name the run to start from. Keep one.")
        if self.is_code_shipped and not (script.resume or script.from_run or script.include):
            for name, path in self.outputs.items():
                if name != "." and os.path.isdir(path) and any(it[0] != "." for it in os.listdir(path)):
                    self.notices.append(
                        f"The pods do not get what is in {path} here. To send it, add --include {path}."
                    )

    def spec(self) -> Durable:
        return {
            "folders": list(self._folders.values()),
            "claims": self._claims(),
            "has_origin": self.origin is not None,
        }

    def inherit(self, records: RunRecords, run: Run, user: str) -> None:
        """Give the run the states of the one that it goes on from. Their files are referred to, not copied."""
        self._inherit(records, run, user)
        if len(self._folders) > 1:
            where = None if self.is_code_shipped else [socket.gethostname(), os.getcwd()]
            records.durable_folders.overwrite({"folders": list(self._folders.values()), "where": where})

    def _inherit(self, records: RunRecords, run: Run, user: str) -> None:
        cuts = Cuts(records)
        if self._script.from_run:
            self.origin = lookup.own_run(records.store, self._script.from_run, user)
        elif run["origin"]:
            self.origin = RunRecords(records.store, records.flow, run["origin"])
        if self._script.resume and records.run():  # it goes on under its own id
            self.origin = records
        if not self.origin:
            return
        debug.log("The folders of run %s start from those of %s", records, self.origin)
        kind = self.origin.run()["kind"]
        if kind != "script":
            raise GangflowError(f"--from takes a script's run, and {self.origin} is a {kind}'s. Name another.")
        origin = self.origin
        is_live = origin is not records and not origin.end()
        states = reading.retrying(lambda: [_copied(it, cuts) if is_live else it for it in self._states_of(origin)])
        self._take_folders(states)
        if self.origin is records and cuts.names():
            return
        if self._script.from_run and not any(state.entries for state in states):
            listing = on_run(self.origin, "ls")
            raise GangflowError(f"Run {self.origin} has no stored folders to start from. {listing} shows its files.")
        verdicts = self.origin.verdicts(self.origin.flow)
        for number, state in enumerate(reversed(states)):
            failures = 0 if self._script.from_run else history.failures_after(state, verdicts)
            cut: Cut = {**state.cut, "attempt": -1, "failures": failures, "folders": self.spec()["folders"]}
            if "sweep" in origin.run() and "sweep" not in run:
                cut["host"] = ""  # its folders lay in other places here, so no file here is from that run
            cuts.write(f"0-{number}", cut, state.entries, state.keys)

    def _states_of(self, origin: RunRecords) -> list[State]:
        """Return the origin's states, best first. A folder that it did not name comes from its working folder."""
        states = history.restorable(Cuts(origin).all())
        if not states:
            states = list(filter(None, [snapshots.read(origin, next(iter(self.outputs), "output"))]))
        named = [folder["name"] for state in states[:1] for folder in state.cut["folders"]]
        unnamed: Entries = {
            name: entry
            for name, entry in others.read(origin).items()
            if innermost(name, self._folders) and not innermost(name, named)
        }
        if unnamed and not states:
            return [snapshots.state_of(unnamed, [])]
        states = states[:1] if self._script.from_run else states
        return [state._replace(entries={**unnamed, **state.entries}) for state in states]

    def _take_folders(self, states: list[State]) -> None:
        """Add the origin's folders, which are restored where they were even if this command does not name them."""
        for folder in states[0].cut["folders"] if states else ():
            name = folder["name"]
            if innermost(name, self._folders) or not any(innermost(each, [name]) for each in states[0].entries):
                continue
            if self.is_code_shipped or not (os.path.isabs(name) or name.startswith("..")):
                self._add("--checkpoint-dir", name, is_output=False)
            else:
                self.notices.append(f"Run {self.origin} also has {name}. To restore it, add --checkpoint-dir {name}.")

    def _add(self, option: str, path: str, is_output: bool) -> str:
        """Check and add a folder, and return its name."""
        if not path or "\0" in path:
            raise GangflowError(f"{option} takes the path of a folder, as in {option} out.")
        is_here = is_output or not self.is_code_shipped
        if is_here and os.path.lexists(self._here(path)) and not os.path.isdir(self._here(path)):
            raise GangflowError(f"{option} {path} is a file. Name a folder.")
        name = self._name(path)
        if name == "/" or name.partition("/")[0] == CHECKPOINTS:
            raise GangflowError(f"{option} cannot be {path}. Name a folder of the script's own, such as out.")
        self._folders.setdefault(name, {"name": name, "is_output": is_output})
        self.paths.append(path)
        return name

    def _name(self, path: str) -> str:
        """Return a folder's path as its ranks have it, which is relative if it lies in the working folder."""
        is_outside = os.path.relpath(path).split(os.sep)[0] == os.pardir
        return os.path.normpath(path) if is_outside else os.path.relpath(path)

    def _here(self, path: str) -> str:
        """Return a folder's path on this machine."""
        return path

    def _claims(self) -> list[str]:
        """Return the paths at which every role mounts the same part of the same claim."""
        if not self._roles[0].pod:
            return []
        from gangflow.gang.backends.kubernetes.render_pod import STORE

        pods = [role.pod for role in self._roles if role.pod]
        shared = [
            mount["mountPath"]
            for claim, mount in pods[0].persistent_volume_claims.items()
            if all(pod.persistent_volume_claims.get(claim) == mount for pod in pods)
        ]
        return [*shared, STORE] if pods[0].store_claim else shared


def _copied(state: State, cuts: Cuts) -> State:
    """Return the state with copies of its objects in this run, since a run that is still going deletes old ones."""
    store = cuts.records.store
    entries = copy.deepcopy(state.entries)
    pieces = [piece for entry in entries.values() for piece in entry.get("pieces", ())]
    moved = {key: cuts.objects.key(key.rpartition("/")[2]) for _, _, key, _ in pieces if not key.startswith(INLINE)}
    missing = [key for key in moved if not store.exists(moved[key])]
    in_parallel(lambda key: store.put(moved[key], read_object(store, key)), missing)
    for entry in entries.values():
        if "pieces" in entry:
            entry["pieces"] = [(digest, size, moved.get(key, key), at) for digest, size, key, at in entry["pieces"]]
    return state._replace(entries=entries, keys=set())


def _listed(paths: str | Sequence[str] | None) -> list[str]:
    if isinstance(paths, str | os.PathLike):
        return [os.fspath(paths)]
    return [os.fspath(path) for path in paths or ()]
