"""Pure rules for the names of an attempt's series, so that a name means the same series in every attempt.

Several writers of a rank may log one tag, and an attempt may begin at any of them. A series therefore takes an earlier
one's name only if it comes from the same place, or from a new folder that evidently stands for that place. In doubt it
gets a name of its own. That breaks a curve in two, whereas a wrong match would hide the earlier points as redone.
Whether a new folder has resumed its curves shows only in its steps, so `store/metrics/beginnings.py` judges that.
"""

import collections
import functools
import itertools
import re
from collections.abc import Callable, Container, Iterable

from gangflow.core.metrics import RESOURCE_UNITS, SeriesSource

_MONTH = "(0[1-9]|1[0-2]|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_DAY = r"(0[1-9]|[12]\d|3[01])"
_TIME = r"([01]\d|2[0-3])[-_.:h]?[0-5]\d([-_.:m]?[0-5]\d([-_.]\d{3,6})?)?"
# The parts of a folder's name that are new each time a program starts.
_OF_ONE_START = re.compile(
    "|".join(
        [
            r"run-\d{8}_\d{6}-\w{8}",  # Weights & Biases
            r"(version|attempt|retry|restart)[-_=]?\d+",
            rf"(?<!\d)(20)?\d\d[-_.]?{_MONTH}[-_.]?{_DAY}[-_T /]{{0,3}}{_TIME}(?!\d)",
            rf"(?<!\d){_MONTH}[-_.]?{_DAY}([-_.]?20\d\d)?[-_T /]{_TIME}(?!\d)",
            rf"(?<!\d)20\d\d[-_.]?{_MONTH}[-_.]?{_DAY}(?!\d)",
            r"(?<![\d.])[12]\d{9}(\d{3}){0,3}(\.\d+)?(?!\d)",  # the time since 1970
        ]
    ),
    re.IGNORECASE,
)
_NUMBER_OR_ID = re.compile(r"[0-9a-f]{8}[-0-9a-f]*|\d+")
_CACHED_PLACES = 4096  # each is compared again for every tag


class Naming:
    """Names the series of one attempt."""

    def __init__(self, earlier: Iterable[SeriesSource]) -> None:
        """`earlier` has the last source of each name that the attempts before have given."""
        self._earlier: dict[str, dict[int, list[SeriesSource]]] = collections.defaultdict(dict)  # by tag and rank
        self._sources: dict[int, dict[str, SeriesSource]] = collections.defaultdict(dict)  # by rank and name
        self._given: dict[tuple[str, int], str] = {}  # by the name that an agent has given, and its rank
        self._taken: dict[int, set[str]] = collections.defaultdict(set)  # in this attempt, by rank
        for source in earlier:
            self._earlier[source["tag"]].setdefault(source["rank"], []).append(source)
            self._sources[source["rank"]][source["name"]] = source

    def add(self, source: SeriesSource) -> None:
        """Name a series, which so far has the name that its agent has given it."""
        rank = source["rank"]
        by_rank = self._earlier.get(source["tag"], {})
        earlier = by_rank.get(rank) or next(iter(by_rank.values()), [])  # a gang that has grown has new ranks
        taken = self._taken[rank]
        continued = [each for each in _continued(source, earlier) if each["name"] not in taken]
        if continued:
            name = continued[0]["name"]
            source = {**source, "first_step": continued[0]["first_step"]}
        else:
            others = collections.ChainMap(self._sources[rank], {each["name"]: each for each in earlier})
            name = free_name(source["tag"], _label(source, others.get(source["tag"])), others)
        taken.add(name)
        self._given[source["name"], rank] = name
        self._sources[rank][name] = {**source, "name": name}

    def of(self, name: str, rank: int) -> str:
        """Return the lasting name of the series that a rank's agent knows by this one."""
        return self._given.get((name, rank), name)

    def sources(self) -> list[SeriesSource]:
        """Return the last source of each name, for the next attempt."""
        return [source for rank in sorted(self._sources) for source in self._sources[rank].values()]


def free_name(tag: str, label: str, taken: Container[str]) -> str:
    """Return the tag, with its writer's label and a number as far as those are needed."""
    numbered = (f"{tag} ({label} {number})" for number in itertools.count(2))
    names = itertools.chain([tag, f"{tag} ({label})"], numbered)
    return next(name for name in names if name not in taken and name not in RESOURCE_UNITS)


def _label(source: SeriesSource, first: SeriesSource | None) -> str:
    """Return what tells a writer from the first one of its tag: `finetune`, for `finetune/version_0`."""
    shared = _without_start(first["place"]).split("/") if first else []
    own = [part.strip("*-_. ") for part in _without_start(source["place"]).split("/") if part not in shared]
    return next(filter(None, reversed(own)), source["label"])


def _continued(source: SeriesSource, earlier: list[SeriesSource]) -> list[SeriesSource]:
    """Return the earlier series that this one may go on from. Several processes may have logged to one place."""
    same = _of_one_place(source, earlier, _without_start)
    if same:
        return same
    # `exp2` may be `exp` again, and `seed2` is not `seed1`. Only one that resumes does not begin at the beginning.
    alike = _of_one_place(source, earlier, _without_numbers)
    step = source["first_step"]
    return [each for each in alike if step is not None and each["first_step"] is not None and step > each["first_step"]]


def _of_one_place(
    source: SeriesSource, earlier: list[SeriesSource], reduce: Callable[[str], str]
) -> list[SeriesSource]:
    """Return those whose place is the source's once it is reduced, or none if several places are."""
    found = [each for each in earlier if reduce(each["place"]) == reduce(source["place"])]
    return found if len({each["place"] for each in found}) == 1 else []


@functools.lru_cache(_CACHED_PLACES)
def _without_start(place: str) -> str:
    return _OF_ONE_START.sub("*", place)


@functools.lru_cache(_CACHED_PLACES)
def _without_numbers(place: str) -> str:
    return _NUMBER_OR_ID.sub("", _without_start(place))
