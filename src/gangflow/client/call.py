"""`call`: a function on many ranks, from a notebook, a REPL or a file.

A call is a script's run whose script is a pickle. It passes through these:

    client/call.py ─► cli/call.py ─► runner/script/call.py ─► task/call.py ─► task/called.py
    pickles it        the launcher   plans and stores it      fetches it      calls it, and pickles the value
"""

import functools
import inspect
import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from gangflow.client import call_pickles, scope
from gangflow.client.call_pickles import Definitions, Payload, Secrets
from gangflow.client.launcher import Launcher
from gangflow.client.submission import plain
from gangflow.core import redaction
from gangflow.core.debug import ignoring
from gangflow.core.location import IMPORT_ROOT, is_installed
from gangflow.core.previews import preview
from gangflow.core.script import CallRequest, Script
from gangflow.core.settings import Settings
from gangflow.exception import CallFailed, GangflowError, nearest
from gangflow.store import lookup
from gangflow.store.blobs import CHUNK, Blobs
from gangflow.store.commands import on_run
from gangflow.store.runs import RunRecords
from gangflow.store.secret_places import Finder

_LAUNCHER = "import sys; del sys.path[0]; from gangflow.cli.call import main; main()"
_MOST_SHOWN = 50  # arguments, in the run's record


def call(
    function: Callable[..., Any],
    args: Iterable[object] = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    quiet: bool = False,
    ranks: str | None = None,
    **options: Any,
) -> list[Any]:
    """Run `function(*args, **kwargs)` on every rank of a gang, show its output, and return each rank's value.

    `options` are those of `Script`, such as `nodes`, `nproc_per_node`, `kubernetes` and `retries`. `quiet` and `ranks`
    choose the output, as for `gangflow run`. A failure raises `CallFailed`, and an interrupt stops the gang.
    """
    __tracebackhide__ = True  # for IPython and pytest
    payload = _checked(function, args, kwargs)
    script = _script(options)
    secrets = {name: os.environ.get(name) for name in script.secrets}
    redaction.of_task().add(filter(None, secrets.values()))  # for the arguments' texts
    launcher = Launcher()
    try:
        definitions, has_code = _write(launcher.path("call"), payload, secrets)
        request = _request(payload, launcher.path("call"), has_code)
        message = {"script": script._asdict(), "call": request, "quiet": quiet, "ranks": ranks}
        command = [sys.executable, "-c", _LAUNCHER, launcher.attribute_file]
        launcher.start(command, request=json.dumps(message, default=plain).encode() + b"\n")
        outcome = _follow(launcher)
    finally:
        launcher.remove_files()  # a notebook keeps the frames of its last exception
    if "error" in outcome:
        raise GangflowError(outcome["error"])
    if outcome["state"] != "succeeded":
        raise CallFailed(outcome["text"], outcome["run"], outcome["state"], outcome["report"])
    return _values(RunRecords(scope.opened(outcome["store"]), *outcome["run"].split("/")), secrets, definitions)


def returned(run: str) -> list[Any]:
    """Return each rank's value of an earlier call. `run` is `NAME/ID`, or a name for your newest run of it."""
    records = lookup.own_run(scope.store(), str(run), Settings.load().user())
    record = records.run().get("call")
    if not record:
        raise GangflowError(f"Run {records} was not started by gangflow.call, so it has returned nothing.")
    return _values(records, {name: os.environ.get(name) for name in record["secrets"]}, {})


def _checked(function: Callable[..., Any], args: Iterable[object], kwargs: Mapping[str, object] | None) -> Payload:
    """Refuse at once what would fail on every rank."""
    if call_pickles.LOADING in os.environ:
        raise GangflowError(
            "A rank has imported a module that makes a gangflow.call at its top. "
            'Put that call under `if __name__ == "__main__":`, or into another file.'
        )
    if not callable(function):
        raise GangflowError(
            f"call takes a function, and got a {type(function).__name__}. Write call(train, args=(...)), with no "
            "brackets after the function."
        )
    if not isinstance(args, tuple | list):
        raise GangflowError(f"args must be a tuple or a list, not a {type(args).__name__}. Write args=(value,).")
    if not isinstance(kwargs, Mapping | None) or not all(isinstance(name, str) for name in kwargs or ()):
        raise GangflowError('kwargs must be a dict with text keys, as in kwargs={"lr": 0.1}.')
    payload = Payload(function, tuple(args), dict(kwargs or {}))
    try:
        with ignoring(ValueError):  # a built-in function may have no signature
            inspect.signature(function, follow_wrapped=False).bind(*payload.args, **payload.kwargs)
    except TypeError as error:
        raise GangflowError(f"{_name(function)} cannot take those args and kwargs: {error}.") from None
    return payload


def _script(options: dict[str, Any]) -> Script:
    known = {*Script._fields, "args", "kwargs", "quiet", "ranks"} - {"command", "sweep", "max_workers"}
    for name in options.keys() - known:
        hint = nearest(name, known)
        raise GangflowError(f"call has no option '{name}'. The function's own arguments go in kwargs=. {hint}")
    script = Script([], **options)
    secrets = [script.secrets] if isinstance(script.secrets, str) else list(script.secrets)
    return script._replace(secrets=list(dict.fromkeys(secrets)))


