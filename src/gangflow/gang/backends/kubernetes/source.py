"""gangflow's pod-side source, as immutable ConfigMaps that are named by their hashes, so that no image has to be built.

A ConfigMap holds only 1 MiB, so the source and its bytecode are divided into *parts*. Each is a whole zip file, since
two launchers may each create some, and their bytes can differ. A pod mounts them in one folder and runs the first,
which joins them into one archive.

The user's code goes through the store instead: it may be large, and every viewer can read a ConfigMap.
"""

import base64
import functools
import hashlib
import importlib.util
import marshal
import os
from pathlib import Path
from typing import Any

from gangflow.core.location import PACKAGE
from gangflow.gang.agent.config import POD_WORK
from gangflow.kube.objects import OURS
from gangflow.kube.pod_status import ARCHIVE_NAME, OLD_PYTHON
from gangflow.store import archives

VOLUME = "gangflow-source"
FOLDER = "/gangflow/source"
FIRST_PART = f"{FOLDER}/{ARCHIVE_NAME}"
ARCHIVE = f"{POD_WORK}/{ARCHIVE_NAME}"
_CONNECT_NAME = "door.py"  # fixed, as the control socket's name is: the pod may be of another version
CONNECT_SCRIPT = f"{FOLDER}/{_CONNECT_NAME}"
CONNECT_SOURCE = "gangflow/gang/agent/connect.py"
_ROOT = Path(PACKAGE)
_FOLDERS = ("core", "gang", "task", "flow", "store", "cards", "client")
# No pod runs these.
_LEFT_OUT = (
    "__main__.py",
    "gang/backends/",
    "gang/envs/",
    "gang/supervisor.py",
    "gang/supervisor_calls.py",
    "store/gc/",
)
_PART_BYTES = 640_000  # of source, which takes about a quarter more when it is compressed with its bytecode
_LEVEL = 6  # of compression
_MAIN = f"""import gc, os, sys, zipfile
gc.disable()  # until the imports are done
if sys.version_info < (3, 10):
    sys.stderr.write("the image has Python %d.%d" % sys.version_info[:2])
    sys.exit({OLD_PYTHON})

def join(folder, path):
    with open(path, "wb") as joined:
        members = []
        for name in os.listdir(folder):
            if name.endswith(".zip"):
                with open(os.path.join(folder, name), "rb") as part:
                    for member in zipfile.ZipFile(part).infolist():
                        member.header_offset += joined.tell()
                        members.append(member)
                    part.seek(0)
                    joined.write(part.read())
        with zipfile.ZipFile(joined, "w") as archive:  # one list of all members, which stay compressed
            archive.filelist += members

join("{FOLDER}", "{ARCHIVE}")
sys.path[0] = "{ARCHIVE}"
from gangflow.gang.agent.pod import main
main(sys.argv[1])
"""

_salt = b""


def names() -> list[str]:
    """Return the ConfigMaps' names, which change with the source and with the version of the bytecode."""
    return [_name(number, _salt) for number in range(len(_parts()))]


def make_private() -> None:
    """Give this process ConfigMaps that no run shares, and that it may therefore delete."""
    global _salt
    _salt = os.urandom(8)


def volume() -> dict[str, Any]:
    """Return the volume that has every part."""
    return {"projected": {"sources": [{"configMap": {"name": name}} for name in names()]}}


def config_map(name: str) -> dict[str, Any]:
    """Return the ConfigMap with one of `names`."""
    number = names().index(name)
    files = _parts()[number]
    compiled = {f"{path}c": _compiled(path, text) for path, text in files.items() if path != "__main__.py"}
    archive = archives.pack(files | compiled, level=_LEVEL)
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": name, "labels": OURS},
        "immutable": True,
        "data": {_CONNECT_NAME: files[CONNECT_SOURCE].decode()} if CONNECT_SOURCE in files else {},
        "binaryData": {f"{number}.zip" if number else ARCHIVE_NAME: base64.b64encode(archive).decode()},
    }


@functools.cache
def _parts() -> list[dict[str, bytes]]:
    """Divide the files by the size of their source, since every run needs the names, and few compile anything."""
    paths = sorted(_ROOT.glob("*.py"))
    for folder in _FOLDERS:
        paths += sorted((_ROOT / folder).rglob("*.py"))
    parts = [{"__main__.py": _MAIN.encode()}]
    for path in paths:
        name = str(path.relative_to(_ROOT))
        if name.startswith(_LEFT_OUT):
            continue
        text = path.read_bytes()
        if len(text) + sum(map(len, parts[-1].values())) > _PART_BYTES:
            parts.append({})
        parts[-1][f"gangflow/{name}"] = text
    return parts


@functools.cache
def _name(number: int, salt: bytes) -> str:
    content = [each for path, text in _parts()[number].items() for each in (path.encode(), text)]
    hashed = b"\0".join([salt, importlib.util.MAGIC_NUMBER, b"%d" % number, *content])
    return "gangflow-" + hashlib.sha256(hashed).hexdigest()[:16]


def _compiled(path: str, text: bytes) -> bytes:
    """Return a .pyc file, since Python caches none in a zip file. Another version ignores it, and reads the source."""
    unchecked_hash = (1).to_bytes(4, "little") + importlib.util.source_hash(text)
    code = compile(text, f"{ARCHIVE}/{path}", "exec", dont_inherit=True, optimize=2)  # docstrings take room
    return importlib.util.MAGIC_NUMBER + unchecked_hash + marshal.dumps(code)
