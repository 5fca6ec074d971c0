"""Replaces secret values with `***`, in each of the forms in which programs commonly write them.

A secret is matched character by character, each in any of its spellings, so it does not matter which characters a
program chose to quote or escape.

`pprint` and `textwrap` wrap a secret over lines, and put quotes and indents between its pieces. To find it, both it and
the text are *squeezed*, which removes all such characters. Each piece gets a mask of its own, so lines stay lines.

Whatever cuts text must redact it first, or ask `safe_length` and `wrapped_start` where a secret may have begun.
"""

import contextlib
import functools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping

MASK = b"***"
POD_PREFIX = "GANGFLOW_SECRET_ENV_"  # a pod gets a second copy of its Secrets' keys under it, to tell which they are
_FOR_STEP = r"GANGFLOW_SECRET_\d+_"  # what `@secrets` will read in a pod, which the top of the flow's file can see
_SHORTEST = 4  # bytes; hiding every `1` would spoil the output, and tell the secret
_SHORTEST_FIELD = 8  # characters of a field whose name does not say that it is a credential
_CREDENTIAL = r"(?i)pass|pw|secret|token|credential|auth|key$"
_LONG_START = 40  # characters; so much of a secret is hidden even without the rest, which `int()` cuts from its message
_HEAD = 16  # characters that a regular expression looks for
_FILLERS = b" \t\r\n'\"#>|"  # what may stand between the pieces of a wrapped text
_BYTES_PREFIX = rb"(['\"]\r?\n *)b(?=['\"])"  # of the next piece, as `pprint` wraps bytes
_PIECE = b"[^%s](?:[^\r\n]*[^%s])?" % (_FILLERS, _FILLERS)
_SHORTEST_ON_MANY_LINES = 8  # characters; a column of numbers is no secret


class Redactor:
    """Hides the secrets that it has been given. It is false while it has none."""

    def __init__(self) -> None:
        self._secrets: dict[str, _Secret] = {}

    def __bool__(self) -> bool:
        return bool(self._secrets)

    def add(self, values: Iterable[str]) -> None:
        """Hide these values from now on."""
        parts = {part for value in values for part in _parts(value, _SHORTEST)}
        new = {part: _Secret(part, _spellings) for part in parts if part not in self._secrets}
        self._secrets = self._secrets | new  # another thread may be reading the old one

    def add_fields(self, fields: Mapping[str, str]) -> None:
        """Hide the long values and the credentials among these, which may include plain settings such as a port."""
        self.add(value for name, value in fields.items() if _is_secret_field(name, value))

    def add_pod_secrets(self) -> None:
        """Hide the variables that this pod has from Secrets."""
        self.add(value for name, value in os.environ.items() if re.match(_FOR_STEP, name))
        copies = (name for name in os.environ if name.startswith(POD_PREFIX))
        self.add_fields({name.removeprefix(POD_PREFIX): os.environ[name] for name in copies})

    def redact(self, data: bytes) -> bytes:
        """Return the data with `MASK` in place of each secret."""
        kept = []
        position = 0
        for start, end in self._matches(data):
            kept.append(data[position:start])
            position = end
        kept.append(data[position:])
        return MASK.join(kept)

    def text(self, text: str) -> str:
        """Redact a string."""
        if not self:
            return text
        return self.redact(text.encode(errors="backslashreplace")).decode(errors="replace")

    def numbers(self) -> set[float]:
        """Return the secrets that are long numbers. A short one would hide a count that only happens to equal it."""
        return {float(text) for text in self._secrets if text.isdecimal() and len(text) >= _SHORTEST_FIELD}

    def safe_length(self, data: bytes) -> int:
        """Return how much of an unfinished text can be redacted on its own. The rest may begin a secret."""
        length = min((secret.unfinished_start(data) for secret in self._secrets.values()), default=len(data))
        for start, end in self._matches(data):
            if start < length < end:
                return start
        return length

    def wrapped_start(self, data: bytes) -> tuple[int, bool]:
        """Return where the lines begin in which a secret may have begun that the next line goes on with.

        Also return whether so much of it is there that it must be hidden if it does.
        """
        data = _without_bytes_prefixes(data)
        squeezed = data.translate(None, _FILLERS)
        starts = (secret.squeezed.unfinished_start(squeezed) for secret in self._secrets.values())
        begun = len(squeezed) - min(starts, default=len(squeezed))
        start = len(data)
        left = begun
        while left > 0:
            end = start
            start = data.rfind(b"\n", 0, end - 1) + 1
            left -= len(data[start:end].translate(None, _FILLERS))
        return start, begun >= _SHORTEST

    @property
    def longest(self) -> int:
        """The most bytes that a secret can take on one line."""
        return max((secret.longest for secret in self._secrets.values()), default=0)

    def samples(self, data: bytes, encoding: str, may_be_wrapped: bool) -> Iterator[tuple[int, int]]:
        """Yield ranges that hold secrets, at least one for each that is there. It may also be in that `encoding`."""
        for text, secret in self._secrets.items():
            for start, end in secret.occurrences(data):
                yield start, end
                if data[start:end] == text.encode(errors="replace"):
                    break
            encoded = text.encode(encoding, "replace")
            start = data.find(encoded) if encoded[:1] in data else -1
            if start >= 0:
                yield start, start + len(encoded)
        if may_be_wrapped:
            yield from self._wrapped_pieces(data)

    def _wrapped_pieces(self, data: bytes) -> Iterator[tuple[int, int]]:
        """Yield the ranges that hold the pieces of secrets which go on over a line end."""
        if not self or data.find(b"\n", 0, -1) < 0:
            return
        data = _without_bytes_prefixes(data)
        squeezed = data.translate(None, _FILLERS)
        places: list[int] = []  # in the data, of each squeezed byte
        for text, secret in self._secrets.items():
            for start, end in secret.squeezed.occurrences(squeezed):
                if start == end:
                    break  # it consists of fillers
                places = places or [place for place, byte in enumerate(data) if byte not in _FILLERS]
                matches = re.compile(_PIECE).finditer(data, places[start], places[end - 1] + 1)
                pieces = [match.span() for match in matches]
                if len(pieces) == 2 or (len(pieces) > 2 and len(text) >= _SHORTEST_ON_MANY_LINES):
                    yield from pieces

    def _matches(self, data: bytes) -> list[tuple[int, int]]:
        """Return the ranges that hold secrets, in order. Those that overlap are joined."""
        whole = (found for secret in self._secrets.values() for found in secret.occurrences(data))
        ranges: list[tuple[int, int]] = []
        for start, end in sorted([*whole, *self._wrapped_pieces(data)]):
            if ranges and start < ranges[-1][1]:
                ranges[-1] = (ranges[-1][0], max(end, ranges[-1][1]))
            else:
                ranges.append((start, end))
        return ranges


