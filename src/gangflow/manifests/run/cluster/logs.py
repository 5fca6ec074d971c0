"""Follows containers' logs, and reads the Secrets whose values must be hidden in them.

A log is followed through restarts and broken connections, with no line lost or doubled. The model:

- A container has one run for each restart. The kubelet serves only the current run and the previous one, and deletes a
  run's log as soon as the next run ends, so nothing that was read can be counted on to come again.
- The kubelet stamps each line to the nanosecond. Each request remembers the span of stamps that it has passed on, and a
  line is new unless it lies in the span of another request.
- A last line with no line end may have been cut by the connection. It is held until its run will not be read again.
- A run counts as read to its end only by a request that began after it had ended.
"""

import asyncio
import base64
import contextlib
import re
import time
from collections.abc import AsyncGenerator, Callable

from gangflow.core import debug
from gangflow.core.aio import Changes, all_of
from gangflow.core.redaction import Redactor
from gangflow.exception import GangflowError
from gangflow.gang.agent.lines import LONGEST_LINE, is_redrawn, last_state
from gangflow.kube.api import PODS, SECRETS, Api
from gangflow.kube.client import Declined
from gangflow.kube.objects import Object, container_statuses, containers_of, dig, name_of, uid_of
from gangflow.manifests.pod_failures import Source
from gangflow.manifests.run.logs import PodLogWriter
from gangflow.manifests.run.tracker import has_started

_STAMPED = re.compile(rb"(\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-]\d\d:\d\d)) (.*)", re.DOTALL)
_IDLE_SECONDS = 60  # a silent connection may be a dead one
_PAUSE_SECONDS = 0.3
_FRESH_SECONDS = 2.0  # pods that start together share a request, and a later one may have a changed Secret


class Follower:
    """Follows one container's log. Its owner keeps `pod` and `is_deleted` up to date, and notifies `changes`."""

    def __init__(self, api: Api, pod: Object, container: str, log_writer: PodLogWriter, changes: Changes) -> None:
        self._api = api
        self._container = container
        self._log_writer = log_writer
        self._changes = changes
        self.pod = pod
        self.is_deleted = False
        self._spans: dict[object, tuple[bytes, bytes]] = {}  # by request, the first and last stamp of its new lines
        self._newest = b""
        self._held: dict[bytes, tuple[Source, bytes]] = {}  # by stamp, lines with no line end, which may be cut ones
        self._earlier = 0  # runs that were read as the previous one
        self._ended = 0  # runs that were read to their end as the current one
        self._reading = 0
        self._is_following = False

    @property
    def running(self) -> Source | None:
        """The container's present run, while that is followed."""
        if self.is_deleted or not self._is_following or not dig(self._status, "state", "running"):
            return None
        return Source(name_of(self.pod), uid_of(self.pod), self._container, self._restarts)

    @property
    def has_started(self) -> bool:
        return bool(self._restarts or (self._status and has_started(self._status)))

    @property
    def is_behind(self) -> bool:
        """Whether a run has ended that is not read to its end."""
        if self.is_deleted:
            return bool(self._reading or self._held)
        return self._earlier < self._restarts or self._lacks_end

    async def follow(self) -> None:
        """Follow until the pod is deleted.

        The previous run has its own request, since one that follows may have reached the next run and stay there.
        """
        self._is_following = True
        await all_of([self._follow_previous(), self._follow_current()])
        self._settle()

    async def _follow_previous(self) -> None:
        while await self._wait_for(lambda: self._earlier < self._restarts):
            restarts = self._restarts
            has_read = await self._try_to_read(restarts - 1, previous="true")
            if has_read:
                self._earlier = restarts
            self._settle()
            await asyncio.sleep(0 if has_read else _PAUSE_SECONDS)

    async def _follow_current(self) -> None:
        def is_due() -> bool:
            return self._earlier >= self._restarts and bool(self._lacks_end or dig(self._status, "state", "running"))

        while await self._wait_for(is_due):
            restarts = self._restarts
            is_live = not self._lacks_end
            params = {"sinceTime": self._newest.decode()} if self._newest else {}
            if is_live:
                params["follow"] = "true"
            has_read = await self._try_to_read(restarts, **params)
            if has_read:
                self._ended = restarts if is_live else restarts + 1
            self._settle()
            await asyncio.sleep(_PAUSE_SECONDS if is_live or not has_read else 0)

    async def _wait_for(self, condition: Callable[[], bool]) -> bool:
        """Wait for the condition, and return False if the pod is deleted."""
        await self._changes.until(lambda: self.is_deleted or condition())
        return not self.is_deleted

    def _settle(self) -> None:
        """Pass on each held line whose run will not be read again, since that is all there is of it."""
        for stamp, (source, line) in list(self._held.items()):
            if self.is_deleted or source.restarts < max(self._earlier, self._ended):
                del self._held[stamp]
                request = object()
                if self._is_new(stamp, request):
                    self._remember(stamp, request)
                    self._log_writer.write(source, "stdout", [line])
        self._changes.notify()

    @property
    def _status(self) -> Object:
        return next((each for each in container_statuses(self.pod) if each["name"] == self._container), {})

    @property
    def _restarts(self) -> int:
        return int(self._status.get("restartCount", 0))

    @property
    def _lacks_end(self) -> bool:
        """Whether the current run has ended, and is not read to its end."""
        state = "lastState" if dig(self._status, "state", "waiting") else "state"
        return bool(dig(self._status, state, "terminated")) and self._ended <= self._restarts

    async def _try_to_read(self, restarts: int, **params: str) -> bool:
        self._reading += 1
        try:
            await self._read(Source(name_of(self.pod), uid_of(self.pod), self._container, restarts), params)
        except OSError as error:
            debug.log("the log of %s will be read again after a %s", name_of(self.pod), type(error).__name__)
            return False
        finally:
            self._reading -= 1
        return True

    async def _read(self, source: Source, params: dict[str, str]) -> None:
        request = object()
        is_new = False

        def fresh(line: bytes) -> bytes | None:
            """Return a new line's text. One with no stamp continues a long line, or is the kubelet's error."""
            nonlocal is_new
            stamped = _STAMPED.fullmatch(line)
            if stamped:
                stamp, line = stamped.groups()
                is_new = self._is_new(stamp, request)
                if is_new:
                    self._remember(stamp, request)
            return line if is_new else None

        rest = b""
        async with contextlib.aclosing(self._chunks(params)) as chunks:
            async for chunk in chunks:
                *lines, rest = (rest + chunk).split(b"\n")
                self._log_writer.write(source, "stdout", [line for line in map(fresh, lines) if line is not None])
                rest = self._show_bar(source, rest, request)
                if len(rest) >= LONGEST_LINE:
                    self._log_writer.feed(source, "stdout", fresh(rest) or b"")
                    rest = b""
        stamped = _STAMPED.fullmatch(rest)
        if stamped and "follow" in params:
            self._held[stamped[1]] = source, stamped[2]
        elif rest:
            line = fresh(rest)
            if line is not None:
                self._log_writer.write(source, "stdout", [line])

    def _show_bar(self, source: Source, unfinished: bytes, request: object) -> bytes:
        """Pass on a progress bar's state, which the whole line overwrites later. Return what to keep of the line."""
        stamped = _STAMPED.fullmatch(unfinished) if is_redrawn(unfinished) else None
        if not stamped:
            return unfinished
        state = last_state(stamped[2])
        if self._is_new(stamped[1], request):
            self._log_writer.feed(source, "stdout", state)
        return stamped[1] + b" " + state

    def _is_new(self, stamp: bytes, request: object) -> bool:
        """Return whether no other request has passed on the line of that stamp.

        Within one request no line comes twice, though stamps may repeat, or step back between the two streams.
        """
        others = (span for key, span in self._spans.items() if key is not request)
        return stamp > self._newest or not any(first <= stamp <= last for first, last in others)

    def _remember(self, stamp: bytes, request: object) -> None:
        first, last = self._spans.get(request, (stamp, stamp))
        self._spans[request] = (min(first, stamp), max(last, stamp))
        self._newest = max(self._newest, stamp)

    async def _chunks(self, params: dict[str, str]) -> AsyncGenerator[bytes, None]:
        path = PODS.path(self._api.namespace, f"{name_of(self.pod)}/log")
        params = {"container": self._container, "timestamps": "true", **params}
        try:
            async with contextlib.aclosing(self._api.client.stream(path, params, _IDLE_SECONDS)) as chunks:
                async for chunk in chunks:
                    yield chunk
        except Declined as error:  # with any other status, that run's log is gone
            if error.status == 403:
                self._api.tell_user("You may not read the pods' logs here, so no output is shown. Ask for pods/log.")
            elif error.status in (401, 429) or error.status >= 500:
                raise


