"""Lays out a chart of lines, for `templates/chart.html` to draw. It knows nothing of ranks or runs.

Shapes are placed in a box of `SIZE` units, which the browser stretches. Text is placed in percent, and keeps its size.
"""

import bisect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

SIZE = 2000
COLOURS = 8
STYLES = 2 * COLOURS  # the colours, and then the same ones dashed
_LARGEST = 1e300  # so that no difference overflows
_TICKS = 5
_DOTTED = 24  # points, up to which each is drawn
_TIPS = 40
_LABELS_APART = 16  # percent


class Spot(NamedTuple):
    """A place on a line, which may stand for many points. With no finite one among them, `y` is NaN."""

    x: float
    y: float
    low: float
    high: float
    has_nan: bool  # or an infinity


class Line(NamedTuple):
    """One line. Several may have one label."""

    label: str
    colour: int | None  # below `STYLES`; None is grey
    spots: list[Spot]
    is_faded: bool = False


class Mark(NamedTuple):
    """An upright line, with a shade up to `end`."""

    x: float
    end: float
    label: str
    title: str


class Axis(NamedTuple):
    """How an axis reads. Its ticks are round numbers of `unit`."""

    text: Callable[[float], str]
    unit: float = 1
    has_zero: bool = False
    is_whole: bool = False  # no tick lies between two units
    is_logarithmic: bool = False


class Shape(NamedTuple):
    """A line as SVG paths."""

    line: Line
    path: str
    band: str  # from the least values to the greatest
    dots: str


class Scale:
    """Maps values to shares of an axis, from 0 to 1."""

    def __init__(self, axis: Axis, values: Sequence[float], margin: float) -> None:
        self.axis = axis
        self._is_logarithmic = axis.is_logarithmic and any(value > 0 for value in values)
        shown = [value for value in values if self.can_show(value)]
        low = self._linear(min(shown, default=0))
        high = self._linear(max(shown, default=1))
        is_from_zero = axis.has_zero and not self._is_logarithmic and low >= 0
        if is_from_zero:
            low = 0
        spare = margin * (high - low)
        if high - low <= max(abs(high) * 1e-12, 1 / _LARGEST):
            spare = abs(high) / 10 if abs(high) > 1 / _LARGEST and not axis.is_whole else 1
        self._low = 0 if is_from_zero else low - spare
        self._span = high + spare - self._low

    def can_show(self, value: float) -> bool:
        return value > 0 if self._is_logarithmic else not math.isnan(value)

    def at(self, value: float) -> float:
        return (self._linear(value) - self._low) / self._span if self.can_show(value) else 0

    def ticks(self) -> list[tuple[float, str]]:
        """Return round values, each as its place in percent and its text."""
        low = self._low
        high = low + self._span
        if not self._is_logarithmic:
            unit = self.axis.unit
            values = [unit * each for each in _round_numbers(low / unit, high / unit, self.axis.is_whole)]
        elif self._span >= 2:
            values = [10.0**power for power in _round_numbers(max(low, -300), min(high, 300), is_whole=True)]
        elif self._span >= 1:
            values = [factor * 10.0**power for power in range(math.floor(low), math.ceil(high)) for factor in (1, 2, 5)]
        else:
            values = _round_numbers(10**low, 10**high, is_whole=False)
        places = [(round(100 * self.at(value), 2), self.axis.text(value)) for value in values]
        return [(place, text) for place, text in places if 0 <= place <= 100]

    def _linear(self, value: float) -> float:
        value = min(max(value, -_LARGEST), _LARGEST)
        return math.log10(max(value, 1 / _LARGEST)) if self._is_logarithmic else value


