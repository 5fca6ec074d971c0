"""Formats tracebacks and stacks with the user's frames only."""

import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterable

from gangflow.core import redaction
from gangflow.core.causes import Cause
from gangflow.core.location import PACKAGE, is_ours
from gangflow.exception import GangflowError, StoreError, TimeoutException

_ENTRY = os.path.join(PACKAGE, "task", "main.py")
_LIMIT = 20_000  # characters; a cause travels in messages and records
_FRAMES = r"Traceback \(most recent call last\):\n(?:(?: .*)?\n)+"
# A DataLoader raises its worker's error again, with the original below it.
_PRINTED = (
    rf"(?m)^(?P<ignored>Exception ignored .*\n)?{_FRAMES}(?P<name>[\w.]+)(?:: (?P<message>.*))?$"
    rf"(?:\nOriginal {_FRAMES}.*)?"
)
_CHAINED = ("direct cause of the following exception:", "another exception occurred:")


def cause_of(error: BaseException) -> Cause:
    """Describe an exception of this task process, with no secret in it."""
    kind = type(error)
    redactor = redaction.of_task()
    summary = traceback.TracebackException.from_exception(error)
    chained: traceback.TracebackException | None = summary
    while chained:
        chained.stack[:] = [frame for frame in chained.stack if not is_ours(frame.filename)]
        chained = chained.__cause__ or chained.__context__
    cause: Cause = {"kind": "exception", "type": f"{kind.__module__}.{kind.__qualname__}", "message": str(summary)}
    if summary.stack or not isinstance(error, GangflowError):
        cause["traceback"] = redactor.text("".join(summary.format())).rstrip()[-_LIMIT:]
    if isinstance(error, SystemExit):
        cause.update({"kind": "exit_code", "message": f"the step called exit({error.code!r})"})
        if isinstance(error.code, int):
            cause["exit_code"] = error.code % 256
    elif isinstance(error, TimeoutException):
        cause["kind"] = "timeout"
    elif isinstance(error, StoreError):
        cause["kind"] = "store"
    elif isinstance(error, MemoryError):
        cause["kind"] = "out_of_memory"
    cause["message"] = redactor.text(cause["message"])[:_LIMIT]
    return cause


def exit_code(error: BaseException) -> int:
    """Print what Python would if this error ended the program, and return the code that it would exit with."""
    if not isinstance(error, SystemExit):
        print(cause_of(error).get("traceback") or error, file=sys.stderr)
        return 1
    if error.code is None or isinstance(error.code, int):
        return (error.code or 0) % 256
    print(error.code, file=sys.stderr)
    return 1


def from_output(lines: Iterable[str]) -> Cause | None:
    """Find the exception that ended a script in the last lines of its standard error."""
    text = re.sub(r"(?m)^\[rank\d+\]: ?", "", "\n".join(lines))  # as torch.distributed prefixes it
    printed = [found for found in re.finditer(_PRINTED, text) if not found["ignored"]]
    while printed:
        found = printed.pop()
        name = found["name"]
        if name.endswith(("ChildFailedError", "CalledProcessError")) and printed:
            continue
        start = found.start()
        while printed and text[:start].rstrip().endswith(_CHAINED):
            start = printed.pop().start()
        kind = name if "." in name else f"builtins.{name}"
        chain = text[start : found.end()][-_LIMIT:]
        return {"kind": "exception", "type": kind, "message": found["message"] or "", "traceback": chain}
    return None


def from_dump(dump: str, redactor: redaction.Redactor) -> str:
    """Rewrite what `faulthandler` wrote as tracebacks read: the main thread first, the latest call last."""
    threads: list[str] = []
    for block in reversed(re.split(r"(?m)^(?:Current thread|Thread|Stack) .*$", dump)[1:]):
        stack = from_frames(re.findall(r'File "(.*)", line (\d+) in (.*)', block))
        if stack:
            threads.append(f"Thread {len(threads)}:\n{stack}" if threads else stack)
    return redactor.text("\n".join(threads))[:_LIMIT]


def from_frames(frames: list[tuple[str, str, str]]) -> str:
    """Format one thread's stack. Each frame is a file, a line and a function, and the latest call is first."""
    return "\n".join(_frame(file, int(line), name) for file, line, name in reversed(_above_ours(frames)))


def _above_ours(frames: list[tuple[str, str, str]]) -> list[tuple[str, str, str]]:
    """Return the user's frames above the task's entry point. Those below are of the processes it was forked from."""
    entry = next((n for n, frame in enumerate(frames) if frame[0] == _ENTRY), len(frames))
    return [frame for frame in frames[:entry] if not is_ours(frame[0])]


def _frame(file: str, line: int, name: str) -> str:
    return f'  File "{file}", line {line}, in {name}\n    {linecache.getline(file, line).strip()}'.rstrip()
