"""A standby's own side. A *standby* is the next attempt's process, started before that attempt.

It loads libraries, and waits on a socket. It runs none of the user's code until it is woken, and answers only if it is
then as good as a fresh interpreter. Otherwise it exits, and the attempt starts as a first one does.

- A step's standby is a fork of the fork server, which has the leading imports already. It adds the late one.
- A script's is the script's own command line, held in its `sitecustomize`. So Python itself goes on to run the script,
  and to end it, and `sys.argv`, `__main__`, tracebacks and exit codes need no imitating.
"""

import gc
import importlib
import json
import marshal
import os
import select
import sys
from collections.abc import Callable
from typing import NoReturn, TypedDict

from gangflow.core import main_file
from gangflow.core.debug import ignoring
from gangflow.gang import debugger
from gangflow.gang.agent.config import CONTROL_SOCKET
from gangflow.gang.forkserver import leading_imports
from gangflow.gang.forkserver.late import LateImport, captured_output
from gangflow.gang.forkserver.late_notes import PACED, SIGN, VARIABLE, note_loaded
from gangflow.gang.forkserver.libraries import Libraries, NeedsNewInterpreter, is_customized, read_at_import
from gangflow.gang.forkserver.pacing import paced

_LOOK_SECONDS = 0.25


class Hold(TypedDict):
    """What a script's Python needs to be a standby."""

    socket: int
    usable: int | None  # as `NeedsNewInterpreter` gives it


def hold_step(libraries: Libraries, socket: int, folder: str) -> None:
    """Make the late import once it is due, and return when the next attempt begins."""
    debugger.enable(os.path.join(os.path.dirname(folder), CONTROL_SOCKET))  # the late import may load pdb, and hide it
    late = LateImport(libraries, folder)
    _wait(late, folder, socket, _leave)
    if not (libraries.are_current() and late.suits_now()):
        _leave()
    answer(socket)


def hold_script(
    text: str, folder: str, source: str, environment: dict[str, str], customize: Callable[[], None]
) -> None:
    """Load a script's libraries, and return with the next attempt's variables when it begins.

    `text` is a `Hold` in JSON, and `environment` is what this process was started with. `customize` runs the next
    `sitecustomize` on the path, which may say where the libraries are.
    """
    hold: Hold = json.loads(text)

    def start_again(usable: int | None = hold["usable"]) -> NoReturn:
        again: Hold = {"socket": hold["socket"], "usable": usable}
        os.set_inheritable(hold["socket"], True)
        os.execve(sys.executable, sys.orig_argv, environment | {VARIABLE: f"{source}\n{json.dumps(again)}"})

    os.set_inheritable(hold["socket"], False)
    if is_customized():
        _leave()
    customize()
    module = sys.orig_argv[2] if sys.argv[0] == "-m" else None
    first = os.getcwd() if module else main_file.first_on_path(sys.argv[0])
    libraries = Libraries()
    try:
        with captured_output(folder) as output, paced(os.path.join(folder, PACED)):
            libraries.load_script(first, module, hold["usable"])
    except NeedsNewInterpreter as needs:
        start_again(needs.usable)
    if sys.modules.keys().isdisjoint(leading_imports.LIBRARIES):
        _leave()  # there is no time to gain
    late = LateImport(libraries, folder)
    _wait(late, folder, hold["socket"], start_again)
    with open(hold["socket"], "rb", closefd=False) as file:
        cwd, variables = marshal.load(file)
    is_same = read_at_import(variables) == read_at_import(environment) and os.path.samefile(cwd, os.curdir)
    importlib.invalidate_caches()
    if not (is_same and libraries.are_current() and late.suits_now([first])) or libraries.are_hidden_by(first):
        _leave()
    for name in environment.keys() - variables.keys():
        os.environ.pop(name, None)
    os.environ.update({name: value for name, value in variables.items() if environment.get(name) != value})
    libraries.renew()
    gc.unfreeze()
    answer(hold["socket"])
    os.close(hold["socket"])
    for stream, written in zip((sys.stdout, sys.stderr), output, strict=True):
        stream.buffer.write(written)
        stream.flush()


def until_woken(socket: int) -> None:
    """Wait for the sign, and exit if the other end closes first."""
    with ignoring(OSError):
        if os.read(socket, 1) == SIGN:
            return
    _leave()


def answer(socket: int) -> None:
    """Tell the other end that this process takes the attempt."""
    try:
        os.write(socket, SIGN)
    except OSError:
        _leave()


def _wait(late: LateImport, folder: str, socket: int, on_failure: Callable[[], NoReturn]) -> None:
    poll = select.poll()
    poll.register(socket, select.POLLIN)
    is_woken = False
    while not is_woken:
        is_woken = bool(poll.poll(_LOOK_SECONDS * 1000))
        if late.is_due() and not late.make():
            on_failure()
        note_loaded(folder)
    until_woken(socket)


def _leave() -> NoReturn:
    os._exit(0)
