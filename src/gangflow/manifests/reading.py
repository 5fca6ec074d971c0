"""Reads a YAML or JSON file into plain data, as kubectl does. No error quotes the file, which may hold secrets."""

import codecs
import json
import math
import re
from collections.abc import Iterator
from typing import Any

import yaml

from gangflow.exception import GangflowError

MAX_BYTES = 1 << 20
MAX_EXPANDED_BYTES = 4 << 20
MAX_DEPTH = 64
_NODE_BYTES = 16  # what each value counts for, beside its text
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep, which no manifest needs."
_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.CSafeLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """Return a node's tag. To Kubernetes, dates, `12:30` and `=` are text."""
        tag = super().resolve(kind, value, implicit)
        is_text = tag in (_TAG + "timestamp", _TAG + "value") or (kind is yaml.ScalarNode and ":" in value)
        return _TAG + "str" if is_text else tag


def documents(path: str) -> list[Any]:
    """Return a file's documents, without the blank ones. The items of a `List` count as documents."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB. Keep data in a volume, not in the manifest.")
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise ValueError("it is UTF-16 text, as Windows PowerShell's `>` writes. Save it as UTF-8.")
        text = data.decode("utf-8-sig")
        parse = _json if path.lower().endswith(".json") else _yaml
        found = [_plain(each) for each in parse(text)]
        return [item for document in found for item in _items(document) if item is not None]
    except OSError as error:
        reason = f"it cannot be read: {error.strerror}."
    except UnicodeError:
        reason = "it is not UTF-8 text. Save it as UTF-8."
    except json.JSONDecodeError as error:
        reason = f"line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}."
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        reason = f"{where}not valid YAML: {error.problem}. Indent with spaces, and quote text that has a ':' in it."
    except yaml.YAMLError:
        reason = "it has a control character, which YAML forbids. Remove it, and make sure that the file is UTF-8."
    except RecursionError:
        reason = _TOO_DEEP
    except ValueError as error:
        reason = str(error)
    raise GangflowError(f"{path}: {reason}")


def yaml_objects(text: str) -> list[dict[str, Any]]:
    """Return the mappings in a YAML text, under the same limits as a file's. A text that cannot be read has none."""
    try:
        return [_plain(each) for each in _yaml(text) if isinstance(each, dict)]
    except (yaml.YAMLError, RecursionError, ValueError):
        return []


def _items(document: Any) -> list[Any]:
    match document:
        case {"kind": "List", "items": list(items)} | list(items):
            return items
    return [document]


def _json(text: str) -> Iterator[Any]:
    decoder = json.JSONDecoder(object_pairs_hook=_without_duplicates)
    end = 0
    while True:
        start = re.compile(r"\S").search(text, end)
        if not start:
            return
        document, end = decoder.raw_decode(text, start.start())
        yield document


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key '{key}' is there twice. Keep one.")
        found[key] = value
    return found


def _yaml(text: str) -> Iterator[Any]:
    _inspect(text)
    return yaml.load_all(text, _Loader)


class _Open:
    """A list or mapping that the parser has not left yet."""

    def __init__(self, anchor: str | None, size_before: int, is_mapping: bool) -> None:
        self.anchor = anchor
        self.size_before = size_before
        self.is_mapping = is_mapping
        self.keys: set[str] = set()
        self.entries = 0

    def enter(self, event: Any) -> None:
        is_key = self.is_mapping and self.entries % 2 == 0
        self.entries += 1
        if is_key and isinstance(event, yaml.ScalarEvent) and event.value != "<<":
            if event.value in self.keys:
                raise ValueError(f"line {_line(event)}: the key '{event.value}' is there twice. Keep one.")
            self.keys.add(event.value)


def _inspect(text: str) -> None:
    """Apply the limits to the parser's events, before anything is built from them."""
    size = 0
    path = [_Open(None, 0, False)]
    sizes: dict[str | None, int] = {}  # by anchor
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.NodeEvent):
            path[-1].enter(event)
        if getattr(event, "tag", None) not in (None, "!", _TAG + "str", _TAG + "map", _TAG + "seq"):
            raise ValueError(f"line {_line(event)}: a manifest has no tags. Quote text that starts with '!'.")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in sizes:
                raise ValueError(f"line {_line(event)}: an alias has no anchor that ends before it. Add one, or quote.")
            size += sizes[event.anchor]
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = _NODE_BYTES + len(event.value)
            size += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            path.append(_Open(event.anchor, size, isinstance(event, yaml.MappingStartEvent)))
            size += _NODE_BYTES
        elif isinstance(event, yaml.CollectionEndEvent):
            ended = path.pop()
            sizes[ended.anchor] = size - ended.size_before
        if len(path) > MAX_DEPTH + 1:
            raise ValueError(_TOO_DEEP)
        if size > MAX_EXPANDED_BYTES:
            raise ValueError(f"with its aliases expanded it is larger than {MAX_EXPANDED_BYTES >> 20} MiB. Use fewer.")


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _plain(value: Any, depth: int = 0) -> Any:
    """Return a copy that JSON can hold, in which aliases share nothing."""
    if depth > MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    if isinstance(value, dict):
        return {_plain(_key(key)): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"it has the number {value}, which Kubernetes cannot store. Quote it.")
    if isinstance(value, str):
        value.encode()  # JSON can spell half of a surrogate pair
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _key(key: object) -> str:
    return key if isinstance(key, str) else json.dumps(key)