def _name(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def _write(path: Path, payload: Payload, secrets: Secrets) -> tuple[Definitions, bool]:
    """Pickle the call into a file, and check that no secret is left in that."""
    try:
        with path.open("wb") as file:
            written = call_pickles.dump_call(file, payload, secrets)
    except OSError as error:
        raise GangflowError(
            f"The call cannot be written to {path}: {error}. Set TMPDIR to a folder with room."
        ) from None
    for name, secret in secrets.items():
        if secret and _holds(path, secret):
            raise GangflowError(
                f"The function or its arguments hold a part or an encoded form of the secret {name}, which would be "
                f"stored. Have the function work it out from os.environ[{name!r}]."
            )
    return written


def _holds(path: str | Path, secret: str) -> bool:
    redactor = redaction.Redactor()
    redactor.add([secret])
    finder = Finder(redactor, 0)
    with open(path, "rb") as file:
        for part in iter(lambda: file.read(CHUNK), b""):
            finder.feed(part)
    return bool(finder.places())


def _request(payload: Payload, pickle: Path, has_code: bool) -> CallRequest:
    standard = os.path.dirname(os.__file__)
    paths = [os.path.abspath(path) for path in sys.path]
    border = paths.index(standard) if standard in paths else len(paths)

    def own(entries: list[str]) -> list[str]:
        found = (path for path in entries if not is_installed(path) and not Path(path).is_relative_to(standard))
        return [os.path.relpath(path) for path in found if path != IMPORT_ROOT and os.path.exists(path)]

    return {
        "function": _name(payload.function),
        "arguments": _texts(payload),
        "pickle": str(pickle),
        "python": call_pickles.PYTHON if has_code else None,
        "first_paths": own(paths[:border]),
        "last_paths": own(paths[border:]),
        "file": _main_file(),
        "modules": sorted({name.partition(".")[0] for name in list(sys.modules)}),
    }


def _main_file() -> str | None:
    """Return the file that the user has run, unless this is a notebook, a REPL or an installed program."""
    file = str(vars(sys.modules["__main__"]).get("__file__", ""))
    return os.path.abspath(file) if file.endswith(".py") and os.path.isfile(file) and not is_installed(file) else None


def _texts(payload: Payload) -> dict[str, str]:
    """Return a short text of each argument, by the name of its parameter."""
    names: list[str] = []
    with ignoring(TypeError, ValueError):
        parameters = inspect.signature(payload.function, follow_wrapped=False).parameters.values()
        names = [it.name for it in parameters if it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD)]
    args = payload.args[:_MOST_SHOWN]
    given = {names[at] if at < len(names) else f"args[{at}]": value for at, value in enumerate(args)} | payload.kwargs
    return {name: preview(name, given[name]) or f"<{type(given[name]).__name__}>" for name in list(given)[:_MOST_SHOWN]}


def _follow(launcher: Launcher) -> dict[str, Any]:
    """Show the launcher's output until it ends, and return what it says of the run."""
    try:
        launcher.print_until_end()
    except BaseException:  # Ctrl-C, or a notebook's interrupt
        _stop(launcher)
        raise
    code = launcher.wait()
    return launcher.attributes() or {"error": f"The run's launcher ended with code {code}. See `gangflow ps`."}


def _stop(launcher: Launcher) -> None:
    """Stop the gang, and wait until it is gone. A further interrupt cuts the grace period short, as Ctrl-C does."""
    launcher.interrupt()
    try:
        launcher.print_until_end()
    except KeyboardInterrupt:
        launcher.interrupt()
        launcher.print_until_end()
    finally:
        if launcher.poll() is not None:
            launcher.wait()
    outcome = launcher.attributes() or {}
    if outcome.get("state") == "stopped":
        print(outcome["text"], file=sys.stderr, flush=True)


def _values(records: RunRecords, secrets: Secrets, definitions: Definitions) -> list[Any]:
    """Load the values in the verdict of the attempt that has succeeded."""
    verdicts = records.verdicts(records.flow)
    if not verdicts or "values" not in verdicts[-1]:
        raise GangflowError(f"Run {records} has not succeeded, so it has no values. See {on_run(records, 'why')}.")
    blobs = Blobs(records.store)
    unpickler = call_pickles.value_unpickler(secrets, definitions)
    values = []
    for rank, ref in enumerate(verdicts[-1]["values"]):
        try:
            values.append(blobs.load(ref, unpickler) if ref else None)
        except Exception as error:  # a user's class may raise anything
            raise GangflowError(
                f"Run {records} has succeeded, but the value of rank {rank} cannot be loaded here: "
                f"{str(error).rstrip('.')}. Once that is mended, gangflow.returned('{records}') gives the values."
            ) from (None if isinstance(error, GangflowError | ImportError) else error)
    return values
