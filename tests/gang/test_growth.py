"""When an elastic gang's attempt ends for a larger one."""

import asyncio
from types import SimpleNamespace

import pytest

from gangflow.gang.leader.growth import grow_when_due
from gangflow.gang.leader.placement import Place
from gangflow.gang.leader.timing import Timer


class Gang:
    """It runs on two nodes."""

    def __init__(self, world):
        self._world = world
        self.slots = []
        self.grown_to = []
        self.notices = []
        self.is_saving = False
        self.add(is_loaded=True)
        self.add(is_loaded=True)
        world.start(world.process(), self._run())

    async def _run(self):
        self._timer = Timer({"time": 0, "waiting": 0}, None)
        await grow_when_due(self, 2, self, self._timer, self, self.notices.append)

    def add(self, is_loaded):
        self.slots.append(SimpleNamespace(status={"is_loaded": is_loaded}))

    def save(self):
        self._world.advance(5)
        self._world.loop.call_soon(self._timer.note_checkpoint, "digest")
        self._world.advance(5)

    def places(self):
        return [Place([slot]) for slot in self.slots]

    def count(self):
        return len(self.slots)

    def grow(self, nodes):
        self.grown_to.append(nodes)

    async def until_at_rest(self):
        while self.is_saving:
            await asyncio.sleep(1)


@pytest.mark.parametrize("loading", [0, 2], ids=["a rank's standby", "the newcomer"])
def test_a_gang_grows_at_the_first_checkpoint_after_all_have_loaded(world, loading):
    gang = Gang(world)
    gang.add(is_loaded=True)
    gang.slots[loading].status = {}
    gang.save()
    gang.slots[loading].status = {"is_loaded": True}
    world.advance(600)
    assert not gang.grown_to
    assert gang.notices == ["The gang has 3 nodes now, and runs on 2. It grows at the script's next checkpoint."]
    gang.save()
    assert gang.grown_to == [3]


def test_it_does_not_grow_in_a_save_or_for_a_node_that_has_gone_meanwhile(world):
    gang = Gang(world)
    gang.add(is_loaded=True)
    gang.is_saving = True
    gang.save()
    gang.slots.pop()
    gang.is_saving = False
    gang.save()
    assert not gang.grown_to
