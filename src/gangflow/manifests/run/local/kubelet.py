"""Runs one pod's containers as processes, and keeps the pod's status as a kubelet would.

Startup and readiness probes are run too, since a JobSet's start order waits for them. Each is tried until it first
passes.
"""

import asyncio
import functools
import socket
from collections.abc import Callable, Mapping
from datetime import datetime, timezone

import aiohttp

from gangflow.core import debug
from gangflow.core.aio import Changes, all_of, cancel
from gangflow.core.debug import ignoring
from gangflow.kube.objects import Object, containers_of, is_terminating, name_of, uid_of
from gangflow.manifests.pod_failures import Source
from gangflow.manifests.run.local import process
from gangflow.manifests.run.local.environment import Loopback, command_of, secrets_of
from gangflow.manifests.run.local.process import Command
from gangflow.manifests.run.logs import PodLogWriter
from gangflow.manifests.run.tracker import slot_of

# before a restart; far shorter than a kubelet's
_FIRST_PAUSE = 0.2
_LONGEST_PAUSE = 10.0
_PROBE_EVERY_SECONDS = 0.25
_PROBE_TIMEOUT_SECONDS = 10


class Kubelet:
    """Runs one pod. It changes `pod` in place, and passes it to `report` after each change."""

    def __init__(
        self, pod: Object, network: Loopback, log_writer: PodLogWriter, report: Callable[[Object], None]
    ) -> None:
        self.pod = pod
        self._network = network
        self._log_writer = log_writer
        self._report = report
        self._spec = pod["spec"]
        self._changes = Changes()
        self._is_over = False
        self._variables: Mapping[str, str] = {}
        self._address = network.address(slot_of(pod))
        self._statuses: dict[str, Object] = {
            container["name"]: {"name": container["name"], "restartCount": 0, "state": {"waiting": {}}}
            for container in containers_of(pod)
        }
        self._sidecars: list[asyncio.Task[bool]] = []
        self._spec["nodeName"] = socket.gethostname()
        pod["status"] = {"phase": "Pending", "podIP": self._address, "hostIP": "127.0.0.1"}
        for key, listed in (("initContainerStatuses", "initContainers"), ("containerStatuses", "containers")):
            pod["status"][key] = [self._statuses[container["name"]] for container in self._spec.get(listed, ())]

    def changed(self) -> None:
        is_ready = all(status.get("ready") for status in self.pod["status"]["containerStatuses"])
        self.pod["status"]["conditions"] = [{"type": "Ready", "status": str(is_ready)}]
        self._changes.notify()
        self._report(self.pod)

    async def run(self, variables: Mapping[str, str]) -> None:
        """Run the pod to its end. Its containers get `variables`, unless they declare their own."""
        self._variables = variables
        policy = self._spec["restartPolicy"]
        try:
            has_succeeded = await self._initialise()
            if has_succeeded:
                self.pod["status"]["phase"] = "Running"
                results = await all_of(
                    self._run_container(each, policy, self._is_deleted) for each in self._spec["containers"]
                )
                has_succeeded = all(results)
            self._is_over = True
            self.changed()
            await asyncio.gather(*self._sidecars)
        finally:
            await cancel(self._sidecars)
        self.pod["status"]["phase"] = "Succeeded" if has_succeeded else "Failed"
        self.changed()

    async def _initialise(self) -> bool:
        """Run the init containers and start the sidecars. Return whether the main containers may start."""
        policy = "Never" if self._spec["restartPolicy"] == "Never" else "OnFailure"
        for container in self._spec.get("initContainers", ()):
            if container.get("restartPolicy") == "Always":
                self._sidecars.append(
                    asyncio.create_task(self._run_container(container, "Always", lambda: self._is_over))
                )
                status = self._statuses[container["name"]]
                await self._changes.until(lambda: status.get("started") or self._is_deleted())  # noqa: B023
            elif not await self._run_container(container, policy, self._is_deleted):
                return False
        return True

    def _is_deleted(self) -> bool:
        return is_terminating(self.pod)

    async def _run_container(self, container: Object, policy: str, must_stop: Callable[[], bool]) -> bool:
        """Run a container, with the restarts of its policy, and return whether it succeeded in the end."""
        status = self._statuses[container["name"]]
        pause = _FIRST_PAUSE
        while not must_stop():
            ended = await self._run_once(container, status, must_stop)
            status |= {"state": {"terminated": ended | {"finishedAt": _now()}}, "ready": False}
            self.changed()
            if policy == "Never" or (policy == "OnFailure" and not ended["exitCode"]):
                return not ended["exitCode"]
            if not await self._changes.until(must_stop, pause):
                status |= {"lastState": status["state"], "restartCount": status["restartCount"] + 1}
                status["state"] = {"running": {}}
                self.changed()
                # A back-off limit that this restart reaches now ends the job before the command begins again.
                await self._changes.until(must_stop, _FIRST_PAUSE)
            pause = min(pause * 2, _LONGEST_PAUSE)
        return False

    async def _run_once(self, container: Object, status: Object, must_stop: Callable[[], bool]) -> Object:
        """Run a container's command, and return its `terminated` state."""
        for secret in secrets_of(container):
            self._log_writer.redactor.add_fields(secret)
        command = functools.partial(command_of, self.pod, container, network=self._network, given=self._variables)
        try:
            init = await process.start(command([*container["command"], *container.get("args", ())]))
        except (OSError, ValueError) as error:
            return {"exitCode": 128, "reason": "StartError", "message": str(error)}

        async def probe() -> None:
            for name, flag in (("startupProbe", "started"), ("readinessProbe", "ready")):
                await _until_probe_passes(container, name, self._address, command)
                status[flag] = True
                self.changed()

        status["state"] = {"running": {"startedAt": _now()}}
        self.changed()
        source = Source(name_of(self.pod), uid_of(self.pod), container["name"], status["restartCount"])
        grace = self._spec.get("terminationGracePeriodSeconds", 30)

        async def write(stream: str, data: bytes) -> None:
            await self._log_writer.until_room(source.pod)
            self._log_writer.feed(source, stream, data)

        probing = asyncio.create_task(probe())
        try:
            code = await process.wait(init, write, lambda: self._changes.until(must_stop), grace)
            debug.log("the container %s of %s has exited with code %d", source.container, source.pod, code)
            return {"exitCode": code}
        finally:
            for stream in ("stdout", "stderr"):
                self._log_writer.end(source, stream)
            await cancel([probing])


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="microseconds")


