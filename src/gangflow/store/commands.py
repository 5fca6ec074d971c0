"""Words the commands that messages suggest, so that each can be pasted into a shell as it is.

A command names its store unless a new terminal in the same folder would find that by itself. It needs no context and no
namespace, since a run records those.
"""

import os
import re
import shlex
import shutil
import sys
from typing import TYPE_CHECKING

from gangflow.core import debug
from gangflow.core.settings import ENVIRONMENT, Settings
from gangflow.exception import GangflowError
from gangflow.store.base import SUBFOLDER, Store

if TYPE_CHECKING:
    from gangflow.store.runs import RunRecords

_IN_PODS = "/gangflow/"  # where a pod mounts a store's claim, which says nothing of where a user has it


def command(store: Store, verb: str, *words: object, folder: str | None = None) -> str:
    """Return `gangflow VERB WORDS` for that store, quoted. `folder` is where it must be given, if not here."""
    texts = [str(word) for word in words]
    end = texts.index("--") if "--" in texts else len(texts)
    line = shlex.join([_program(), verb, *texts[:end], *store_options(store, is_elsewhere=bool(folder)), *texts[end:]])
    return f"cd {shlex.quote(folder)} && {line}" if folder else line


def on_run(records: "RunRecords", verb: str, *words: object) -> str:
    """Return `gangflow VERB RUN WORDS` in backticks, for a sentence."""
    return f"`{command(records.store, verb, records, *words)}`"


def completed(text: str, records: "RunRecords") -> str:
    """Complete the commands on the run in a pod's message. A pod cannot know how the user reaches the store."""
    bare = rf"gangflow ([a-z]+) {re.escape(str(records))}(?=`|$)"
    return re.sub(rf"(?<!/){bare}", lambda found: command(records.store, found[1], records), text)


def store_options(store: Store, is_elsewhere: bool = False) -> list[str]:
    """Return the fewest options that lead to the store, both with this process's variables and without them."""
    from gangflow.store.location import kind_of  # which imports the modules that import this one

    if not store.url or store.url.startswith(_IN_PODS):
        return []
    kind = kind_of({"url": store.url, "endpoint": None})
    root = store.url.removesuffix(f"/{SUBFOLDER}") or "/"
    if not is_elsewhere and _leads_to(store.url, None):
        return []
    if _leads_to(store.url, root):
        return ["--datastore-root", root]
    return ["--datastore", kind, "--datastore-root", root]


def _leads_to(url: str, root: str | None) -> bool:
    from gangflow.store.location import locate

    with debug.ignoring(GangflowError, OSError):
        settings = Settings.load()
        given = Settings({ENVIRONMENT: os.environ})
        of_files = Settings({name: source for name, source in settings.sources.items() if name != ENVIRONMENT})
        here = locate(settings, given.get("DATASTORE", str, None), root or given.get("DATASTORE_ROOT", str, None))
        return here["url"] == url == locate(of_files, None, root)["url"]
    return False


def _program() -> str:
    """Return the program's name, or its path if it lies in an environment that has not been activated."""
    beside = os.path.join(os.path.dirname(sys.executable), "gangflow")
    return beside if not shutil.which("gangflow") and os.access(beside, os.X_OK) else "gangflow"
