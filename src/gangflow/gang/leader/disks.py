"""The leader's calls to the members that look after a disk's durable folders. `gang/agent/disk.py` answers them."""

import itertools
import time
from collections.abc import Callable, Mapping
from typing import overload

from gangflow.core.aio import Changes, all_of
from gangflow.exception import StoreError
from gangflow.gang import protocol
from gangflow.gang.durable import notices
from gangflow.gang.leader.membership import Slot


class DiskClient:
    """Sends one attempt's requests to its disks, by node, and waits for their responses."""

    def __init__(
        self, slots: Mapping[int, Slot], attempt: int, changes: Changes, needed: Callable[[], list[int]]
    ) -> None:
        """`needed` returns the nodes that a call to all must reach."""
        self._slots = slots
        self._changes = changes
        self._needed = needed
        self._ids = (f"{attempt}-{number}" for number in itertools.count())
        self._responses: dict[str, protocol.DiskResponse] = {}

    def on_reply(self, reply: protocol.DiskReply) -> None:
        self._responses[reply["id"]] = reply["payload"]

    def send(self, node: int, call_id: str, request: protocol.DiskRequest) -> None:
        """Send a request, and do not wait for its response."""
        self._slots[node].connection.send({"op": "disk_call", "id": call_id, "now": time.time(), "payload": request})

    async def call(self, node: int, request: protocol.DiskRequest) -> protocol.DiskResponse | None:
        """Return the disk's response, or None if its agent is gone."""
        slot = self._slots[node]
        call_id = next(self._ids)
        self.send(node, call_id, request)
        await self._changes.until(lambda: call_id in self._responses or slot.is_gone)
        return self._responses.pop(call_id, None)

    @overload
    async def call_all(self, request: protocol.LookRequest) -> Mapping[int, protocol.DiskLooked]: ...
    @overload
    async def call_all(self, request: protocol.PinRequest) -> Mapping[int, protocol.DiskPinned]: ...
    @overload
    async def call_all(self, request: protocol.NoteStopRequest) -> Mapping[int, protocol.StopNoted]: ...
    @overload
    async def call_all(
        self, request: protocol.UploadRequest
    ) -> Mapping[int, protocol.DiskUploaded | protocol.FileChanged]: ...
    async def call_all(self, request: protocol.DiskRequest) -> Mapping[int, protocol.DiskResponse]:
        """Send the same request to every needed node, and return as `call_each` does."""
        return await self.call_each(lambda node: request)

    async def call_each(
        self, request_for: Callable[[int], protocol.DiskRequest]
    ) -> Mapping[int, protocol.DiskResponse]:
        """Return the responses by node, or none at all if a needed node is gone. Raise if one is an error."""
        nodes = self._needed()
        responses = await all_of(self.call(node, request_for(node)) for node in nodes)
        for response in responses:
            raise_if_error(response)
        answered = {node: response for node, response in zip(nodes, responses, strict=True) if response}
        return answered if len(answered) == len(nodes) else {}

    async def advise_on_missing(self, node: int, paths: list[str]) -> str | None:
        """Return advice if that node lacks one of the paths, and another has it."""
        replies = await all_of(self.call(each, {"call": "has", "paths": paths}) for each in self._slots)
        found = {each: reply["found"] for each, reply in enumerate(replies) if reply and reply["reply"] == "found"}
        if node not in found:
            return None
        for number, path in enumerate(paths):
            is_here, folder = found[node][number]
            holders = [each for each in found if found[each][number][0]]
            if holders and not is_here:
                return notices.no_shared_disk(path, holders[0], folder)
        return None


def raise_if_error(response: protocol.DiskResponse | None) -> None:
    if response and response["reply"] == "error":
        raise StoreError(response["error"])
