"""Follows one container's log through its restarts and through broken connections, with no line lost or doubled."""

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator

from gangflow.kube.api import PODS, Api
from gangflow.kube.client import Declined
from gangflow.manifests.objects import Object, container_statuses, dig, name_of, uid_of
from gangflow.standalone.journal import Journal, Source, whole_lines
from gangflow.waiting import Changes

_STAMPED = re.compile(rb"(\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-]\d\d:\d\d)) (.*)", re.DOTALL)
_IDLE_SECONDS = 60  # a silent connection may be a dead one


class Follower:
    """The kubelet stamps each line to the nanosecond, so the spans of time that were read tell which lines are new."""

    def __init__(self, api: Api, pod: Object, container: str, journal: Journal, changes: Changes) -> None:
        self._api, self._container, self._journal, self._changes = api, container, journal, changes
        self.pod, self.is_deleted = pod, False
        self._spans: dict[bytes, bytes] = {}  # from a first stamp to the last
        self._earlier = self._ended = 0  # lives that were read as the previous one, and to their end
        self._is_reading = False

    @property
    def is_behind(self) -> bool:
        """Whether a life has ended that is not read to its end."""
        if self.is_deleted:
            return self._is_reading
        return self._earlier < self._restarts or (self._has_ended and self._ended <= self._restarts)

    async def follow(self) -> None:
        while True:
            await self._changes.until(
                lambda: self.is_deleted or self.is_behind or dig(self._status, "state", "running")
            )
            if self.is_deleted:
                return
            restarts, is_live, self._is_reading = self._restarts, not self.is_behind, True
            try:
                if self._earlier < restarts:
                    await self._read(restarts - 1, previous="true")
                    self._earlier = restarts
                else:
                    since = {"sinceTime": max(self._spans.values()).decode()} if self._spans else {}
                    await self._read(restarts, **since, **({"follow": "true"} if is_live else {}))
                    self._ended = restarts + (not is_live)
            except OSError:
                is_live = True  # so as to pause
            self._is_reading = False
            self._changes.notify()
            await asyncio.sleep(0.3 * is_live)

    @property
    def _status(self) -> Object:
        return next((each for each in container_statuses(self.pod) if each["name"] == self._container), {})

    @property
    def _restarts(self) -> int:
        return int(self._status.get("restartCount", 0))

    @property
    def _has_ended(self) -> bool:
        state = "lastState" if dig(self._status, "state", "waiting") else "state"
        return bool(dig(self._status, state, "terminated"))

    async def _read(self, restarts: int, **params: str) -> None:
        source = Source(name_of(self.pod), uid_of(self.pod), self._container, restarts)
        known, first, is_new = list(self._spans.items()), None, False
        newest = max(self._spans.values(), default=b"")
        async with contextlib.aclosing(self._chunks(params)) as chunks:
            async for lines in whole_lines(chunks, is_complete="follow" not in params):
                fresh = []
                for line in lines:  # one without a stamp goes on from a very long one, or is the kubelet's complaint
                    if stamped := _STAMPED.fullmatch(line):
                        stamp, line = stamped.groups()
                        first = first or stamp
                        self._spans[first] = max(stamp, self._spans.get(first, stamp))
                        is_new = stamp > newest or not any(start <= stamp <= end for start, end in known)
                    if is_new:
                        fresh.append(line)
                self._journal.write(source, "stdout", fresh)

    async def _chunks(self, params: dict[str, str]) -> AsyncGenerator[bytes, None]:
        path = PODS.path(self._api.namespace, f"{name_of(self.pod)}/log")
        params = {"container": self._container, "timestamps": "true", **params}
        try:
            async with contextlib.aclosing(self._api.client.stream(path, params, _IDLE_SECONDS)) as chunks:
                async for chunk in chunks:
                    yield chunk
        except Declined as error:  # with any other status, that life's log is gone
            if error.status == 403:
                self._api.tell_user("You may not read the pods' logs here, so no output is shown. Ask for pods/log.")
            elif error.status in (401, 429) or error.status >= 500:
                raise
