"""The leader's part in readying the slots that run no rank just now: spares, replacements, and those that wait.

It passes on the notes on a task's late import, with which an agent that has not run the task starts a standby, and it
tells the spares of each new checkpoint. Every message here only saves time, so none is answered or repeated.
"""

from collections.abc import Iterable

from gangflow.core.gang import TaskSpec
from gangflow.gang import protocol
from gangflow.gang.leader.membership import Slot


class Preloader:
    """Readies slots for one task after another."""

    def __init__(self, is_remote: bool) -> None:
        self._is_remote = is_remote  # or else all slots share one disk
        self._task_spec: TaskSpec | None = None
        self._slots: list[Slot] = []  # with the successors
        self._spares: set[Slot] = set()
        self._notes: protocol.LateNotes | None = None
        self._fetch: protocol.FetchCheckpoint | None = None  # for the latest checkpoint

    def begin(self, task_spec: TaskSpec) -> None:
        """Turn to a task."""
        self._task_spec = task_spec
        self._spares = set()
        self._notes = None
        self._fetch = None if "durable" in task_spec["work"] else {"op": "fetch_checkpoint", "cut": None}
        for slot in self._slots:
            self.on_notes(slot.hello["late_notes"])

    def on_connected(self, slot: Slot) -> None:
        """Exchange notes with an agent that has come."""
        if slot in self._slots:
            return
        self.on_notes(slot.hello["late_notes"])
        self._slots = [each for each in self._slots if not each.is_gone]
        self._slots.append(slot)
        if self._notes:
            slot.connection.send(self._notes)

    def preload(self, slot: Slot, rank: int) -> None:
        """Have a slot get ready at once for an attempt, in which it is likely to get that rank."""
        assert self._task_spec
        self._spares.discard(slot)
        slot.connection.send({"op": "preload", "task_spec": self._task_spec, "rank": rank})

    def keep_spares(self, slots: Iterable[Slot]) -> None:
        """Make just these slots the spares. Call it whenever they may have changed, and before `prepare` is sent."""
        assert self._task_spec
        spares = set(slots)
        for slot in spares - self._spares:
            slot.connection.send({"op": "preload", "task_spec": self._task_spec, "rank": None})
            self._send_fetch(slot)
        self._spares = spares

    def use(self, task_spec: TaskSpec) -> None:
        """Go on with the same task, whose code may have been updated."""
        self._task_spec = task_spec

    def on_restart(self) -> None:
        """Let new agents start a standby before any notes have come, since an earlier attempt has been made."""
        assert self._task_spec
        run = self._task_spec["run"]
        self.on_notes({"op": "late_notes", "run": run, "task": self._task_spec["task"], "text": "", "is_barred": False})

    def on_notes(self, notes: protocol.LateNotes | None) -> None:
        """Pass an agent's notes on, if they are about this task and tell something new."""
        task = self._task_spec
        if not notes or not task or (notes["run"], notes["task"]) != (task["run"], task["task"]):
            return
        known = self._notes
        if known:
            notes = notes.copy()
            notes["text"] = known["text"] or notes["text"]
            notes["is_barred"] = known["is_barred"] or notes["is_barred"]
        if notes != known:
            self._notes = notes
            for slot in self._slots:
                if not slot.is_gone:
                    slot.connection.send(notes)

    def on_checkpoint(self, cut: str | None = None) -> None:
        """Have the spares fetch a script's cut, or with none a step's latest checkpoint."""
        self._fetch = {"op": "fetch_checkpoint", "cut": cut}
        for slot in self._spares:
            self._send_fetch(slot)

    def _send_fetch(self, slot: Slot) -> None:
        assert self._task_spec
        is_first_in_pod = slot.index % self._task_spec["nproc"] == 0
        if self._fetch and self._is_remote and is_first_in_pod and not slot.is_gone:
            slot.connection.send(self._fetch)
