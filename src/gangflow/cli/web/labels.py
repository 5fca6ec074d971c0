"""Tells runs apart in a few words, from their records alone."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gangflow.core.records import Run
from gangflow.store import description

_SHORT = 40  # characters of a value that is shown whole


class Label(NamedTuple):
    """What a run was given."""

    whole: str  # its command, or a flow's parameters
    differing: str  # the part in which it differs from other runs of its name


def whole(run: Run) -> str:
    """Return a run's command, or a flow's parameters."""
    return _line(run, description.parameters_of(run)) if run["kind"] == "flow" else description.command_of(run)


def of_runs(runs: Sequence[Run]) -> list[Label]:
    """Return each run's label. A run that has recorded nothing is not compared, or all else would differ from it."""
    by_name: dict[str, list[int]] = {}
    for place, run in enumerate(runs):
        if _is_recorded(run):
            by_name.setdefault(run["flow"], []).append(place)
    differing: list[dict[str, str]] = [{} for _ in runs]
    for places in by_name.values():
        for name, texts in description.differences([description.inputs_of(runs[it]) for it in places]).items():
            for place, text in zip(places, _without_shared_words(texts), strict=True):
                if text is not None:
                    differing[place][name] = text
    return [Label(whole(run), _line(run, own)) for run, own in zip(runs, differing, strict=True)]


def _is_recorded(run: Run) -> bool:
    return run["kind"] == "flow" or "launch" in run


def _line(run: Run, inputs: Mapping[str, str]) -> str:
    if run["kind"] == "flow":
        return " ".join(f"{name}={text}" for name, text in inputs.items())
    return " ".join(_argument(name, text) for name, text in inputs.items())


def _argument(name: str, text: str) -> str:
    """Write an argument as it may have been typed."""
    if name.isdecimal():
        return text
    if name.startswith("-"):
        return name if text == "given" else f"{name} {text}"
    return f"{name}={text}"


def _without_shared_words(texts: Sequence[str | None]) -> list[str | None]:
    """Cut long texts, such as a shell's lines, to the words that differ and the one before them."""
    split = {text: text.split(" ") for text in texts if text is not None}
    if len(split) < 2 or max(map(len, split)) <= _SHORT:
        return list(texts)
    start = max(_shared_start(list(split.values())) - 1, 0)
    shared_end = _shared_start([words[:start:-1] for words in split.values()])

    def cut(words: list[str]) -> str:
        return " ".join(["…"] * bool(start) + words[start : len(words) - shared_end] + ["…"] * bool(shared_end))

    return [None if text is None else cut(split[text]) for text in texts]


def _shared_start(lines: list[list[str]]) -> int:
    """Count the words with which all lines begin."""
    return len(list(itertools.takewhile(lambda words: len(set(words)) == 1, zip(*lines, strict=False))))
