"""`Runner`: a flow's `run` and `resume`, from Python."""

import asyncio
import json
import os
import sys
from collections.abc import AsyncIterator, Mapping
from typing import Any

from gangflow.client import scope
from gangflow.client.launcher import POLL_SECONDS, Launcher, check_stream
from gangflow.client.runs import Run
from gangflow.core.settings import PREFIXES
from gangflow.exception import GangflowError
from gangflow.flow.metaflow import imports_metaflow

_OPTIONS = {"decospecs": "with", "tags": "tag", "user_namespace": "namespace"}


class ExecutingRun:
    """A run that a Runner has started. `run` is its client object."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._has_timed_out = False
        attributes = launcher.attributes()
        if not attributes:
            said = launcher.text("stderr").strip()
            raise GangflowError(f"The flow ended with code {launcher.poll()} before a run began:\n{said}")
        pathspec = f"{attributes['flow']}/{attributes['run']}"
        self.run = Run(pathspec, _namespace_check=False, _store=scope.opened(attributes["store"]))

    @property
    def returncode(self) -> int | None:
        """The launcher's exit code, or None while it runs."""
        return self._launcher.poll()

    @property
    def status(self) -> str:
        """`running`, `successful`, `failed` or `timeout`."""
        if self._has_timed_out:
            return "timeout"
        code = self.returncode
        if code is None:
            return "running"
        return "successful" if code == 0 else "failed"

    @property
    def stdout(self) -> str:
        """The standard output so far."""
        return self._launcher.text("stdout")

    @property
    def stderr(self) -> str:
        """The standard error so far."""
        return self._launcher.text("stderr")

    async def wait(self, timeout: float | None = None, stream: str | None = None) -> "ExecutingRun":
        """Wait for the end, and print `stream` meanwhile. After `timeout` seconds the run is stopped."""
        if stream:
            check_stream(stream)
        try:
            await asyncio.wait_for(self._follow(stream), timeout)
        except asyncio.TimeoutError:
            self._has_timed_out = self.returncode is None
            await asyncio.to_thread(self._launcher.stop)
        return self

    async def stream_log(self, stream: str, position: int | None = None) -> AsyncIterator[tuple[int, str]]:
        """Yield each line until the run ends, with the `position` from which to go on after it."""
        check_stream(stream)
        while True:
            has_ended = self.returncode is not None
            for after, line in self._launcher.lines(stream, position or 0):
                position = after
                yield after, line
            if has_ended:
                return
            await asyncio.sleep(POLL_SECONDS)

    def __enter__(self) -> "ExecutingRun":
        return self

    def __exit__(self, *exception: object) -> None:
        """Leave the run going, as Metaflow does."""

    def __repr__(self) -> str:
        return f"<ExecutingRun {self.run.pathspec}: {self.status}>"

    async def _follow(self, stream: str | None) -> None:
        if stream:
            async for _, line in self.stream_log(stream):
                print(line, flush=True)
        while self.returncode is None:
            await asyncio.sleep(POLL_SECONDS)


