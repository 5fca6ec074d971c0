"""The commands that hand this terminal to a rank: `gangflow debug`, and `gangflow exec --tty`."""

import asyncio
import signal
from collections.abc import Coroutine, Sequence
from typing import Any

import click

from gangflow.cli.terminal.console import Console
from gangflow.core.aio import first_of
from gangflow.core.task_ids import step_name
from gangflow.core.terminals import UserTerminal
from gangflow.exception import GangflowError
from gangflow.gang.backends import control
from gangflow.gang.backends.base import Member
from gangflow.kube.login.prompts import can_read_terminal
from gangflow.store.commands import on_run
from gangflow.store.runs import RunRecords

_LOOK_SECONDS = 1.0
_WAITING = "Waiting for {who} to stop in the debugger. Ctrl-C leaves the run as it is."


def debug(records: RunRecords, task: str | None, rank: int | None) -> int:
    """Serve a run's prompts until it ends or the user leaves, and return the exit code."""
    if not can_read_terminal():
        raise GangflowError("`gangflow debug` needs a terminal on its standard input. Over ssh, give `ssh -t`.")
    return asyncio.run(_until_signalled(_debug(records, task, rank)))


def run_on_terminal(member: Member, command: Sequence[str]) -> int:
    """Run a command beside a rank, on a terminal that is joined to this one, and return its exit code."""
    return asyncio.run(_until_signalled(control.run_on_terminal(member, command, UserTerminal(1))))


async def _debug(records: RunRecords, task: str | None, rank: int | None) -> int:
    troubles: set[str] = set()

    def say(text: str) -> None:
        if text not in troubles:
            troubles.add(text)
            click.echo(text, err=True)

    console = Console(records, say, rank=rank)
    await first_of(console.serve(until_left=True), _follow(records, console, task, rank))
    if records.end():
        click.echo(f"Run {records} has ended. {on_run(records, 'why')} says how.", err=True)
    return 0


async def _follow(records: RunRecords, console: Console, chosen: str | None, rank: int | None) -> None:
    """Have the console watch each attempt as it begins, until the run ends. Say when it has nothing to do."""
    idle_looks = 0
    while not await asyncio.to_thread(records.end):
        for task, start in (await asyncio.to_thread(records.open_attempts)).items():
            if chosen in (None, task, step_name(task)) and not console.is_watching(task):
                console.watch(task, start["attempt"])
        idle_looks = idle_looks + 1 if console.is_idle else 0
        if idle_looks == 3:
            click.echo(_WAITING.format(who="a rank" if rank is None else f"rank {rank}"), err=True)
        await asyncio.sleep(_LOOK_SECONDS)


async def _until_signalled(work: Coroutine[Any, Any, int]) -> int:
    """Do the work. A signal that would end this process cancels it instead, so that it restores the terminal."""
    loop = asyncio.get_running_loop()
    signals = asyncio.Queue[int]()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        loop.add_signal_handler(number, signals.put_nowait, 128 + number)
    return await first_of(work, signals.get())