class _Secret:
    """Finds one text. A plain search for a word of it rules out most output, and an expression most of the rest."""

    def __init__(self, text: str, spellings: Callable[[str], tuple[bytes, ...]]) -> None:
        self._text = text
        self._spellings = spellings
        self._enough = min(len(text), _LONG_START)
        self._word = max(re.findall("[A-Za-z0-9]*", text[:_LONG_START]), key=len).encode()
        # With more backslashes, each of which may be doubled, the expression would try too many ways.
        self._head = "\\".join(text[:_HEAD].split("\\")[:3])

    @functools.cached_property
    def squeezed(self) -> "_Secret":
        """The same text, to be found in squeezed data."""
        return _Secret(self._text.strip(_FILLERS.decode()) or self._text, _squeezed_spellings)

    def occurrences(self, data: bytes) -> Iterator[tuple[int, int]]:
        """Yield the ranges that hold the text, or a long start of it."""
        if self._word not in data:
            return
        for start in self._starts(data, 0):
            count, end, _ = self._follow(data, start)
            if count >= self._enough:
                yield start, end

    def unfinished_start(self, data: bytes) -> int:
        """Return where the text may have begun, with the data ending before it does, or else the data's length."""
        near_end = range(max(len(data) - self._longest_head, 0), len(data))
        first_bytes = {spelling[0] for spelling in self._spellings(self._text[0]) if spelling}
        starts = {start for start in near_end if data[start] in first_bytes}
        starts.update(self._starts(data, max(len(data) - self.longest, 0)))
        for start in sorted(starts):
            _, _, is_open = self._follow(data, start)
            if is_open:
                return start
        return len(data)

    @functools.cached_property
    def longest(self) -> int:
        return _longest(self._text)

    @functools.cached_property
    def _longest_head(self) -> int:
        return _longest(self._head)

    @functools.cached_property
    def _head_pattern(self) -> re.Pattern[bytes]:
        choices = (b"|".join(map(re.escape, self._spellings(character))) for character in self._head)
        return re.compile(b"".join(b"(?:%s)" % choice for choice in choices))

    def _starts(self, data: bytes, position: int) -> Iterator[int]:
        """Yield where the start of the text stands, also where two overlap."""
        match = self._head_pattern.search(data, position)
        while match and match.start() < len(data):
            yield match.start()
            match = self._head_pattern.search(data, match.start() + 1)

    def _follow(self, data: bytes, start: int) -> tuple[int, int, bool]:
        """Return how many characters stand at `start`, where they end, and whether more data could add to them."""
        ends = {start}
        is_open = False
        for count, character in enumerate(self._text):
            spellings = self._spellings(character)
            following = set()
            for end in ends:
                for spelling in spellings:
                    there = data[end : end + len(spelling)]
                    if there == spelling:
                        following.add(end + len(spelling))
                    elif spelling.startswith(there):
                        is_open = True
            if not following:
                return count, max(ends), is_open
            ends = following
        return len(self._text), max(ends), is_open


def without_url_queries(text: str) -> str:
    """Return the text without the queries of its URLs, since a signed URL's is a credential."""
    return re.sub(r"(https?://[^\s?]+)\?\S+", r"\1", text)


