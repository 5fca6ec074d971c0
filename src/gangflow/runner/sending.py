"""Sends a script's or a flow's files to the store, and says what went and what stayed."""

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from gangflow.core.gang import Layout
from gangflow.core.records import Ref, StoredCode
from gangflow.core.values import size_text
from gangflow.runner.api import Listener
from gangflow.runner.code import git, upload
from gangflow.runner.code.code_package import MAX_BYTES, Choice, Package, Request, choose
from gangflow.runner.code.editables import Editables
from gangflow.runner.code.listing import File
from gangflow.runner.record import stored_code
from gangflow.store.runs import RunRecords

if TYPE_CHECKING:
    from gangflow.core.pod import Pod

_MAX_NAMED = 10


class Sending:
    """The files that go to a run's pods. Making one chooses them, which needs no store."""

    def __init__(self, request: Request, editables: Editables) -> None:
        self._editables = editables
        self.imported = editables.paths()
        self.package = choose(request._replace(imported=self.imported))

    def store(self, records: RunRecords, pods: Sequence["Pod"], listener: Listener) -> tuple[Ref, Layout]:
        """Store the files. Return the code package, and the layout of the files in pods."""
        package = self.package
        total = total_size(package.included.values())
        for text in (*cautions(package), *_lack_of_disk(total, pods)):
            listener.emit({"kind": "notice", "text": text})
        with listener.progress("Sending the included files", total) as advance:
            stored = upload.store(records, package, self._editables, advance)
        listener.emit({"kind": "notice", "text": f"Sent {_summary(package)}"})
        return stored

    def described(self, code: Ref, layout: Layout) -> StoredCode:
        """Return what a run's record says of the files that `store` has stored."""
        stored = stored_code(self.package, code, self._editables.search_path(), layout["included"], is_sent=True)
        if layout["imports"]:
            stored["imports"] = layout["imports"]
        return stored

    def listing(self) -> str:
        """Return what `--dry-run` says of the files."""
        package = self.package
        lines = [f"Would send {_summary(package)}"]
        for files, note in ((package.code, ""), (package.included, "  (--include)")):
            lines += [f"{size_text(files[path].size):>9}  {shown(path)}{note}" for path in sorted(files)]
        return "\n".join([*lines, *cautions(package, len(package.credentials))])


def _summary(package: Package) -> str:
    if not package.choice.folders and not package.file:
        included = f"by --include {_amount(package.included)}" if package.included else "no files"
        return f"{included}, as the image has the code."
    text = f"{_what(package.choice, package.file)}: {_amount(package.code)}"
    if package.included:
        text += f", and by --include {_amount(package.included)}"
    first = package.too_large
    if not first:
        return f"{text}."
    if first.folders != package.choice.folders:
        return f"{text}. The whole of {_what(first, package.file)} is over {MAX_BYTES >> 20} MiB."
    behind = "other files than code" if package.choice.only_code else "the folders that its links lead to"
    return f"{text}. With {behind} it is over {MAX_BYTES >> 20} MiB."


def _what(choice: Choice, file: str | None) -> str:
    named = [f"the {'repository' if git.repository_of(it) == it else 'folder'} {it.name}/" for it in choice.folders]
    return " and ".join(named) or str(file)


def cautions(package: Package, most: int = _MAX_NAMED) -> list[str]:
    """Return what to say of the exclusions that match nothing, and of the credentials that stay behind."""
    texts = [f"--exclude {text} matches nothing that would be sent." for text in package.idle_exclusions]
    if package.credentials:
        names = ", ".join(map(shown, package.credentials[:most]))
        if len(package.credentials) > most:
            names += f" and {len(package.credentials) - most} more, which --dry-run lists"
        texts.append(f"Left out as keys or credentials: {names}. --include FILE sends one, through the store.")
    return texts


def _lack_of_disk(total: int, pods: Sequence["Pod"]) -> list[str]:
    disk = min(filter(None, (pod.disk_request.amount for pod in pods)), default=total)
    if total <= disk:
        return []
    facts = f"The included files take {size_text(total)}, and a pod asks for {size_text(disk)} of disk."
    return [f"{facts} Raise its disk option."]


def _amount(files: dict[str, File]) -> str:
    return f"{len(files):,} {'file' if len(files) == 1 else 'files'}, {size_text(total_size(files.values()))}"


def total_size(files: Iterable[File]) -> int:
    return sum(file.size for file in files)


def shown(path: str) -> str:
    """Return a path as a message has it: from the working folder, and with nothing that moves the cursor."""
    name = os.path.relpath(path)
    return name if name.isprintable() else ascii(name)