async def _until_probe_passes(
    container: Object, name: str, address: str, command_of: Callable[[list[str]], Command]
) -> None:
    probe = container.get(name) or {}
    await asyncio.sleep(probe.get("initialDelaySeconds") or 0)
    while True:
        with ignoring(OSError, ValueError, OverflowError, asyncio.TimeoutError, aiohttp.ClientError):
            if await asyncio.wait_for(_passes(probe, container, address, command_of), _PROBE_TIMEOUT_SECONDS):
                return
        await asyncio.sleep(_PROBE_EVERY_SECONDS)


async def _passes(probe: Object, container: Object, address: str, command_of: Callable[[list[str]], Command]) -> bool:
    words = (probe.get("exec") or {}).get("command")
    if words:
        init = await process.start(command_of(words))
        return await process.wait(init, _discard, asyncio.Event().wait, 0) == 0
    target = probe.get("httpGet") or probe.get("tcpSocket") or probe.get("grpc")
    if not target:
        return True
    named = {port.get("name"): port["containerPort"] for port in container.get("ports", ())}
    port = int(named.get(target["port"], target["port"]))
    if not probe.get("httpGet"):
        _, writer = await asyncio.open_connection(address, port)
        writer.close()
        return True
    url = f"{(target.get('scheme') or 'http').lower()}://{address}:{port}/{(target.get('path') or '').lstrip('/')}"
    headers = [(header["name"], header["value"]) for header in target.get("httpHeaders") or ()]
    # A kubelet checks no certificate either.
    async with aiohttp.ClientSession() as http, http.get(url, headers=headers, ssl=False, allow_redirects=False) as it:
        return it.status < 400


async def _discard(stream: str, data: bytes) -> None:
    """Drop a probe's output."""