def from_environment(names: Iterable[str] = ()) -> Redactor:
    """Return a redactor for the variables of those names, and for those that this pod has from Secrets."""
    redactor = Redactor()
    redactor.add(os.environ.get(name, "") for name in names)
    redactor.add_pod_secrets()
    return redactor


@functools.cache
def of_task() -> Redactor:
    """Return the redactor of this task process. It learns the values of `@secrets` and of the artifacts it loads."""
    return from_environment()


def _parts(value: str, shortest_line: int) -> set[str]:
    """Return the texts to hide for a value: itself, each of its lines, and the same for its secret fields."""
    parts = {value, value.strip()}
    lines = (line.strip() for line in re.split(r"[\r\n]", value))
    parts.update(line for line in lines if _size(line) >= shortest_line)
    for name, field in _fields(value):
        if _is_secret_field(name, field):
            parts |= _parts(field, _SHORTEST_FIELD)
    return {part for part in parts if _size(part.strip()) >= _SHORTEST}


def _fields(value: str) -> Iterator[tuple[str, str]]:
    """Yield the names and values of the strings and whole numbers in a value that is JSON, at any depth."""
    pending = [("", _parsed(value))]
    while pending:
        name, item = pending.pop()
        if isinstance(item, dict):
            pending.extend(item.items())
        elif isinstance(item, list):
            pending.extend((name, each) for each in item)
        elif isinstance(item, str) or (type(item) is int and name):
            yield str(name), str(item)


def _parsed(value: str) -> object:
    """Parse a value as JSON, or in Python's notation, which `@secrets` gives a nested field. Else return None."""
    import ast  # few processes have secrets, and all import this module

    try:
        if value.startswith(("{'", "['", "[{'")):
            return ast.literal_eval(value)
        return json.loads(value.lstrip("\ufeff"), strict=False)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None  # it is plain text; the error is not logged, since it may quote the secret


def _is_secret_field(name: str, value: str) -> bool:
    if (name, value) == ("type", "service_account"):
        return False  # it is in each of Google's keys, and is also a module in tracebacks
    return len(value) >= _SHORTEST_FIELD or bool(re.search(_CREDENTIAL, name))


@functools.cache
def _spellings(character: str) -> tuple[bytes, ...]:
    """Return the character as it is, in one notation, and in one inside another, but none with a line end."""
    if character.isascii() and character.isalnum():
        return (character.encode(),)
    once = _escapes(character)
    spellings = {data for form in once.union(*map(_escapes, once)) for data in _encodings(form)}
    return tuple(sorted(data for data in spellings if b"\n" not in data and b"\r" not in data))


@functools.cache
def _squeezed_spellings(character: str) -> tuple[bytes, ...]:
    """Return the character's spellings without fillers. Wrapping may also have made a space of a line end."""
    spellings = {*_spellings(character), *_encodings(character)}
    return tuple(sorted({spelling.translate(None, _FILLERS) for spelling in spellings}))


def _without_bytes_prefixes(data: bytes) -> bytes:
    """Return the data with a space for the `b` of each piece of wrapped bytes but the first."""
    return re.sub(_BYTES_PREFIX, rb"\1 ", data) if b"b'" in data or b'b"' in data else data


def _longest(text: str) -> int:
    """Return the most bytes that the text can take."""
    return sum(text.count(character) * max(map(len, _spellings(character))) for character in set(text))


def _escapes(text: str) -> set[str]:
    """Return the text as it is, and as it stands inside a string's or bytes' `repr`, a JSON string or a URL."""
    forms = {text, text.replace(" ", "+")}
    for as_json in (json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]):
        forms.add(as_json)
        forms.add(as_json.replace("/", r"\/"))
        forms.add(re.sub(r"(?<=\\u)[0-9a-f]{4}", lambda digits: digits[0].upper(), as_json))
    if len(text) == 1 and text.isascii():  # as Go writes `&`, and .NET `+`
        forms.update((rf"\u{ord(text):04x}", rf"\u{ord(text):04X}"))
    for data in _encodings(text):
        for notation in ("%{:02X}", "%{:02x}"):
            forms.add("".join(chr(byte) if bytes([byte]).isalnum() else notation.format(byte) for byte in data))
        forms.add(repr(data)[2:-1])
        forms.add(repr(data + b'"')[2:-2])
    if len(text) == 2 and text[0] == "\\":  # an escape in a URL, whose second character is left as it is
        forms.update((f"%5C{text[1]}", f"%5c{text[1]}"))
    for literal in (repr, ascii):
        forms.add(literal(text)[1:-1])
        forms.add(literal(text + '"')[1:-2])  # in a string that also has a double quote, a single one is escaped
    return forms


def _encodings(text: str) -> set[bytes]:
    """Return the bytes that the text may be written as. Python keeps bytes that are no UTF-8 as surrogates."""
    found = {text.encode(errors="backslashreplace")}
    with contextlib.suppress(UnicodeError):  # not `ignoring`, which would log a part of the secret
        found.add(text.encode(errors="surrogateescape"))
    return found


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))