class PodSecrets:
    """Reads the Secrets that pods use, and gives their values to the redactor."""

    def __init__(self, api: Api, redactor: Redactor) -> None:
        self._api = api
        self._redactor = redactor
        self._lock = asyncio.Lock()
        self._read: dict[str, tuple[float, dict[str, str]]] = {}  # by name: when, and the values
        self._hidden: set[tuple[str, str]] = set()

    async def hide(self, pod: Object) -> None:
        """Hide the values of the pod's Secrets. Only once a container has started are those sure to exist."""
        async with self._lock:
            for name in _whole_secrets(pod):
                for key, value in (await self._values(name)).items():
                    self._hide(key, value)
            for variable, name, key in _single_keys(pod):
                value = (await self._values(name)).get(key, "")
                self._hide(key, value)
                self._hide(variable, value)

    def _hide(self, name: str, value: str) -> None:
        if (name, value) not in self._hidden:
            self._hidden.add((name, value))
            self._redactor.add_fields({name: value})

    async def _values(self, name: str) -> dict[str, str]:
        if name not in self._read or time.monotonic() - self._read[name][0] > _FRESH_SECONDS:
            try:
                found = await self._api.get(SECRETS, name) or {}
            except GangflowError:
                found = {}
                self._api.tell_user(
                    f"You may not read the Secret {name}, so its values cannot be hidden in the pods' output. "
                    "Ask for the permission to get it."
                )
            data = found.get("data") or {}
            values = {key: base64.b64decode(value).decode(errors="surrogateescape") for key, value in data.items()}
            self._read[name] = (time.monotonic(), values)
        return self._read[name][1]


def _whole_secrets(pod: Object) -> list[str]:
    """Return the names of the Secrets that the pod mounts, or takes all variables from."""
    names = [dig(source, "secretRef", "name") for each in containers_of(pod) for source in each.get("envFrom", ())]
    for volume in pod["spec"].get("volumes", ()):
        names.append(dig(volume, "secret", "secretName"))
        names.extend(dig(source, "secret", "name") for source in dig(volume, "projected", "sources") or ())
    return [name for name in names if name]


def _single_keys(pod: Object) -> list[tuple[str, str, str]]:
    """Return each variable that comes from a Secret, with the Secret's name and key."""
    found = []
    for container in containers_of(pod):
        for variable in container.get("env", ()):
            reference = dig(variable, "valueFrom", "secretKeyRef")
            if reference and reference.get("name"):
                found.append((variable["name"], reference["name"], reference["key"]))
    return found
