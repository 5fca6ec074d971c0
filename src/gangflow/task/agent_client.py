"""A task's connection to its agent: the attempt's spec, the barrier, reports and remote calls."""

import atexit
import os
import resource
import socket
import sys
import threading
from collections.abc import Callable, Iterable
from typing import overload

from gangflow.core import debug, redaction, wire
from gangflow.core.causes import Cause
from gangflow.core.gang import is_watched_for_hangs
from gangflow.core.metrics import URL_VARIABLE, past_proxy
from gangflow.core.records import Result
from gangflow.flow import metaflow
from gangflow.gang import debugger, protocol
from gangflow.gang.hangs import stack_hook
from gangflow.store import blobs, cloud_variables
from gangflow.store.location import open_store
from gangflow.store.relay import StoreRequest, StoreResponse
from gangflow.store.runs import RunRecords

_NOTABLE_UPLOAD = 4 << 20


class AgentClient:
    """The task's connection to its agent. The process exits if the agent closes it."""

    def __init__(self, descriptor: int) -> None:
        debug.disable()  # the user's code runs in this process
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        atexit.register(self._socket.detach)  # it closes with the process, and with no ResourceWarning
        self._socket.settimeout(None)  # whatever default the flow has set
        self._sending = threading.RLock()
        self._pid = os.getpid()
        self._uploaded = 0
        self._end_probe: Callable[[], None] = lambda: None
        first = self._receive()
        if first["op"] != "attempt":
            raise _out_of_turn(first)
        self.attempt_spec = first
        self._hidden: set[str] = set()
        blobs.listeners.append(self._note_upload)
        blobs.secret_listeners.append(self.hide)
        if self.attempt_spec["path"]:  # a script's Pythons do this in their `sitecustomize`
            debugger.enable(self.attempt_spec["control_socket"])
        sys.path += self.attempt_spec["libraries"]
        if self.attempt_spec["hidden"]:
            redaction.of_task().add(self.attempt_spec["hidden"])

    def begin(self) -> None:
        """Give this process the task's working folder and variables, and let it show its stack."""
        folder = self.attempt_spec["folder"]
        for name in os.listdir(folder):
            if name.startswith((stack_hook.CRASH_FILE, stack_hook.STACKS_FILE)):  # of an earlier attempt
                os.unlink(os.path.join(folder, name))
        if self.attempt_spec["path"]:  # a script's Pythons do this in their `sitecustomize`
            stack_hook.install(folder)
        os.chdir(self.attempt_spec["cwd"])
        os.environ.update(self.attempt_spec["environment"])
        os.environ.setdefault("PYTHONUNBUFFERED", "1")  # for subprocesses
        stand_in = metaflow.folder_for_children() if self.attempt_spec["path"] else ""
        if stand_in or self.attempt_spec["source"]:
            folders = (stand_in, os.environ.get("PYTHONPATH"), self.attempt_spec["source"])
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))

    def show_collectives(self) -> None:
        """Let the agent see the collectives of this process and of those that it starts, if the gang is watched."""
        if is_watched_for_hangs(self.attempt_spec["task_spec"]):
            from gangflow.gang.hangs import probe  # which an ordinary step does not need

            self._end_probe = probe.install(self.attempt_spec["folder"])
            folders = (os.path.join(os.path.dirname(probe.__file__), "for_children"), os.environ.get("PYTHONPATH"))
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
            os.environ[probe.FOLDER_VARIABLE] = self.attempt_spec["folder"]

    def records(self) -> RunRecords:
        """Open the run's store as the agent does, whatever `@environment`, `@secrets` or the flow's file has set."""
        task_spec = self.attempt_spec["task_spec"]
        with cloud_variables.in_environment(self.attempt_spec["cloud_variables"]):
            store = open_store(task_spec["store"], self.call)
        return RunRecords(store, task_spec["flow"], task_spec["run"])

    def pass_barrier(self) -> None:
        """Tell the agent that this rank is ready, and wait until all are."""
        self._send({"op": "ready", "used": _used()})
        message = self._receive()
        if message["op"] != "go":
            raise _out_of_turn(message)
        os.environ.update(message["environment"])
        if URL_VARIABLE in message["environment"]:  # only this process knows the proxy that the flow's file has set
            os.environ.update(past_proxy(os.environ[URL_VARIABLE], os.environ))

    def hide(self, secrets: set[str]) -> None:
        """Hide these values here and in the agent. This waits, since output takes another way and could overtake it."""
        if not secrets <= self._hidden:
            self.share_secrets(secrets)

    def share_secrets(self, secrets: Iterable[str] = ()) -> None:
        """Tell the agent of these values, and learn those that the task's other processes have told it of."""
        known = self.call(protocol.HideRequest(call="hide", values=list(secrets)))["values"]
        redaction.of_task().add(known)
        self._hidden.update(known)

    def report_progress(self, digest: str, shard: int) -> None:
        self._send({"op": "progress", "digest": digest, "shard": shard})

    def report_saving(self) -> None:
        self._send({"op": "saving", "used": _used()})

    def report_result(self, result: Result) -> None:
        self._send({"op": "result", "result": result, "used": _used()})

    def report_failure(self, cause: Cause) -> None:
        self._send({"op": "failed", "cause": cause, "used": _used()})
        self._end_probe()

    def report_exit(self, code: int) -> None:
        self._send({"op": "exited", "code": code, "used": _used()})

    @overload
    def call(self, request: StoreRequest) -> StoreResponse: ...
    @overload
    def call(self, request: protocol.SecretRequest) -> protocol.SecretValues | wire.ErrorReply: ...
    @overload
    def call(self, request: protocol.HideRequest) -> protocol.Hidden: ...
    def call(self, request: protocol.TaskRequest) -> protocol.Response:
        """Make a remote call. Each has its own connection, so threads, forks and signal handlers can all make one."""
        with socket.socket(socket.AF_UNIX) as sock:
            sock.settimeout(None)
            sock.connect(self.attempt_spec["control_socket"])
            sock.sendall(wire.encode(protocol.TaskCall(op="call", payload=request)))
            reply: protocol.Reply = wire.receive(sock)
        return reply["payload"]

    def _send(self, message: protocol.TaskToAgent) -> None:
        try:
            with self._sending:
                self._socket.sendall(wire.encode(message))
        except ConnectionError:
            os._exit(1)

    def _note_upload(self, size: int) -> None:
        if os.getpid() == self._pid:  # a fork shares the socket, but not its lock
            with self._sending:
                self._uploaded += size
                if self._uploaded >= _NOTABLE_UPLOAD:
                    size = self._uploaded
                    self._uploaded = 0
                    self._send({"op": "uploaded", "size": size})

    def _receive(self) -> protocol.AgentToTask:
        try:
            message: protocol.AgentToTask = wire.receive(self._socket)
        except ConnectionError:
            os._exit(1)
        return message


def _out_of_turn(message: protocol.AgentToTask) -> RuntimeError:
    return RuntimeError(f"The task's agent has sent '{message['op']}' out of turn.")


def _used() -> protocol.Used:
    """Return the CPU seconds and the largest process's bytes, of this one and the children it has waited for."""
    both = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    unit = 1 if sys.platform == "darwin" else 1024
    return sum(each.ru_utime + each.ru_stime for each in both), unit * max(each.ru_maxrss for each in both)