class Chart:
    """A chart that is ready to draw."""

    def __init__(self, title: str, note: str, lines: list[Line], marks: list[Mark], across: Axis, up: Axis) -> None:
        """`note` stands beside the title."""
        self.title = title
        self.note = note
        self._lines = lines
        self._marks = marks
        spots = [spot for line in lines for spot in line.spots]
        self.across = Scale(across, [*(spot.x for spot in spots), *(mark.x for mark in marks)], 0)
        self.up = Scale(up, [value for spot in spots for value in (spot.low, spot.high)], 0.05)

    def shapes(self) -> list[Shape]:
        """Return the lines in the order of drawing: the grey and the faded ones first, and the first colour last."""
        lines = sorted(self._lines, key=lambda it: (it.colour is not None, not it.is_faded, -(it.colour or 0)))
        return list(map(self._shape, lines))

    def marks(self) -> Iterator[tuple[float, float, str, str]]:
        """Yield each mark's place and width in percent, its label if there is room for it, and its title."""
        labelled = -math.inf
        for mark in sorted(self._marks):
            place = round(100 * self.across.at(mark.x), 2)
            has_room = place - labelled >= _LABELS_APART
            if has_room:
                labelled = place
            width = round(100 * self.across.at(mark.end) - place, 2)
            yield place, max(width, 0), mark.label if has_room else "", mark.title

    def nans(self) -> str:
        """Return a path with a stroke wherever a value is not finite."""
        places = {self._x(spot) for line in self._lines for spot in line.spots if spot.has_nan}
        return "".join(f"M{x} 0V{SIZE}" for x in sorted(places))

    def tips(self) -> Iterator[tuple[float, float, str]]:
        """Yield strips of the chart, each as its place and its width in percent, and the values that lie there."""
        found: dict[int, dict[str, str]] = {}
        middles = [(strip + 0.5) / _TIPS for strip in range(_TIPS)]
        for line in self._lines:
            if line.colour is None:
                continue
            label = f"{line.label}, lost" if line.is_faded else line.label
            spots = sorted(line.spots, key=lambda spot: spot.x)
            for strip, middle in enumerate(middles):
                after = bisect.bisect(spots, middle, key=lambda spot: self.across.at(spot.x))
                for spot in spots[max(after - 1, 0) : after + 1]:
                    if abs(self.across.at(spot.x) - middle) <= 0.51 / _TIPS:
                        text = f"{label}: {self.up.axis.text(spot.y)} at {self.across.axis.text(spot.x)}"
                        found.setdefault(strip, {})[label] = text
        for strip, texts in found.items():
            yield 100 * strip / _TIPS, 100 / _TIPS, "\n".join(texts.values())

    def _shape(self, line: Line) -> Shape:
        path = []
        band = []
        dots: list[str] = []
        for stretch in self._stretches(line.spots):
            places = [self._place(spot, spot.y) for spot in stretch]
            path.append(f"M{'L'.join(places)}")
            if len(line.spots) <= _DOTTED or len(stretch) == 1:
                dots += (f"M{place}h0" for place in places)
            if line.colour is not None and any(spot.low < spot.high for spot in stretch):
                outline = [self._place(spot, spot.high) for spot in stretch]
                outline += (self._place(spot, spot.low) for spot in reversed(stretch))
                band.append(f"M{'L'.join(outline)}z")
        return Shape(line, "".join(path), "".join(band), "".join(dots))

    def _stretches(self, spots: list[Spot]) -> list[list[Spot]]:
        """Break a line where it has no value, and where it goes back."""
        stretches: list[list[Spot]] = [[]]
        for spot in spots:
            is_shown = self.up.can_show(spot.y)
            if not is_shown or (stretches[-1] and spot.x < stretches[-1][-1].x):
                stretches.append([])
            if is_shown:
                stretches[-1].append(spot)
        return list(filter(None, stretches))

    def _x(self, spot: Spot) -> int:
        return round(SIZE * self.across.at(spot.x))

    def _place(self, spot: Spot, value: float) -> str:
        return f"{self._x(spot)} {round(SIZE * (1 - self.up.at(value)))}"


def _round_numbers(low: float, high: float, is_whole: bool) -> list[float]:
    """Return about `_TICKS` multiples of 1, 2 or 5 times a power of ten, between two numbers."""
    least = max((high - low) / _TICKS, 1 if is_whole else 1 / _LARGEST)
    power = 10.0 ** math.floor(math.log10(least))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)
    return [count * gap for count in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
