"""Stores values and files of any size by the hash of their content.

A *blob* is one or more streams of bytes. Each stream is cut into *chunks* of 8 MiB, and each chunk is stored under its
own SHA-256. An *index* lists the chunks, and is itself a chunk. A `Ref` names the index. A tiny blob has neither, and
is held in its `Ref`.

- No request is large, so relayed messages stay small and nothing needs a multipart upload, which create-if-absent
  does not cover.
- A chunk never changes, so a writer skips one that exists, and two writers cannot conflict.
- The index is written last, and the `Ref` returned after that. So a `Ref` names only what is wholly stored.
- Every chunk is checked against its hash before it is used.
- `gangflow gc` may move a shared chunk to the trash and back at any time, so readers look there too.

A pickled value has one stream for the pickle, and one for each large array, so that arrays are stored with no copy in
memory. That takes protocol 5, under which a NumPy array would stay read-only and would never own its data. Metaflow
uses protocol 4, so programs expect neither, and `pickle_to` prevents both.
"""

import binascii
import collections
import contextlib
import copyreg
import functools
import hashlib
import io
import itertools
import json
import os
import pickle
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from gangflow.core import redaction
from gangflow.core.previews import preview
from gangflow.core.records import Ref
from gangflow.exception import StoreError
from gangflow.store.base import Bytes, Store
from gangflow.store.mentions import Scanner

if TYPE_CHECKING:
    from pathlib import Path

    from _typeshed import SupportsWrite

    from gangflow.store.secret_places import Finder

SHARED = "blobs"
TRASH = "trash"
CHUNK = 8 << 20
INLINE = 512  # a blob up to this size costs no object in the store
_IN_FLIGHT = 3  # chunks
_OUT_OF_BAND = 64 << 10  # bytes; an array of this size gets a stream of its own
_OWNS_ITS_DATA = 1000  # bytes; protocol 4 copies an array up to this size, which can then be resized in place
# The classes that a step can put on `self`, by their place in format 1, with their module now.
_MOVED_CLASSES = {
    ("gangflow.client.views", "MetaflowArtifacts"): "gangflow.client.artifacts",
    ("gangflow.client.views", "MetaflowData"): "gangflow.client.artifacts",
    ("gangflow.client.views", "Trigger"): "gangflow.client.runs",
    ("gangflow.flow.submission", "Outcome"): "gangflow.client.submission",
    ("gangflow.frameworks", "Member"): "gangflow.gang.frameworks",
    ("gangflow.spec.script", "Script"): "gangflow.core.script",
}

T = TypeVar("T")
R = TypeVar("R")
Chunks = list[tuple[str, int]]  # the hash and the size of each
listeners: list[Callable[[int], None]] = []  # told the size of each chunk that is stored, from any thread
secret_listeners: list[Callable[[set[str]], None]] = []  # told the secrets in each value before it is loaded