class Runner:
    """Runs the flow in a file. Keywords are the command line's options, with `_` for `-`."""

    def __init__(
        self,
        flow_file: "str | os.PathLike[str]",
        show_output: bool = True,
        profile: str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: "str | os.PathLike[str] | None" = None,
        **top_level_options: Any,
    ) -> None:
        self._cwd = os.path.abspath(cwd or ".")
        places = [os.path.abspath(os.path.join(folder, flow_file)) for folder in (self._cwd, ".")]
        if not os.path.isdir(self._cwd):
            raise GangflowError(f"cwd={self._cwd!r} is no folder. Create it, or name another.")
        path = next(filter(os.path.isfile, places), None)
        if not path:
            raise GangflowError(f"There is no file {places[0]}. Give Runner the path of the flow's file.")
        top_level_options.pop("file_read_timeout", None)  # Metaflow's; we wait as long as the launcher lives
        through_us = ["-m", "gangflow", "run", "--flow"] if imports_metaflow(path) else []
        self._command = [sys.executable, *through_us, path, *_arguments(top_level_options)]
        self._env = {name: str(value) for name, value in (env or {}).items()}
        if profile:
            self._env |= {f"{prefix}PROFILE": profile for prefix in PREFIXES}
        self._show_output = show_output
        self._inherited: list[int] = []  # descriptors that its launchers hold open

    def run(self, **keywords: Any) -> ExecutingRun:
        """Run to the end. A run that fails is returned; one that cannot begin raises GangflowError."""
        return self._complete(self._run(keywords))

    def resume(self, step_to_rerun: str | None = None, **options: Any) -> ExecutingRun:
        return self._complete(self._resume(step_to_rerun, options))

    async def async_run(self, **keywords: Any) -> ExecutingRun:
        """Start a run, and return once it has begun."""
        return await self._begun(self._run(keywords))

    async def async_resume(self, step_to_rerun: str | None = None, **options: Any) -> ExecutingRun:
        return await self._begun(self._resume(step_to_rerun, options))

    def cleanup(self) -> None:
        """Do nothing. Metaflow needs this call, but here a run's output is deleted along with its ExecutingRun."""

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *exception: object) -> None:
        self.cleanup()

    async def __aenter__(self) -> "Runner":
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.cleanup()

    def _run(self, keywords: Mapping[str, Any]) -> Launcher:
        """Start `run`. Only the flow knows its parameters' names and kinds, so they are sent as JSON."""
        given = {key: _plain(key, value) for key, value in keywords.items() if value is not None}
        overruled = {f"{prefix}RUN_{key.upper()}" for key in given for prefix in PREFIXES}
        return self._start(["run", "--runner-keywords", _json(given)], overruled)

    def _resume(self, step: str | None, options: Mapping[str, Any]) -> Launcher:
        return self._start(["resume", *filter(None, [step]), *_arguments(options)], set())

    def _start(self, arguments: list[str], unset: set[str]) -> Launcher:
        env = {name: value for name, value in (os.environ | self._env).items() if name not in unset}
        launcher = Launcher()
        command = [*self._command, *arguments, "--runner-attribute-file", launcher.attribute_file]
        try:
            launcher.start(command, env, self._cwd, inherited=self._inherited)
        except OSError as error:
            raise GangflowError(f"The flow cannot be started: {error}. Pass a large value as a file.") from None
        return launcher

    def _complete(self, launcher: Launcher) -> ExecutingRun:
        try:
            if self._show_output:
                launcher.print_until_end()
            launcher.wait()
        finally:
            launcher.stop()  # on Ctrl-C, or a notebook's interrupt
        return ExecutingRun(launcher)

    async def _begun(self, launcher: Launcher) -> ExecutingRun:
        try:
            while launcher.poll() is None and not launcher.attributes():
                await asyncio.sleep(POLL_SECONDS)
        except asyncio.CancelledError:
            await asyncio.to_thread(launcher.stop)
            raise
        return ExecutingRun(launcher)


def _arguments(options: Mapping[str, Any]) -> list[str]:
    """Turn keywords into the options of a command line."""
    arguments: list[str] = []
    for key, value in options.items():
        option = "--" + _OPTIONS.get(key, key).replace("_", "-")
        if value is None or value is False:
            continue
        if value is True:
            arguments.append(option)
        elif key in ("config", "config_value"):
            for name, given in dict(value).items():
                arguments += [option, name, str(given) if isinstance(given, str | os.PathLike) else _json(given)]
        else:
            several = value if isinstance(value, list | tuple | set) else [value]
            arguments += [f"{option}={each}" for each in several]
    return arguments


def _plain(key: str, value: object) -> object:
    """Return a keyword's value as it would be typed, so that 2.5 is refused, not cut, where an integer is wanted."""
    if key in ("tags", "decospecs") and isinstance(value, str):
        return [value]
    return str(value) if isinstance(value, int | float) and not isinstance(value, bool) else value


def _json(value: object) -> str:
    def simplified(item: object) -> object:
        if isinstance(item, Mapping):
            return dict(item)
        return list(item) if isinstance(item, set) else str(item)

    return json.dumps(value, default=simplified)
