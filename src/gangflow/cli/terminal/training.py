"""Words for metrics and for how far training has got, which the terminal and the browser share."""

import json
import math
import time
from typing import TYPE_CHECKING

from gangflow.cli.terminal.text import whole_duration
from gangflow.core.metrics import RESOURCE_UNITS, Progress
from gangflow.core.values import size_text
from gangflow.store.runs import RunRecords

if TYPE_CHECKING:
    from gangflow.store.metrics.reading import TaskMetrics

_STALE_SECONDS = 30.0  # with no new step, and more if steps are usually that far apart


def facts(progress: Progress, now: float | None) -> list[str]:
    """Return the step, its rate, the loss and the time left, where known. `now` is None once the attempt has ended."""
    step = progress["step"]
    total = progress["total_steps"]
    rate = progress["rate"]
    silence = 0 if now is None else now - progress["time"]
    is_stale = step is not None and silence > max(_STALE_SECONDS, 3 * progress["interval"])
    found = []
    if step is not None:
        found.append(f"step {step:,}/{total:,}" if total else f"step {step:,}")
    if is_stale:
        found[-1] += f" for {whole_duration(silence)}"
    elif rate:
        found.append(f"{_rounded(rate, 3)} steps/s" if rate >= 1 else f"{_rounded(1 / rate, 3)} s/step")
    if progress["loss_name"] and progress["loss"] is not None:
        found.append(f"{progress['loss_name']} {value_text(progress['loss'])}")
    if now is not None and progress["seconds_left"] and not is_stale:
        found.append(f"{whole_duration(progress['seconds_left'])} left")
    if now is not None and progress["idle_gpus"]:
        found.append("1 GPU idle" if progress["idle_gpus"] == 1 else f"{progress['idle_gpus']:,} GPUs idle")
    return found


def stored_facts(records: RunRecords, task: "TaskMetrics") -> tuple[list[str], list[str]]:
    """Return the `facts` of a task's last attempt that has any, and the notices of all its attempts."""
    latest = task.latest()
    if not latest:
        return [], []
    numbers = records.attempts_of(task.task)
    is_running = bool(numbers.started - numbers.concluded) and not records.end()
    earlier = dict.fromkeys(text for each in latest[:-1] for text in each["notices"])
    notices = [f"In an earlier attempt: {text}" for text in earlier if text not in latest[-1]["notices"]]
    return facts(latest[-1]["progress"], time.time() if is_running else None), notices + latest[-1]["notices"]


def is_worrying(progress: Progress) -> bool:
    return bool(progress["idle_gpus"]) or math.isnan(progress["loss"] or 0)


def value_text(value: float, name: str = "") -> str:
    """Return a value in a few characters. That of a resource, by its `name`, has its unit."""
    unit = RESOURCE_UNITS.get(name)
    if math.isnan(value):
        return "NaN"
    if not unit:
        return _rounded(value, 4)
    if unit.startswith("B"):
        return size_text(value) + unit[1:]
    if unit == "cores":
        decimals = 3 if 0 < value < 0.1 else 2  # or the axis of an idle gang would read 0.00 throughout
        return f"{value:.{decimals}f} {unit}"
    return f"{value:.0f}{unit}"


def for_json(progress: Progress) -> dict[str, object]:
    """Return the progress with a loss that is not finite as text, since JSON has no such numbers."""
    loss = progress["loss"]
    return {**progress, "loss": loss if loss is None or math.isfinite(loss) else json.dumps(loss)}


def from_json(data: Progress) -> Progress:
    return {**data, "loss": None if data["loss"] is None else float(data["loss"])}


def _rounded(value: float, digits: int) -> str:
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e9 else f"{value:.{digits}g}"