class Unpickler(pickle.Unpickler):
    """Also loads the pickles of earlier formats, which name some of our classes by other modules."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(_MOVED_CLASSES.get((module, name), module), name)


class Blobs:
    """The blobs in one folder of a store. All runs share the default one."""

    def __init__(self, store: Store, folder: str = SHARED) -> None:
        self._store = store
        self._folder = folder

    def dump(self, value: object, name: str | None = None) -> Ref:
        """Pickle and store a value. The reference also says which checkpoints it names, and where it holds secrets.

        A value that is given its `name` may be shown to people, so a plain one gets a short text.
        """
        scanner = Scanner()
        finder = self._finder(0)
        stream = _Stream(self, [scanner, finder] if finder else [scanner])
        arrays = pickle_to(stream, value)
        places = finder.places() if finder else []
        for number, array in enumerate(arrays, 1):
            items = memoryview(array.obj)
            if items.itemsize == 1 or {"s", "w"} & set(items.format):  # text, as in an Arrow column or NumPy's strings
                scanner.feed(array)
                finder = self._finder(number)
                if finder:
                    finder.feed(array)
                    places += finder.places()
        ref = self._seal(stream, arrays, f"{type(value).__module__}.{type(value).__qualname__}")
        if scanner.ids() or "inline" not in ref:
            ref["checkpoints"] = sorted(scanner.ids())
        if places:
            ref["secrets"] = places
        text = preview(name, value) if name and not places else None
        if text:
            ref["text"] = text
        return ref

    def load(self, ref: Ref, unpickler: type[Unpickler] = Unpickler) -> Any:
        """Unpickle a value. The pickle is read as its chunks arrive, so it is never in memory beside the value."""
        if "secrets" in ref:
            for listener in secret_listeners:
                listener(self._secrets_in(ref))
        if "inline" in ref:
            return unpickler(io.BytesIO(self._inline(ref))).load()
        pickled, *arrays = self._index(ref)
        buffers = [self._get_array(chunks) for chunks in arrays]
        with contextlib.closing(_overlapped(self._get, [sha for sha, _ in pickled])) as chunks:
            return unpickler(io.BufferedReader(_Reader(chunks)), buffers=buffers).load()

    def write(self, parts: Iterable[bytes]) -> Ref:
        """Store plain bytes."""
        stream = _Stream(self)
        for part in parts:
            stream.write(part)
        return self._seal(stream, [], "bytes")

    def read(self, ref: Ref) -> Iterator[bytes]:
        """Yield the bytes that `write` stored, a chunk at a time."""
        if "inline" in ref:
            yield self._inline(ref)
        else:
            for sha, _ in self._index(ref)[0]:
                yield self._get(sha)

    def read_to(self, ref: Ref, target: "Path") -> None:
        """Write the bytes to a file, as `write_whole` does."""
        write_whole(self.read(ref), target)

    def chunks(self, sha: str) -> list[str]:
        """List the chunks that an index names. There are none if the index lies in a checkpoint's own folder."""
        data = self._fetch(sha)
        if data is None:
            return []
        return [chunk for chunks in json.loads(self._verified(sha, data)) for chunk, _ in chunks]

    def put_chunk(self, data: Bytes) -> tuple[str, int]:
        """Store a chunk unless it exists, and return its hash and its size."""
        sha = hashlib.sha256(data).hexdigest()
        if not self._store.exists(self._key(sha)):
            self._store.put(self._key(sha), data)
        for listener in listeners:
            listener(len(data))
        return sha, len(data)

    def _finder(self, stream: int) -> "Finder | None":
        if not redaction.of_task():
            return None
        from gangflow.store.secret_places import Finder  # few tasks have secrets

        return Finder(redaction.of_task(), stream)

    def _secrets_in(self, ref: Ref) -> set[str]:
        """Read the secrets at a value's places. Only the chunks that hold them are fetched."""
        from gangflow.store.secret_places import values_in

        index = [] if "inline" in ref else self._index(ref)
        get = functools.lru_cache(2)(self._get)
        values = set()
        for stream, offset, length in ref["secrets"]:
            if index:
                chunks = index[stream][offset // CHUNK : (offset + length - 1) // CHUNK + 1]
                data = b"".join(get(sha) for sha, _ in chunks)
            else:
                data = self._inline(ref)
            start = offset % CHUNK
            values |= values_in(data[start : start + length])
        return values

    def _seal(self, stream: "_Stream", arrays: list[memoryview], type_name: str) -> Ref:
        """Store the rest of the stream, the arrays and the index, and return the reference."""
        if not arrays and not stream.chunks and len(stream.rest) <= INLINE:
            inline = binascii.b2a_base64(stream.rest, newline=False).decode()
            sha = hashlib.sha256(stream.rest).hexdigest()
            return {"sha": sha, "size": len(stream.rest), "type": type_name, "inline": inline}
        index = [stream.close(), *map(self._put_array, arrays)]
        size = sum(size for chunks in index for _, size in chunks)
        sha, _ = self.put_chunk(json.dumps(index).encode())
        return {"sha": sha, "size": size, "type": type_name}

    def _key(self, sha: str) -> str:
        return f"{self._folder}/{sha}"

    def _index(self, ref: Ref) -> list[Chunks]:
        return list(json.loads(self._get(ref["sha"])))

    def _put_array(self, array: memoryview) -> Chunks:
        parts = [array[start : start + CHUNK] for start in range(0, len(array), CHUNK)]
        return list(_overlapped(self.put_chunk, parts))

    def _get_array(self, chunks: Chunks) -> bytearray:
        offsets = [0, *itertools.accumulate(size for _, size in chunks)]
        whole = bytearray(offsets[-1])

        def fill(number: int) -> None:
            memoryview(whole)[offsets[number] : offsets[number + 1]] = self._get(chunks[number][0])

        list(_overlapped(fill, range(len(chunks))))
        return whole

    def _get(self, sha: str) -> bytes:
        data = self._fetch(sha)
        if data is None:
            raise StoreError(f"The store has lost {self._key(sha)}. Run the step that made it again.")
        return self._verified(sha, data)

    def _fetch(self, sha: str) -> bytes | None:
        """Return a chunk, unchecked. `gangflow gc` may have set it aside, and may be putting it back."""
        data = self._store.get(self._key(sha))
        if data is not None or self._folder != SHARED:
            return data
        in_trash = [f"{TRASH}/{batch}/{sha}" for batch in self._store.folders(TRASH)]
        for key in [*in_trash, self._key(sha)]:
            data = self._store.get(key)
            if data is not None:
                return data
        return None

    def _verified(self, sha: str, data: bytes) -> bytes:
        if hashlib.sha256(data).hexdigest() != sha:
            raise StoreError(
                f"{self._key(sha)} in the store is corrupt. Delete it, and run the step that made it again."
            )
        return data

    def _inline(self, ref: Ref) -> bytes:
        try:
            data = binascii.a2b_base64(ref["inline"])
        except ValueError:
            data = b""  # which fails the check below
        if hashlib.sha256(data).hexdigest() != ref["sha"]:
            raise StoreError("A value in a task's record is corrupt. Run the step that made it again.")
        return data


def write_whole(parts: Iterable[bytes], target: "Path") -> None:
    """Write a file so that it appears whole, since local ranks may all restore to one path."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{os.urandom(8).hex()}")
    try:
        with draft.open("wb") as written:
            written.writelines(parts)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def sha_of(value: object) -> str:
    """Return the hash that `Blobs.dump` would give a value, with nothing stored."""
    return _Hashing().dump(value)["sha"]


class _Hashing(Blobs):
    def __init__(self) -> None:
        """It needs no store."""

    def _finder(self, stream: int) -> None:
        """The hash does not depend on secrets' places."""

    def put_chunk(self, data: Bytes) -> tuple[str, int]:
        return hashlib.sha256(data).hexdigest(), len(data)


def _overlapped(work: Callable[[T], R], items: Sequence[T]) -> Generator[R, None, None]:
    """Yield the results in order, with a few calls under way at once. So one chunk is hashed while others travel."""
    if len(items) < 2:
        yield from map(work, items)
        return
    from concurrent.futures import ThreadPoolExecutor  # it loads `logging`, which a task with small values is spared

    pool = ThreadPoolExecutor(_IN_FLIGHT)
    left = iter(items)
    try:
        begun = collections.deque(pool.submit(work, item) for item in itertools.islice(left, _IN_FLIGHT))
        while begun:
            result = begun.popleft().result()
            begun.extend(pool.submit(work, item) for item in itertools.islice(left, 1))
            if not begun:
                pool.shutdown()  # a reader may never ask again, and no thread is to outlive the work
            yield result
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # a timeout must not wait for a store that hangs


class _Reader(io.RawIOBase):
    """A file that reads from chunks as they arrive."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(rest))
        buffer[:size] = rest[:size]
        self._rest = rest[size:]
        return size


class _Stream:
    """A file that stores each chunk as soon as it is full."""

    def __init__(self, blobs: Blobs, scanners: "Sequence[Scanner | Finder]" = ()) -> None:
        self._blobs = blobs
        self._scanners = scanners
        self.chunks: Chunks = []
        self.rest = bytearray()

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        for scanner in self._scanners:
            scanner.feed(view)
        while len(self.rest) + len(view) >= CHUNK:
            room = CHUNK - len(self.rest)
            head = view[:room]
            view = view[room:]
            chunk = self.rest + head if self.rest else head  # a whole chunk is not copied
            self.chunks.append(self._blobs.put_chunk(chunk))
            self.rest.clear()
        self.rest += view

    def close(self) -> Chunks:
        """Store the last chunk, and return all of them."""
        return [*self.chunks, self._blobs.put_chunk(self.rest)] if self.rest else self.chunks


def pickle_to(file: "SupportsWrite[bytes]", value: object) -> list[memoryview]:
    """Write the pickle, and return the buffers that loading it needs."""
    apart: list[memoryview] = []
    originals: dict[pickle.PickleBuffer, memoryview] = {}  # by the writable buffer that stands in for each

    def reduce_array(array: Any) -> Any:
        if array.nbytes <= _OWNS_ITS_DATA and array.dtype.isnative:
            return array.__reduce_ex__(4)
        reduced = array.__reduce_ex__(5)
        buffer, *others = reduced[1]
        if not isinstance(buffer, pickle.PickleBuffer) or not buffer.raw().readonly:
            return reduced
        if array.nbytes < _OUT_OF_BAND:
            writable = pickle.PickleBuffer(bytearray(buffer.raw()))
        else:
            writable = pickle.PickleBuffer(bytearray())
            originals[writable] = buffer.raw()
        return reduced[0], (writable, *others), *reduced[2:]

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        data = originals.get(buffer, buffer.raw())
        if data.nbytes < _OUT_OF_BAND:
            return True
        apart.append(data)
        return False

    pickler = pickle.Pickler(file, protocol=5, buffer_callback=is_in_band)
    array_type = getattr(sys.modules.get("numpy"), "ndarray", None)
    if array_type:
        pickler.dispatch_table = {array_type: reduce_array, **copyreg.dispatch_table}  # type: ignore[dict-item, unused-ignore]
    pickler.dump(value)
    return apart
