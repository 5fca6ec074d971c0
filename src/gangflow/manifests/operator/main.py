"""The operator's main loop: check the cluster, stand by until it leads, and reconcile jobs until it is stopped."""

import asyncio
import contextlib
import gc
import logging
import signal
import sys
from typing import NamedTuple

from gangflow.core.aio import Background, all_of, first_of
from gangflow.core.debug import ignoring
from gangflow.kube.api import Api
from gangflow.kube.config import connect
from gangflow.manifests.kind import Network
from gangflow.manifests.operator import checks, endpoints
from gangflow.manifests.operator.cache import Cache
from gangflow.manifests.operator.election import Election
from gangflow.manifests.operator.queue import WorkQueue
from gangflow.manifests.operator.reconciler import EventRecorder, Reconciler
from gangflow.manifests.operator.scope import Scope, full_name

_log = logging.getLogger(__name__)
WORKERS = 8
_STOPPING_SECONDS = 10.0
_DEEPEST_JSON = 10_000  # that the API server stores


class Options(NamedTuple):
    """The options of `gangflow operator run` that do not choose jobs."""

    context: str | None
    listen: tuple[str, int] | None
    lease_seconds: int
    cluster_domain: str


class Operator:
    """One operator process."""

    def __init__(self, scope: Scope, options: Options) -> None:
        self._scope = scope
        self._options = options
        self._connection = connect(options.context, or_else="run the operator in a pod")
        self._api = self._new_api()
        self._election = Election(self._api, options.lease_seconds)
        self._stop = asyncio.Event()
        self._is_ready = False

    async def run(self) -> None:
        """Run until SIGINT or SIGTERM."""
        sys.setrecursionlimit(_DEEPEST_JSON + 1000)  # or one object could make its whole list unreadable
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._stop.set)
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(self._api.client)
            if self._options.listen:
                host, port = self._options.listen
                await stack.enter_async_context(endpoints.serving(host, port, lambda: self._is_ready))
            await self._check()
            gc.freeze()  # the collector would scan every module again and again
            self._is_ready = True
            while not self._stop.is_set():
                await first_of(self._election.win(), self._stopped())
                if not self._stop.is_set():
                    with endpoints.IS_LEADER.track_inprogress():
                        await first_of(self._election.hold(), self._lead())
            with ignoring(asyncio.TimeoutError):
                await asyncio.wait_for(self._election.resign(), _STOPPING_SECONDS / 2)
        _log.info("Stopped.")

    async def _check(self) -> None:
        everywhere = self._new_api()
        everywhere.namespace = ""
        self._scope = await checks.usable(self._scope, self._api, everywhere)
        await self._election.prepare()
        kinds = ", ".join(map(full_name, self._scope.resources))
        _log.info("Looking after %s in %s.", kinds, checks.where(self._scope))

    async def _lead(self) -> None:
        """Reconcile jobs for one term as the leader.

        Each term starts from fresh lists, so it knows all that its predecessor did.
        """
        patient = self._new_api()
        queue = WorkQueue()
        background = Background()
        patient.outlast_outages()
        cache = Cache(patient, self._scope, queue.add)
        events = EventRecorder(self._api, is_busy=lambda: len(queue) > WORKERS and not self._stop.is_set())
        network = Network(self._options.cluster_domain)
        reconciler = Reconciler(
            self._connection, cache, events, network, lambda: self._election.seconds_left > 0, background
        )
        endpoints.QUEUED.set_function(lambda: len(queue))

        async def work() -> None:
            while not self._stop.is_set():
                uid = await queue.take()
                result = await reconciler.run(uid)
                queue.done(uid, result.again_in, result.has_failed)

        async def start() -> None:
            await all_of(watch.sync() for watch in cache.watches.values())
            background.start(events.send())
            for watch in cache.watches.values():
                background.start(watch.follow())
            for _ in range(WORKERS):
                background.start(work())

        async def finish() -> None:
            while queue.taken:
                await asyncio.sleep(0.05)
            await events.sent()

        try:
            background.start(start())
            await first_of(background.failure(), self._stopped())
            with ignoring(asyncio.TimeoutError):
                await asyncio.wait_for(finish(), _STOPPING_SECONDS)
        finally:
            await background.close()
            queue.close()

    async def _stopped(self) -> None:
        await self._stop.wait()

    def _new_api(self) -> Api:
        api = Api(self._connection, None, _log.warning)
        api.namespace = self._scope.namespace
        return api
