"""Draws a board. It is the only module that loads rich, which is given users' words as `Text`, never as markup."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from typing import TextIO

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.text import Text

from gangflow.cli.terminal import training
from gangflow.cli.terminal.board import Board, Step, Task
from gangflow.cli.terminal.text import duration, plain, whole_duration
from gangflow.core.task_ids import name_ranks
from gangflow.core.values import size_text

_STYLES = {"failed": "red", "running": "cyan", "saving": "cyan", "done": "green", "stopped": "dim"}
_MOST_BARS = 4
_LONGEST_NAME = 24
_INDENT = "    "


class View:
    """Turns a board into the lines of one frame."""

    def __init__(self, file: TextIO, ranks: Container[int] | None) -> None:
        self._console = Console(file=file, force_terminal=True)
        self._ranks = ranks
        if self._console.options.ascii_only:
            self._spinner = "|/-\\"
            self._done = "+"
            self._pending = "."
        else:
            self._spinner = "⠋⠙⠸⢰⣠⣄⡆⠇"
            self._done = "✓"
            self._pending = "·"

    def draw(self, board: Board, uploaded: tuple[int, float], now: float, width: int, height: int) -> list[str]:
        """Return at most `height` lines, none of which wraps. `uploaded` is the launcher's upload, with its rate."""
        self._console.size = width, height
        lines = [Text(f"  {_upload(*uploaded)}", "cyan")] if uploaded[0] else []
        lines += self._steps(board, now, width, height - len(lines))
        with self._console.capture() as captured:
            for line in lines[:height]:
                line.truncate(width - 1, overflow="crop" if self._console.options.ascii_only else "ellipsis")
                self._console.print(line, soft_wrap=True)
        return captured.get().splitlines()

    def _steps(self, board: Board, now: float, width: int, height: int) -> list[Text]:
        """Return a row for each step, with its details.

        If they do not fit, finished and idle steps are only counted.
        """
        steps = list(board.steps.values())
        details = {step.name: list(self._details(board, step, now)) for step in steps if step.active or step.queued}
        above: list[Text] = []
        below: list[Text] = []
        if len(steps) + sum(map(len, details.values())) > height:
            done = [step for step in steps if step.is_done]
            idle = [step for step in steps if not step.is_done and step.name not in details]
            above = [Text.assemble((self._done, "green"), f" {len(done)} steps done")] if done[1:] else []
            below = [Text(f"{self._pending} {len(idle)} more steps", "dim")] if idle[1:] else []
            counted = {*(done if above else ()), *(idle if below else ())}
            steps = [step for step in steps if step not in counted]
        room = max(height - len(above) - len(steps) - len(below), 0)
        for number, name in enumerate(sorted(details, key=lambda name: len(details[name]))):
            details[name] = _cut(details[name], room // (len(details) - number))
            room -= len(details[name])
        pad = min(max((len(step.name) for step in steps), default=0), _LONGEST_NAME)
        rows = (line for step in steps for line in (self._row(step, now, pad, width), *details.get(step.name, ())))
        return _cut([*above, *rows, *below], height)

    def _row(self, step: Step, now: float, pad: int, width: int) -> Text:
        style = "" if step.done else "dim"
        if step.active:
            style = "bold"
        name = Text(step.name, style)
        name.truncate(pad, overflow="crop", pad=True)
        mark = (self._done, "green") if step.is_done else (self._pending, "dim")
        if step.active:
            mark = self._spinner[int(now * 4) % len(self._spinner)], "cyan"
        row = Text.assemble(mark, " ", name, "  ")
        facts = []
        if step.is_done:
            if step.done > 1:
                facts.append(f"{step.done:,} tasks")
            if step.began is not None:
                facts.append(duration(step.ended - step.began))
        elif step.foreach and step.total:
            running = sum(task.is_running for task in step.active.values())
            left = step.seconds_left(now)
            facts.append(f"{step.done:,}/{step.total:,}")
            if running:
                facts.append(f"{running} running")
            if left:
                facts.append(f"{whole_duration(left)} left")
            row.append_text(self._bar(step, max(min(width - pad - 52, 30), 5))).append("  ")
        elif step.has_pods and step.began is not None:
            states = Counter(task.ranks[0].state for task in step.active.values() if task.name != step.name)
            facts.append(whole_duration(max(now - step.began, 0)))
            facts += [f"{count:,} {'pod' if count == 1 else 'pods'} {state}" for state, count in sorted(states.items())]
        elif step.active and step.began is not None:
            task = next(iter(step.active.values()))
            facts = [whole_duration(max(now - step.began, 0)), _whereabouts(task)]
            if task.attempt:
                facts.append(f"attempt {task.attempt + 1}")
        if step.reused:
            facts.append("reused" if step.reused == step.total else f"{step.reused:,} reused")
        if step.caught:
            facts.append(f"{step.caught:,} caught")
        return row.append("  ".join(facts))

    def _bar(self, step: Step, width: int) -> Text:
        bar = ProgressBar(step.total, step.done, width, complete_style="cyan")
        return Text.assemble(*((part.text, part.style or "") for part in self._console.render(bar)))

    def _details(self, board: Board, step: Step, now: float) -> Iterator[Text]:
        """Yield the lines under a step's row, the most telling first, since the last may not fit."""
        tasks = list(step.active.values())

        def detail(task: Task, text: str, style: str = "") -> Text:
            label = f"{task.name} " if step.foreach else ""
            if step.has_pods and task.name != step.name:
                label = f"{task.name}: "
            return Text(f"{_INDENT}{label}{plain(text)}", style)

        waits: dict[str, list[Task]] = {}
        for task in tasks:
            if task.waits_for:
                waits.setdefault(task.waits_for, []).append(task)
        for reason, (task, *others) in waits.items():
            verb = f"and {len(others)} more wait" if others else "waits"
            text = f"{verb}: {' '.join(reason.split())}"
            first, *rest = detail(task, text).wrap(self._console, max(self._console.width - 7, 20))[:3]
            yield from (Text(line, "yellow") for line in (first.plain, *(f"{_INDENT}  {it.plain}" for it in rest)))
        if step.queued and board.lacks_workers():
            yield Text(f"{_INDENT}{step.queued:,} queued behind --max-workers {board.max_workers}", "dim")
        for task in tasks:
            amount, rate = task.upload(now)
            if amount:
                yield detail(task, _upload(amount, rate), "cyan")
        for task in tasks:
            facts = training.facts(task.progress, now) if task.progress else []
            if task.progress and facts:
                yield detail(task, "  ".join(facts), "yellow" if training.is_worrying(task.progress) else "")
        bars = [detail(task, text) for task in tasks for text in self._bars(task)]
        yield from bars[:1] if step.has_pods and len(bars) > _MOST_BARS else bars
        for task in tasks:
            if len(task.ranks) > 1:
                yield from (detail(task, text, _STYLES.get(state, "yellow")) for state, text in _ranks(task))

    def _bars(self, task: Task) -> list[str]:
        if len(task.ranks) == 1:
            return [task.ranks[0].bar] if task.ranks[0].bar else []
        shown = [n for n, rank in enumerate(task.ranks) if rank.bar and (self._ranks is None or n in self._ranks)]
        bars = list(_grouped(shown, lambda n: task.ranks[n].bar).items())
        if len(bars) > _MOST_BARS:
            bars = [(bars[0][0], bars[0][1][:1])]
        return [f"{name_ranks(ranks, 2)}: {bar}" for bar, ranks in bars]


def _ranks(task: Task) -> list[tuple[str, str]]:
    """Return a line for each state and node, the rarest state first. A state on many nodes gets one line."""
    rows = []
    by_state = _grouped(range(len(task.ranks)), lambda n: task.ranks[n].state)
    for state, ranks in sorted(by_state.items(), key=lambda group: (group[0] != "failed", len(group[1]))):
        by_node = _grouped(ranks, lambda n: task.ranks[n].node)
        if len(by_node) > 8:
            by_node = {f"{len(by_node)} nodes: {', '.join(list(by_node)[:8])}": ranks}
        rows += [(name_ranks(there, 4), state, node) for node, there in by_node.items()]
    pad = max(len(names) for names, _, _ in rows)
    return [(state, f"{names:{pad}}  {state:8}  {node}") for names, state, node in rows]


def _grouped(ranks: Sequence[int], key: Callable[[int], str]) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = {}
    for rank in ranks:
        groups.setdefault(key(rank), []).append(rank)
    return groups


def _whereabouts(task: Task) -> str:
    if len(task.ranks) > 1:
        return f"{len(task.ranks)} ranks"
    rank = task.ranks[0]
    return f"{rank.state} on {plain(rank.node)}" if rank.node else rank.state


def _upload(amount: int, rate: float) -> str:
    speed = f" at {rate / 1e6:,.1f} MB/s" if rate else ""
    return f"uploading {size_text(amount)}{speed}"


def _cut(lines: list[Text], room: int) -> list[Text]:
    if len(lines) <= room or room < 2:
        return lines[:room]
    return [*lines[: room - 1], Text(f"{_INDENT}and {len(lines) - room + 1} more lines", "dim")]
